"""Reading the user's data, caching it as tokens, and splitting it into batches."""
