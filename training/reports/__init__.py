"""Self-contained HTML reports of an evaluation, a design study and a retraining."""
