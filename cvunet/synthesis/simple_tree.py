"""Branching, tapering, curved vessel trees inside an ellipsoid.

Space colonization (Runions et al. 2007) distributes the branches evenly and keeps them apart.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.spatial import cKDTree

ATTRACTOR_SPACING_VOXELS, STEP_VOXELS, KILL_DISTANCE_STEPS = 9.0, 2.0, 2.0
MAX_STEPS = 400
MOMENTUM, DIRECTION_SD = 1.6, 0.35
# The sum of r^n is conserved at a bifurcation. Murray's law has n = 3; cerebral arteries less.
BIFURCATION_EXPONENT = 2.3


@dataclass(frozen=True)
class VesselTree:
    """Nodes in mm, each joined to its parent by a segment. Roots have the parent index -1."""

    points_mm: np.ndarray
    parents: np.ndarray
    radii_mm: np.ndarray

    def compute_distance_mm(self, point_mm: np.ndarray) -> float:
        """Return the distance from `point_mm` to the nearest node's sphere, or infinity."""
        gaps = np.linalg.norm(self.points_mm - point_mm, axis=1) - self.radii_mm
        return gaps.min(initial=np.inf)


def grow_tree(
    center_mm: np.ndarray, semi_axes_mm: np.ndarray, voxel_mm: float, root_mm: float, rng: Generator
) -> VesselTree:
    """Grow three arteries from below, with radii from at most `root_mm` down to `voxel_mm` / 2."""
    step_mm, volume_mm3 = STEP_VOXELS * voxel_mm, 4 / 3 * np.pi * semi_axes_mm.prod()
    count = max(int(volume_mm3 / (ATTRACTOR_SPACING_VOXELS * voxel_mm) ** 3), 12)
    surface = 0.92 * semi_axes_mm * normalize_vectors(rng.normal(size=(count, 3)))
    attractors = center_mm + surface * rng.random((count, 1)) ** (1 / 3)
    roots = np.array([[-0.95, -0.15, -0.25], [-0.95, -0.15, 0.25], [-0.95, 0.25, 0.0]])
    points = center_mm + semi_axes_mm * (roots + rng.normal(0, 0.03, roots.shape))
    directions, parents = np.tile([1.0, 0.0, 0.0], (len(roots), 1)), np.full(len(roots), -1)
    for _ in range(MAX_STEPS):
        distances, _ = cKDTree(points).query(attractors)
        if not len(attractors := attractors[distances > KILL_DISTANCE_STEPS * step_mm]):
            break
        child_counts = np.bincount(parents[len(roots) :], minlength=len(points))
        eligible = np.flatnonzero(child_counts < 2)
        nearest = eligible[cKDTree(points[eligible]).query(attractors)[1]]
        attraction, active = np.zeros_like(points), np.unique(nearest)
        np.add.at(attraction, nearest, normalize_vectors(attractors - points[nearest]))
        # Side branches start with probability 0.3, which leaves long segments between bifurcations.
        active = active[(child_counts[active] == 0) | (rng.random(len(active)) < 0.3)]
        inertia = np.where(child_counts[active] == 0, MOMENTUM, 0.4)[:, None] * directions[active]
        jitter = rng.normal(0, DIRECTION_SD, (len(active), 3))
        steps = normalize_vectors(normalize_vectors(attraction[active]) + inertia + jitter)
        points = np.vstack([points, points[active] + step_mm * steps])
        directions, parents = np.vstack([directions, steps]), np.r_[parents, active]
    return VesselTree(points, parents, _compute_radii(parents, voxel_mm / 2, root_mm))


def _compute_radii(parents: np.ndarray, tip_mm: float, root_mm: float) -> np.ndarray:
    """Derive each node's radius from its count of distal tips, smoothed so that vessels taper."""
    tip_counts = np.zeros(len(parents))
    for node in reversed(range(len(parents))):
        tip_counts[node] = tip_counts[node] or 1
        if parents[node] >= 0:
            tip_counts[parents[node]] += tip_counts[node]
    max_exponent = np.log(root_mm / tip_mm) / np.log(max(tip_counts.max(), 2))
    radii = tip_mm * tip_counts ** max(min(1 / BIFURCATION_EXPONENT, max_exponent), 0)
    for node in np.flatnonzero(parents >= 0).tolist():
        radii[node] += 0.4 * (min(radii[parents[node]], 1.5 * radii[node]) - radii[node])
    return radii


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` to unit length along the last axis. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)
