"""The contrast of a scan's thin structures, which identifies its type without a label."""

from itertools import product
from typing import NamedTuple

import numpy as np

from cvunet.preprocessing.intensity import TISSUE_THRESHOLD, estimate_signal_range, sample_voxels

RADIUS_MM = 3.0
POINT_COUNT = 80_000
# The approximate percentage of the tissue that vessels occupy.
VESSEL_PERCENT = 0.2
# A tube contains at most this many of the 14 neighbors; a sheet of fat or an edge contains more.
MAX_TUBE_NEIGHBORS = 3
_NEIGHBOR_OFFSETS = np.array(
    [step for step in product((-1, 0, 1), repeat=3) if np.abs(step).sum() in (1, 3)]
)


class RidgeContrast(NamedTuple):
    """The contrast of bright ridges.

    `brightness` is relative to the tissue signal. `balance` is relative to the contrast of dark
    ridges: 2 or more in most TOF angiograms, and about 1 in an anatomical scan.
    """

    brightness: float
    balance: float


def measure_ridge_contrast(channel: np.ndarray, spacing_mm: np.ndarray) -> RidgeContrast:
    """Compare seeded random voxels of `channel` with their neighbors `RADIUS_MM` away."""
    floor, level = estimate_signal_range(sample_voxels(channel))
    count = min(POINT_COUNT, channel.size)
    points = np.random.default_rng(0).integers(channel.shape, size=(count, 3))
    points = points[np.argsort(points[:, 0])]
    radii = np.maximum(RADIUS_MM / spacing_mm, 1) / np.linalg.norm(
        _NEIGHBOR_OFFSETS, axis=1, keepdims=True
    )

    def get_values(offset: np.ndarray | int) -> np.ndarray:
        indices = np.ravel_multi_index(tuple((points + offset).T), channel.shape, mode="clip")
        return channel.take(indices).astype(np.float64)

    neighbors = np.sort(
        np.column_stack([*map(get_values, np.rint(_NEIGHBOR_OFFSETS * radii).astype(int))])
    )
    low, high = neighbors[:, MAX_TUBE_NEIGHBORS], neighbors[:, -1 - MAX_TUBE_NEIGHBORS]
    center, in_tissue = get_values(0), low > floor + TISSUE_THRESHOLD * (level - floor)
    if not in_tissue.any() or level == floor:
        return RidgeContrast(0.0, 1.0)
    bright, dark = (
        max(float(np.percentile(contrast[in_tissue], 100 - VESSEL_PERCENT)) / (level - floor), 0.01)
        for contrast in (center - high, low - center)
    )
    return RidgeContrast(round(bright, 3), round(bright / dark, 3))
