"""Estimation and correction of the bias field: the local signal level of the tissue."""

import numpy as np
from scipy import ndimage

from cvunet.core.geometry import Grid, Volume, make_box
from cvunet.preprocessing.intensity import estimate_signal_range, sample_voxels
from cvunet.preprocessing.resampling import resample

SAMPLE_MM, SIGMA_MM = 3.0, 14.0
# Each iteration averages the voxels within these multiples of the last estimate, to isolate tissue.
TISSUE_BANDS = ((0.3, 3.0), (0.5, 1.7), (0.65, 1.45))
# The weight of the previous estimate, which dominates where there is no tissue nearby.
PRIOR_WEIGHT = 1e-3
MAX_RATIO = 12.0
PLANES_PER_CHUNK = 8


def estimate_bias_field(channel: np.ndarray, grid: Grid) -> tuple[float, Volume]:
    """Return the zero-signal intensity, and the tissue signal above it on a coarse grid."""
    floor, typical_signal = estimate_signal_range(sample_voxels(channel))
    step = np.maximum(np.round(SAMPLE_MM / grid.spacing_mm), 1).astype(int)
    coarse = grid.subsample_grid(step)
    values = channel[:: step[0], :: step[1], :: step[2]].astype(np.float32) - floor
    level = np.full_like(values, typical_signal - floor or 1)
    for low, high in TISSUE_BANDS:
        is_tissue = ((values > low * level) & (values < high * level)).astype(np.float32)
        total, count = (
            ndimage.gaussian_filter(part, SIGMA_MM / coarse.spacing_mm, mode="constant", truncate=3)
            for part in (is_tissue * values, is_tissue)
        )
        level = (total + PRIOR_WEIGHT * level) / (count + PRIOR_WEIGHT)
    return floor, Volume(level, coarse)


def correct_bias_into(out: np.ndarray, voxels: Volume, floor: float, level: Volume) -> None:
    """Write `voxels` divided by the bias field `level` to `out`: tissue is 0 and `floor` is −1."""
    for start in range(0, len(out), PLANES_PER_CHUNK):
        box = make_box((start, 0, 0), (min(start + PLANES_PER_CHUNK, len(out)), *out.shape[1:]))
        chunk = voxels.crop(box)
        ratio = np.subtract(chunk.array, floor, dtype=np.float32)
        ratio /= resample(level, chunk.grid, "linear").array
        out[box] = np.clip(ratio, 0, MAX_RATIO, out=ratio) - 1
