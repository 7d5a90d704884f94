"""The one loop, its optimizer, schedules and checkpoints."""
