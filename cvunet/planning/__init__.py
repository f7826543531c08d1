"""Extraction of a dataset's fingerprint, and derivation of its plans."""
