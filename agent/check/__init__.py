"""The read-only checks of `beamtwin check`: `pvs` connects, `signals` watches, and `predictions` compares."""
