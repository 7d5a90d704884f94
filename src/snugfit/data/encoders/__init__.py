"""Rows as token ids: a file for each way that a task has of laying them out."""
