"""The config schema, the table of PVs, and the built-in machines."""
