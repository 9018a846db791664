"""Readers for data files, one module per format. `read_table` selects among them."""
