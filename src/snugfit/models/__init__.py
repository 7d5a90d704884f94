"""A package a family: loading, running a piece and saving."""
