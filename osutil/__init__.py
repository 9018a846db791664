"""Operating-system utilities that any package may import: atomic writes and child processes."""
