"""Separation of the foreground from empty air, per block of voxels.

A block is air only if none of its voxels exceeds the noise, it is not adjacent to a block with
signal, and such blocks do not enclose it in any plane. This retains an isolated bright vessel,
tissue attenuated by the coil profile, and dark vessels inside the head.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from cvunet.core.geometry import Box, Grid, Volume, find_bounding_box
from cvunet.preprocessing.intensity import estimate_signal_range, sample_voxels

BLOCK_MM = 4.0
CT_AIR_HU = -500
# Upper limits for air: its peak deviation, relative to that of a typical air block, and its mean,
# relative to that of the darkest blocks.
MAX_NOISE_RATIO, MAX_MEAN_RATIO = 1.8, 2.0
# Fractions of the typical signal. A scan has no air if its darkest blocks exceed the mean limit.
MAX_AIR_MEAN, MAX_AIR_PEAK, MIN_STRUCTURE_CONTRAST = 0.25, 0.5, 0.3


def find_foreground_blocks(
    channels: Sequence[np.ndarray], grid: Grid, is_ct: Sequence[bool]
) -> Volume:
    """Return a mask of the blocks, about `BLOCK_MM` wide, that are not air in some channel."""
    block = np.clip(np.round(BLOCK_MM / grid.spacing_mm), 1, 32).astype(int)
    pairs = zip(channels, is_ct, strict=True)
    signal = np.any([_detect_signal(channel, block, ct) for channel, ct in pairs], axis=0)
    dilated = ndimage.maximum_filter(signal, size=3) if signal.any() else ~signal
    foreground = dilated.copy()
    for axis in range(3):
        in_plane = ndimage.generate_binary_structure(3, 1)
        np.moveaxis(in_plane, axis, 0)[[0, 2]] = False
        foreground |= ndimage.binary_fill_holes(dilated, in_plane)
    return Volume(foreground, grid.to_block_grid(block))


def find_foreground_box(foreground: Volume, grid: Grid) -> Box | None:
    """Return the bounding box on `grid` of the `foreground` blocks, or None if it has none."""
    blocks = foreground.crop(foreground.grid.find_covering_box(grid))
    bounds = find_bounding_box(blocks.array)
    return bounds and grid.find_covering_box(blocks.grid.crop(bounds))


def _detect_signal(channel: np.ndarray, block: np.ndarray, is_ct: bool) -> np.ndarray:
    """Return a mask of the blocks of `channel` whose intensities are inconsistent with air."""
    peak = _reduce_blocks(np.maximum, channel, block, channel.dtype)
    if is_ct:
        return peak > CT_AIR_HU
    sides = [
        np.diff(np.r_[0:end:step, end]) for end, step in zip(channel.shape, block, strict=True)
    ]
    floor, level = estimate_signal_range(sample_voxels(channel))
    total = _reduce_blocks(np.add, channel, block, np.dtype(np.float32))
    mean = total / np.einsum("i,j,k->ijk", *sides) - floor
    air, signal = np.percentile(mean, 5), level - floor
    if air > MAX_AIR_MEAN * signal:
        return np.ones(peak.shape, bool)
    above = peak - floor - mean
    below = mean + floor - _reduce_blocks(np.minimum, channel, block, channel.dtype)
    noise = max(MAX_NOISE_RATIO * np.median(above[mean <= air]), MIN_STRUCTURE_CONTRAST * signal)
    exceeds_noise = (np.maximum(above, below) > noise) | (peak - floor > MAX_AIR_PEAK * signal)
    return exceeds_noise | (mean > MAX_MEAN_RATIO * air)


def _reduce_blocks(
    operation: np.ufunc, array: np.ndarray, block: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """Reduce each `block` of `array` with `operation`. Blocks at the far edges may be smaller."""
    for axis, step in enumerate(block):
        chunks = np.split(array, range(step, array.shape[axis], step), axis)
        array = np.stack([operation.reduce(chunk, axis, dtype) for chunk in chunks], axis)
    return array
