"""Particle tracking and tomography for the ATLAS low-energy beam transport line."""
