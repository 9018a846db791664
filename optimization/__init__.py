"""Bayesian optimization of the knobs, and multi-objective design optimization."""
