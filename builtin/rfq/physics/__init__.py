"""Particle tracking in radio-frequency quadrupoles, in cm and MeV (docs/explanations/rfq-physics.md)."""
