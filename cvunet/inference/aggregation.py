"""Gaussian-weighted averaging of overlapping windows, independent of how they were sampled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from cvunet.core.geometry import Box, clip_box, get_box_shape, get_box_start, shift_box


def compute_gaussian_weights(sides: Sequence[int] | np.ndarray, sigmas: np.ndarray) -> torch.Tensor:
    """Return float64 weights for a window of shape `sides`, which are 1 at its center."""
    z, y, x = (
        np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2) / sigma) ** 2)
        for side, sigma in zip(sides, sigmas, strict=True)
    )
    return torch.from_numpy(z[:, None, None] * y[:, None] * x)


@dataclass
class WindowAggregator:
    """Weighted sums of window values within `box`. All boxes are in the image's coordinates.

    `sums` is None until something is added. Its first channel is the sum of the weights.
    """

    box: Box
    sums: torch.Tensor | None = None

    def add_window(self, window: Box, values: torch.Tensor, weights: torch.Tensor) -> None:
        """Add `values`, channels × `window`. The part outside `box` is ignored."""
        target = clip_box(shift_box(window, -get_box_start(self.box)), get_box_shape(self.box))
        source = shift_box(target, get_box_start(self.box) - get_box_start(window))
        sums = self._ensure_sums(len(values) + 1, values.device)[:, *target]
        sums[0].add_(weights[source])
        sums[1:].add_(values[:, *source] * weights[source])

    def add_sums(self, other: Self) -> None:
        """Add the sums of `other`, whose box must lie within `box`."""
        if other.sums is not None:
            self._ensure_sums(len(other.sums), other.sums.device)
            self._get_sums(other.box).add_(other.sums)

    def copy_box(self, box: Box) -> Self:
        """Return an aggregator with a copy of the sums in `box`."""
        return replace(self, box=box, sums=self._get_sums(box).clone())

    def normalize_box(self, box: Box, min_weight: float = 0) -> torch.Tensor:
        """Replace the sums in `box` by their means, with weight 1, and return a view of these.

        The divisor is at least `min_weight`. If that is 0, a voxel in no window becomes NaN.
        """
        sums = self._get_sums(box)
        sums[1:].div_(sums[0].clamp_min_(min_weight))
        sums[0].fill_(1)
        return sums[1:]

    def _get_sums(self, box: Box) -> torch.Tensor:
        assert self.sums is not None
        return self.sums[:, *shift_box(box, -get_box_start(self.box))]

    def _ensure_sums(self, channel_count: int, device: torch.device) -> torch.Tensor:
        if self.sums is None:
            shape = channel_count, *get_box_shape(self.box)
            # `np.zeros` commits memory only when written, so sparse windows use little memory.
            if device.type == "cpu":
                self.sums = torch.from_numpy(np.zeros(shape, np.float32))
            else:
                self.sums = torch.zeros(shape, device=device)
        return self.sums
