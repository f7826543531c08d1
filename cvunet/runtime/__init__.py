"""Devices, processes and tensor files."""
