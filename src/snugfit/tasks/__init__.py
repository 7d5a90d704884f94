"""One class for each task: its columns, encoder, head, loss, metrics and predictions.

These modules import torch only inside functions, since `snugfit check` uses them without it.
"""
