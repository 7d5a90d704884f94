"""Frozen embeddings of words, which the BiLSTM-CRF tagger stacks."""
