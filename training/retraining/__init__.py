"""Retrain a model on measurements, and compare the candidate with the incumbent."""
