"""Load, clean and write datasets."""
