"""Conversion of a scan to a network's input."""
