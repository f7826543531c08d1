"""Contrast-limited adaptive histogram equalization (Zuiderveld 1994) of one slice.

It follows scikit-image's conventions. scikit-image needs four weighted table lookups per pixel;
here the tables of the tiles are first blended per row, which leaves two.
"""

import numpy as np

from cvunet.core.geometry import ceil_divide

BIN_COUNT = 256
# scikit-image rounds to 14 bits, and puts 65 of those levels in a bin.
_LEVELS, _LEVELS_PER_BIN = 2**14 - 1, 65
# The minimum tile side, since a one-voxel histogram is degenerate.
MIN_TILE_SIDE = 2


def equalize_slice(plane: np.ndarray, tiles: int, clip_limit: float) -> np.ndarray:
    """Equalize `plane` to [0, 1] with `tiles` tiles per side. A `clip_limit` of 0 is no limit."""
    levels = _rescale(plane, _LEVELS)
    bins = ((levels + 0.5) / _LEVELS_PER_BIN).astype(np.uint8)
    tile = np.maximum(ceil_divide(np.array(plane.shape), tiles), MIN_TILE_SIDE)
    tables = _compute_lookup_tables(bins, tile, clip_limit or 1)
    above, below, below_weight = _find_adjacent_tiles(plane.shape[0], tile[0])
    left, right, right_weight = _find_adjacent_tiles(plane.shape[1], tile[1])
    rows = np.arange(len(plane))
    weights = np.zeros((len(plane), len(tables)), np.float32)
    weights[rows, above] = 1 - below_weight
    weights[rows, below] += below_weight
    row_tables = np.einsum("rt,tb->rb", weights, tables)
    indices = bins + (rows * row_tables.shape[1])[:, None]
    first, second = (row_tables.take(indices + BIN_COUNT * column) for column in (left, right))
    return _rescale(first + right_weight * (second - first), 1)


def _rescale(plane: np.ndarray, highest: int) -> np.ndarray:
    """Map the range of `plane` linearly to [0, `highest`]."""
    lowest = plane.min()
    return (plane - lowest) * np.float32(highest / (plane.max() - lowest or 1))


def _compute_lookup_tables(bins: np.ndarray, tile: np.ndarray, clip_limit: float) -> np.ndarray:
    """Return the concatenated cumulative histograms of each row of tiles."""
    padded = np.pad(
        bins, [(0, padding) for padding in -np.array(bins.shape) % tile], mode="reflect"
    )
    starts = BIN_COUNT * (np.arange(padded.shape[1]) // tile[1])
    bands = np.split(padded, len(padded) // tile[0])
    counts = [
        np.bincount((band + starts).ravel(), minlength=starts[-1] + BIN_COUNT) for band in bands
    ]
    limit = max(int(clip_limit * tile.prod()), 1)
    clipped_counts = np.minimum(np.reshape(counts, (len(bands), -1, BIN_COUNT)), limit)
    capacity, excess = (
        limit - clipped_counts,
        tile.prod() - clipped_counts.sum(axis=-1, keepdims=True),
    )
    # The clipped counts are redistributed evenly over the bins that are below the limit.
    increment = excess / np.maximum((capacity > 0).sum(axis=-1, keepdims=True), 1)
    cumulative = np.cumsum(clipped_counts + np.minimum(increment, capacity), axis=-1) / tile.prod()
    return cumulative.reshape(len(bands), -1).astype(np.float32)


def _find_adjacent_tiles(side: int, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return per pixel the tiles centered before and after it, and the latter's weight."""
    following, offset = np.divmod(np.arange(side) + step // 2, step)
    before, after = np.clip([following - 1, following], 0, (side - 1) // step)
    return before, after, (offset / step).astype(np.float32)
