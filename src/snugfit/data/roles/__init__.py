"""Assigning a role (text, label, ...) to each column, and building rows from cells."""
