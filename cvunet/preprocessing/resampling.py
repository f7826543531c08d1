"""Interpolation between grids with parallel axes, as one matrix product per axis."""

import math
from typing import Literal

import numpy as np

from cvunet.core.geometry import Grid, Volume, find_bounding_box, grow_box

Kernel = Literal["linear", "cubic"]
PLANES_PER_CHUNK = 32


def resample(volume: Volume, grid: Grid, kernel: Kernel) -> Volume:
    """Interpolate `volume` onto `grid`.

    The `cubic` kernel (Keys 1981) keeps thin vessels sharp, and is widened against aliasing when
    downsampling.
    """
    array = volume.array.astype(np.float32, copy=False)
    scale = grid.spacing_mm / volume.grid.spacing_mm
    for axis in np.argsort(-scale):
        positions = volume.grid.map_axis_coordinates(axis, grid)
        side = volume.grid.shape[axis]
        if np.array_equal(positions, np.arange(side)):
            continue
        array = _apply_weights(array, _compute_weights(positions, side, kernel, scale[axis]), axis)
    return Volume(array, grid)


def _apply_weights(array: np.ndarray, weights: np.ndarray, axis: int) -> np.ndarray:
    """Multiply `array` by the banded matrix `weights` along `axis`, skipping its zero blocks."""
    axis += array.ndim - 3
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    source = array.reshape(math.prod(before), -1, math.prod(after))
    result = np.empty((len(source), len(weights), source.shape[2]), np.float32)
    for start in range(0, len(weights), PLANES_PER_CHUNK):
        planes = slice(start, start + PLANES_PER_CHUNK)
        nonzero = np.flatnonzero(weights[planes].any(axis=0))
        support = slice(nonzero[0], nonzero[-1] + 1)
        if after:
            np.matmul(weights[planes, support], source[:, support], out=result[:, planes])
        else:
            np.matmul(source[:, support, 0], weights[planes, support].T, out=result[:, planes, 0])
    return result.reshape(*before, -1, *after)


def _compute_weights(positions: np.ndarray, side: int, kernel: Kernel, scale: float) -> np.ndarray:
    """Return the matrix that interpolates `side` samples at `positions`, `scale` samples apart."""
    distance = np.abs(np.clip(positions, 0, side - 1)[:, None] - np.arange(side))
    if kernel == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        distance = distance / max(scale, 1)
        near = (1.5 * distance - 2.5) * distance**2 + 1
        far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
        weights = np.select([distance < 1, distance < 2], [near, far])
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def resample_classes(classes: Volume, grid: Grid) -> np.ndarray:
    """Resample `classes` onto `grid`, assigning each voxel the class that covers most of it."""
    if np.allclose(classes.grid.spacing_mm, grid.spacing_mm):
        return classes.crop(classes.grid.find_covering_box(grid)).array.copy()
    result = np.zeros(grid.shape, np.uint8)
    box = find_bounding_box(classes.array)
    if box is None:
        return result
    source = classes.crop(grow_box(box, 2, classes.grid.shape))
    target = grid.find_covering_box(source.grid)
    max_coverage = np.zeros(result[target].shape, np.float32)
    for index in np.unique(source.array):
        class_mask = Volume(source.array == index, source.grid)
        coverage = resample(class_mask, grid.crop(target), "linear").array
        result[target][(coverage >= max_coverage) & (coverage > 0)] = index
        np.maximum(max_coverage, coverage, out=max_coverage)
    return result
