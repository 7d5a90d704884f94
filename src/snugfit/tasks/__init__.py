"""A file a task: its targets, summed loss, scores and answers."""
