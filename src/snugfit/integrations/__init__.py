"""The engine under other people's training loops."""
