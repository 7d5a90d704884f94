"""What to load, and how it runs: a package for each family of models."""
