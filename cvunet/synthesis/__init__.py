"""Synthetic angiograms and implanted aneurysms."""
