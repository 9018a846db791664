"""Surrogate networks and their inference on CPU and GPU."""
