"""What a job reports: its events, its results, and the files in a run's folder."""
