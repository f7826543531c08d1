"""Random fields and distributions for the phantoms."""

import numpy as np
from numpy.random import Generator

from cvunet.core.geometry import Grid, Volume
from cvunet.preprocessing.resampling import resample


def sample_smooth_noise(grid: Grid, feature_mm: float | np.ndarray, rng: Generator) -> np.ndarray:
    """Return a smooth field on `grid` with a variance near 1 and features of about `feature_mm`."""
    coarse = grid.resize(np.maximum(np.round(grid.extent_mm / feature_mm), 2).astype(int).tolist())
    return resample(Volume(rng.standard_normal(coarse.shape), coarse), grid, "cubic").array


def sample_log_uniform(low: float, high: float, rng: Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
