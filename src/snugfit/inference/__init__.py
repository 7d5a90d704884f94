"""Running a model without gradients: loading it inside a budget, `predict` and `evaluate`."""
