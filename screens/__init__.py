"""Operator screens. They depend only on the config and the PVs."""
