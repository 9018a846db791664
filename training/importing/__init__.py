"""Convert archives and logs to rows with a time, a run, a context and a value for each variable."""
