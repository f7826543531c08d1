"""Argument parsing. Commands import their workflow when they run, so `--help` loads no NumPy."""
