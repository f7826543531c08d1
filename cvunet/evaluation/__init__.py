"""Segmentation and detection metrics, statistical tests and cohort tables."""
