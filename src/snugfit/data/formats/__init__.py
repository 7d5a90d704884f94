"""A file a format. Each gives a `Table`."""
