"""Running and updating any model inside a memory budget. It knows nothing of text or tasks."""
