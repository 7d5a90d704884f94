"""Readers, the token store and the order of rows."""
