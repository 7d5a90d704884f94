"""Hugging Face models. The known families run packed, and any other on padded rows."""
