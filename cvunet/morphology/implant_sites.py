"""A probability distribution of aneurysm sites on a vessel skeleton.

The most probable sites are also where detectors produce the most false positives.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial import cKDTree

NEIGHBORHOOD_MM, MAX_NEIGHBORS = 3.5, 40
# Most aneurysms lie within this radius of the center of the large arteries: the circle of Willis.
BASAL_RADIUS_MM = 22.0
DISTAL_WEIGHT, BIFURCATION_WEIGHT = 0.03, 2.5
# A bifurcation has more than this multiple of the median neighbor count.
MIN_BIFURCATION_DENSITY = 1.35


@dataclass(frozen=True)
class ImplantSites:
    """Skeleton points with their local geometry and sampling weights.

    `outward` points to the convex side of a bend or bifurcation, and is near 0 on a straight
    segment. `points` are voxel indices; directions are in mm along the array axes.
    """

    points: np.ndarray
    tangents: np.ndarray
    outward: np.ndarray
    is_bifurcation: np.ndarray
    cumulative_weights: np.ndarray

    @classmethod
    def from_skeleton(cls, skeleton: np.ndarray, spacing_mm: np.ndarray) -> Self:
        """Weight the points of `skeleton`, whose rows are z, y, x and diameter in mm."""
        points_mm = skeleton[:, :3] * spacing_mm
        tree = cKDTree(points_mm)
        _, neighbors = tree.query(points_mm, MAX_NEIGHBORS, distance_upper_bound=NEIGHBORHOOD_MM)
        is_neighbor = neighbors < len(skeleton)
        neighbors = np.where(is_neighbor, neighbors, np.arange(len(skeleton))[:, None])
        offsets, counts = points_mm[neighbors] - points_mm[:, None], is_neighbor.sum(axis=1)
        tangents = np.linalg.eigh(offsets.transpose(0, 2, 1) @ offsets)[1][..., -1]
        outward = -offsets.sum(axis=1) / counts[:, None]
        diameters = (skeleton[neighbors, 3] * is_neighbor).sum(axis=1) / counts
        is_bifurcation = counts > MIN_BIFURCATION_DENSITY * np.median(counts)
        # Diameters above this percentile are more likely fat or a venous sinus than an artery.
        diameters = np.minimum(diameters, np.percentile(diameters, 97))
        weights = diameters**4 * np.minimum(counts / np.median(counts), 1) ** 4
        basal = np.exp(-0.5 * _compute_mode_distances(points_mm, weights) ** 2 / BASAL_RADIUS_MM**2)
        weights *= (DISTAL_WEIGHT + basal) * np.where(is_bifurcation, BIFURCATION_WEIGHT, 1)
        return cls(skeleton[:, :3], tangents, outward, is_bifurcation, np.cumsum(weights))

    def sample_index(self, rng: np.random.Generator) -> int:
        """Return the index of a site, sampled in proportion to its weight."""
        return int(self.cumulative_weights.searchsorted(rng.random() * self.cumulative_weights[-1]))


def _compute_mode_distances(points_mm: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return distances to the mode of `weights`, found by mean shift from the center."""
    mode = (points_mm.min(axis=0) + points_mm.max(axis=0)) / 2
    for _ in range(10):
        kernel = np.exp(-0.5 * (np.linalg.norm(points_mm - mode, axis=1) / BASAL_RADIUS_MM) ** 2)
        mode = np.average(points_mm, 0, weights * (kernel + 1e-12))
    return np.linalg.norm(points_mm - mode, axis=1)
