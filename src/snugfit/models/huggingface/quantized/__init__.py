"""Frozen matrices that stay quantised, and that their own libraries decode a tile at a time."""
