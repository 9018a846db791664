"""Data generation and import, model fitting, evaluation, retraining and export."""
