"""The budget for people who keep their own training loop."""
