"""Each command, put together from the other packages. Jobs report events and print nothing."""
