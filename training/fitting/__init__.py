"""Fit networks to datasets."""
