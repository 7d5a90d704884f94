"""Output for users: the terminal, prediction files, the HTML report and the model card."""
