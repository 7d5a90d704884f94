"""Running a stock model's layers on packed rows: end to end, without padding."""
