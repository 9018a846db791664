"""Bayesian calibration of a model to observations of its machine, and drift detection."""
