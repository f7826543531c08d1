"""Inference: from a scan and a model directory to a prediction."""
