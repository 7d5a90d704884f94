"""Tokenizers, and the encoders that turn rows into each task's model inputs."""
