"""Two window samplers that cover a volume and yield one completed block at a time.

A block is a box and the function's values in it. Voxels in no block are background. Adjacent
blocks share `margin` planes, so that each can be interpolated without its neighbors.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product

import numpy as np
import torch

from cvunet.core.geometry import (
    Box,
    Shape,
    align_box,
    clip_box,
    get_box_start,
    grow_box,
    make_box,
    round_up,
    shift_box,
)
from cvunet.inference.aggregation import WindowAggregator, compute_gaussian_weights
from cvunet.inference.windows import WindowFunction, run_windows

Block = tuple[Box, np.ndarray]
# Returns the part of a box that is not air, or None.
ForegroundFinder = Callable[[Box], Box | None]
MAX_TILES_PER_AXIS = 48
# Gaussian blending: sigma as a fraction of the window size, and the lower bound of a weight.
WEIGHT_SIGMA, MIN_WEIGHT = 1 / 8, 1e-3
# The smallest distances of a probability from 0 and from 1 that float32 resolves.
MIN_FOREGROUND, MIN_BACKGROUND = 1e-37, 1e-7


@dataclass(frozen=True)
class HaloTiles:
    """Tiles for a network with a finite receptive field. The result equals a single pass."""

    stride: np.ndarray
    halo: np.ndarray
    max_voxels: int
    margin: int = 0

    def list_windows(self, shape: Shape, find_foreground: ForegroundFinder) -> list[Box]:
        return [window for _, window in self._list_tiles(shape, find_foreground)]

    def iterate_blocks(
        self, function: WindowFunction, image: np.ndarray, find_foreground: ForegroundFinder
    ) -> Iterator[Block]:
        """Yield one block per tile. `function` must accept `part`."""
        shape = image.shape[1:]
        for core, window in self._list_tiles(shape, find_foreground):
            box = grow_box(core, self.margin, shape)
            run_tile = partial(function, part=shift_box(box, -get_box_start(window)))
            yield box, next(run_windows(run_tile, image, [window])).cpu().numpy()

    def _list_tiles(self, shape: Shape, find_foreground: ForegroundFinder) -> list[tuple[Box, Box]]:
        """Return each tile without and with its halo."""
        padded, halo = round_up(shape, self.stride), round_up(self.halo, self.stride)
        counts = self._choose_tile_counts(padded, halo)
        bounds = [
            np.unique(np.round(np.linspace(0, side // stride, count + 1)).astype(int) * stride)
            for side, stride, count in zip(padded, self.stride, counts, strict=True)
        ]
        # If the receptive field spans an axis, the output depends on the distance to both edges,
        # so the padding is symmetric, as in training.
        offset = np.where(shape <= 2 * halo, (padded - shape) // 2, 0)
        tiles = []
        for cell in product(*([slice(*ends) for ends in pairwise(axis)] for axis in bounds)):
            if part := find_foreground(clip_box(shift_box(cell, -offset), shape)):
                core = align_box(shift_box(part, offset), self.stride)
                window = grow_box(core, halo, padded)
                tiles.append((shift_box(core, -offset), shift_box(window, -offset)))
        return tiles

    def _choose_tile_counts(self, shape: np.ndarray, halo: np.ndarray) -> np.ndarray:
        """Return the tile count per axis that minimizes the overlap within `max_voxels`."""
        counts = np.indices((MAX_TILES_PER_AXIS,) * 3).reshape(3, -1).T + 1
        tile_voxels = (shape / counts + np.minimum(counts - 1, 2) * halo).prod(axis=1)
        total_voxels = (shape + 2 * (counts - 1) * halo).prod(axis=1, dtype=float)
        total_voxels[tile_voxels > max(self.max_voxels, tile_voxels.min())] = np.inf
        return counts[np.argmin(total_voxels)]


@dataclass(frozen=True)
class BlendedWindows:
    """A lattice of overlapping windows of `patch_size`, for any network.

    The function returns foreground probabilities, whose log-odds are blended as in MONAI.
    """

    patch_size: Shape
    step: float
    batch_size: int = 1
    margin: int = 0

    def list_windows(self, shape: Shape, find_foreground: ForegroundFinder) -> list[Box]:
        starts = product(*(self._list_starts(shape, axis) for axis in range(3)))
        boxes = (make_box(start, np.add(start, self.patch_size)) for start in starts)
        return [box for box in boxes if find_foreground(clip_box(box, shape))]

    def iterate_blocks(
        self, function: WindowFunction, image: np.ndarray, find_foreground: ForegroundFinder
    ) -> Iterator[Block]:
        """Yield slabs along the axis with the most windows, buffering one window's depth."""
        shape, size = image.shape[1:], self.patch_size
        axis = int(np.argmax(np.divide(shape, size)))
        weights = compute_gaussian_weights(size, WEIGHT_SIGMA * np.array(size))
        weights, windows = weights.clamp_min(MIN_WEIGHT), self.list_windows(shape, find_foreground)

        def make_slab(start: int, stop: int) -> Box:
            low, high = np.zeros(3, int), np.array(shape)
            low[axis], high[axis] = start - self.margin, stop
            return clip_box(make_box(low, high), shape)

        carry = WindowAggregator(make_slab(0, 0))
        for start, next_start in pairwise([*self._list_starts(shape, axis), shape[axis]]):
            row = [window for window in windows if window[axis].start == start]
            aggregator = WindowAggregator(make_slab(start, start + size[axis]))
            results = run_windows(function, image, row, self.batch_size)
            for window, values in zip(row, results, strict=True):
                weights = weights.to(values)
                aggregator.add_window(window, _to_log_odds(values), weights)
            aggregator.add_sums(carry)
            if aggregator.sums is not None:
                carry = aggregator.copy_box(make_slab(next_start, start + size[axis]))
                finished = make_slab(start, next_start)
                yield finished, _to_probabilities(aggregator.normalize_box(finished)).cpu().numpy()

    def _list_starts(self, shape: Shape, axis: int) -> list[int]:
        last_start = shape[axis] - self.patch_size[axis]
        if last_start <= 0:
            return [last_start // 2]
        step_count = int(np.ceil(last_start / max(int(self.step * self.patch_size[axis]), 1)))
        return np.round(np.linspace(0, last_start, step_count + 1)).astype(int).tolist()


def _to_log_odds(foreground: torch.Tensor) -> torch.Tensor:
    background = (1 - foreground.sum(dim=0)).clamp_min_(MIN_BACKGROUND)
    return foreground.clamp_min(MIN_FOREGROUND).div_(background).log_()


def _to_probabilities(log_odds: torch.Tensor) -> torch.Tensor:
    """Convert to foreground probabilities. NaN marks a voxel in no window, which is background."""
    odds = log_odds.nan_to_num(nan=-torch.inf).exp_()
    return odds.div_(1 + odds.sum(dim=0))
