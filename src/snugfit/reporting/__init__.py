"""What people see: the terminal, files of predictions and the model card."""
