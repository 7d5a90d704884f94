"""Hugging Face transformers: any of them on padded pieces, the known ones packed."""
