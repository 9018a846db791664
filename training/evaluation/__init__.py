"""Score models on data."""
