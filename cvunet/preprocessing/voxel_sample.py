"""A seeded random sample of voxels that can also look up their neighbors."""

from dataclasses import dataclass
from typing import Self

import numpy as np

SAMPLE_SIZE = 2**17
# This distance exceeds the radius of most vessels.
INTERIOR_MM = 3.0
# The median absolute difference of two normal variables, in standard deviations of each.
_MEDIAN_DIFFERENCE = 0.954


@dataclass(frozen=True)
class VoxelSample:
    """Voxels of `channel`, with their flat `indices` and their float64 `values`."""

    channel: np.ndarray
    indices: np.ndarray
    values: np.ndarray

    @classmethod
    def from_channel(cls, channel: np.ndarray) -> Self:
        """Draw about `SAMPLE_SIZE` voxels from `channel` by seeded stratified sampling."""
        channel = np.ascontiguousarray(channel)
        starts = np.arange(0, channel.size, stride := max(channel.size // SAMPLE_SIZE, 1))
        jitter = np.random.default_rng(0).integers(stride, size=len(starts))
        indices = np.minimum(starts + jitter, channel.size - 1)
        return cls(channel, indices, channel.take(indices).astype(np.float64))

    def select(self, mask: np.ndarray) -> Self:
        """Return the subsample where `mask` is True."""
        return type(self)(self.channel, self.indices[mask], self.values[mask])

    def get_neighbors(self, axis: int, distance: int) -> np.ndarray:
        """Return the intensities `distance` voxels along `axis`, clamped to the volume."""
        stride, size = int(np.prod(self.channel.shape[axis + 1 :])), self.channel.shape[axis]
        position = self.indices // stride % size
        step = np.clip(position + distance, 0, size - 1) - position
        return self.channel.take(self.indices + stride * step).astype(np.float64)

    def estimate_noise(self) -> float:
        """Return the standard deviation of the noise, which anatomy and shading barely affect."""
        return float(np.median(np.abs(self.get_neighbors(2, 1) - self.values))) / _MEDIAN_DIFFERENCE

    def compute_interior_fraction(self, background: list[float], distances: np.ndarray) -> float:
        """Return the fraction of voxels with no `background` value `distances` voxels away."""
        distances = np.maximum(np.round(distances), 1).astype(int)
        offsets = [(axis, sign * distances[axis]) for axis in range(3) for sign in (-1, 1)]
        neighbors = [self.get_neighbors(*offset) for offset in offsets]
        return float(1 - np.isin(neighbors, background).any(axis=0).mean())
