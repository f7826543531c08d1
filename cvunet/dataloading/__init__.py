"""Sampling, augmentation and batching of cached cases for training."""
