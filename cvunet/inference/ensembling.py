"""Averaging of several models' probabilities."""

from collections.abc import Iterable

import numpy as np


def average_probabilities(probabilities: Iterable[np.ndarray]) -> np.ndarray:
    """Return the float32 mean, loading one member at a time. A float32 first member is reused."""
    members = iter(probabilities)
    total, count = next(members).astype(np.float32, copy=False), 1
    for member in members:
        total += member
        count += 1
    total /= count
    return total
