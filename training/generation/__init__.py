"""Generate training data with a tracker, locally or on a Dask cluster."""
