"""Build proposals and track their state."""
