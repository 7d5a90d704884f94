"""Setting up a run, the one training loop, and what is saved along the way."""
