"""Tortuous vessels of all diameters, with bifurcations, stenoses, aneurysms and signal loss."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from cvunet.core.geometry import Grid
from cvunet.synthesis.anatomy import Anatomy
from cvunet.synthesis.random_fields import sample_log_uniform
from cvunet.synthesis.simple_tree import VesselTree, normalize_vectors

Course = Literal["deep", "base", "surface", "sinus", "scalp"]
MIN_RADIUS_MM, MIN_PARENT_RADIUS_MM, MAX_RADIUS_MM = 0.15, 0.45, 4.0
# The anatomical course, the trunks per liter of the field of view, and their radius range in mm.
TRUNKS: tuple[tuple[Course, float, tuple[float, float]], ...] = (
    ("deep", 2, (1.3, MAX_RADIUS_MM)),
    ("base", 2.5, (1.4, 3)),
    ("deep", 11, (0.5, 1.3)),
    ("deep", 20, (0.2, 0.5)),
    ("surface", 9, (0.3, 1.5)),
    ("sinus", 2.2, (1.1, 3.5)),
    ("scalp", 8, (0.5, 1.3)),
)


@dataclass(frozen=True)
class BloodSignal:
    """The signal of inflowing blood and the minimum visible contrast, relative to the brain's."""

    inflow: float
    min_contrast: float


@dataclass(frozen=True)
class _VesselGenerator:
    """Accumulates vessels in `curves`, each an array with rows of z, y, x, radius and signal."""

    grid: Grid
    center_mm: np.ndarray
    anatomy: Anatomy
    blood: BloodSignal
    rng: Generator
    curves: list[np.ndarray] = field(default_factory=list)

    def get_values(self, array: np.ndarray, points_mm: np.ndarray) -> np.ndarray:
        """Return the values of `array` at the voxels nearest to `points_mm`."""
        voxels = np.clip(points_mm / self.grid.spacing_mm, 0, np.array(array.shape) - 1)
        return array[tuple(np.rint(voxels).astype(int).T)]

    def add_tube(self, course: Course, start: np.ndarray, axis: np.ndarray, radius: float) -> None:
        """Add a vessel that leaves `start` in the direction `axis`, and its branches."""
        rng, step = self.rng, max(1.1, radius / 2)
        points = self._sample_path(course, start, axis, radius, step)
        if (count := len(points)) < 6:
            return
        arc_mm, taper = step * np.arange(count), np.linspace(1, rng.uniform(0.5, 1), count)
        radii = radius * taper * (1 + 0.07 * self._sample_noise(count, 4))
        flow = rng.uniform(min(0.3 + 0.3 * radius, 0.7), 1)
        flows = flow * (1 + 0.18 * self._sample_noise(count, 5))
        # Local reductions of the radius model stenoses; those of the flow model signal loss.
        for profile, probability in ((radii, 0.2), (flows, 0.25)):
            if rng.random() < probability:
                distances = (arc_mm - rng.choice(arc_mm)) / (rng.uniform(1, 3) * max(radius, 1))
                profile *= 1 - rng.uniform(0.2, 0.65) * np.exp(-(distances**2))
        signals = 1 + (self.blood.inflow - 1) * flows
        # Within fat, a vessel is distinguishable only if it is brighter than the fat.
        is_in_fat = course == "scalp" or self.get_values(self.anatomy.is_base, points)
        signals = np.maximum(signals, 1 + np.where(is_in_fat, 1.35 * self.anatomy.fat - 0.7, 0))
        signals = np.maximum(signals, 1 + 1.2 * self.blood.min_contrast)
        voxel_mm = self.grid.spacing_mm.mean()
        min_radii = 1.5 * voxel_mm * np.sqrt(self.blood.min_contrast / (signals - 1) / np.pi)
        visible_radii = np.maximum(radii, min_radii).clip(np.where(is_in_fat, 0.55, MIN_RADIUS_MM))
        self.curves.append(np.column_stack([points, visible_radii, signals]))
        if course == "sinus":
            # Two parallel tubes along the skull flatten the cross-section, like a vein's.
            tangents = np.gradient(points, axis=0)
            lateral = normalize_vectors(np.cross(tangents, points - self.center_mm))
            for side in (-1, 1):
                offsets = np.maximum(rng.uniform(0, 0.9) + 0.4 * self._sample_noise(count, 5), 0)
                parallel = points + (side * offsets * visible_radii)[:, None] * lateral
                self.curves.append(np.column_stack([parallel, 0.65 * visible_radii, signals]))
        if radius > MIN_PARENT_RADIUS_MM:
            curve = np.column_stack([points, radii, signals])
            self._add_branches("surface" if course == "sinus" else course, curve, arc_mm[-1])

    def _add_branches(self, course: Course, curve: np.ndarray, length_mm: float) -> None:
        """Add branches at random points and at the end of `curve`, some with an aneurysm."""
        rng = self.rng
        for index in [*rng.integers(1, len(curve), rng.poisson(length_mm / 55)), -1]:
            point, radius = curve[index, :3], curve[index, 3]
            tangent = normalize_vectors(point - curve[index - 1, :3])
            normal = normalize_vectors(np.cross(tangent, rng.normal(size=3)))
            if radius > 0.8 and rng.random() < 0.12:
                sac_mm = sample_log_uniform(1, 6, rng)
                neck = point + normal * (radius + sac_mm * rng.uniform(0.1, 0.8))
                dome = neck + normal * sac_mm * rng.uniform(0.05, 0.6)
                signal = 1 + (curve[index, 4] - 1) * rng.uniform(0.6, 1)
                self.curves.append(np.array([[*neck, sac_mm, signal], [*dome, sac_mm, signal]]))
            fraction = rng.uniform(0.3, 0.75) if index > 0 else rng.uniform(0.6, 0.85)
            self.add_tube(course, point, tangent + rng.uniform(0.3, 2) * normal, fraction * radius)

    def _sample_path(
        self, course: Course, start: np.ndarray, axis: np.ndarray, radius: float, step: float
    ) -> np.ndarray:
        """Return a random path, truncated where it leaves the field of view or its tissue."""
        rng, anatomy = self.rng, self.anatomy
        count = int(rng.uniform(15, 55) * (1 + radius / 2) / step)
        sigma = rng.uniform(2, 6) * max(radius, 1) / step
        noise = np.column_stack([self._sample_noise(count, sigma) for _ in range(3)])
        steps = normalize_vectors(axis) + rng.uniform(0.3, 1.1) * (noise - noise[0] * 0.7)
        steps = normalize_vectors(steps)
        points = start + step * (np.cumsum(steps, axis=0) - steps[0])
        if course not in ("deep", "base"):
            depth_map = anatomy.below_skin_mm if course == "scalp" else anatomy.below_skull_mm
            depth = self.get_values(depth_map, start[None])
            for _ in range(2):
                excess = ndimage.gaussian_filter1d(self.get_values(depth_map, points) - depth, 2)
                points += excess[:, None] * normalize_vectors(points - self.center_mm)
            is_valid = np.abs(self.get_values(depth_map, points) - depth) < 2.5
            is_valid &= self.get_values(anatomy.below_skin_mm, points) > radius + 0.5
        else:
            is_valid = self.get_values(anatomy.below_skull_mm, points) > radius / 2
            is_valid &= ~self.get_values(anatomy.is_base, points) | (radius > 0.6)
        margin = 2 * radius + 2
        is_valid &= ((points > -margin) & (points < self.grid.extent_mm + margin)).all(axis=1)
        return points[: np.argmin(np.r_[is_valid, False])]

    def _sample_noise(self, count: int, sigma: float) -> np.ndarray:
        """Return `count` samples of smooth 1D noise with a variance near 1, clipped to [-2, 2]."""
        noise = ndimage.gaussian_filter1d(self.rng.standard_normal(count), sigma)
        return np.clip(noise * np.sqrt(3.5 * sigma), -2, 2)


def grow_vessels(
    grid: Grid, center_mm: np.ndarray, anatomy: Anatomy, blood: BloodSignal, rng: Generator
) -> tuple[VesselTree, np.ndarray]:
    """Return the vessels of a head centered at `center_mm`, and the signal at each node."""
    generator = _VesselGenerator(grid, center_mm, anatomy, blood, rng)
    liters = grid.extent_mm.prod() / 1e6
    # A block has a higher vessel density than a real head, because vessels are the training target.
    density = sample_log_uniform(0.6, 1.5, rng) * min(liters**-0.6, 1)
    maps = anatomy.below_skin_mm, anatomy.below_skull_mm, anatomy.is_base
    for course, trunks_per_liter, radius_range in TRUNKS:
        points = rng.uniform(0, grid.extent_mm, (20_000, 3))
        skin_mm, skull_mm, is_base = (generator.get_values(array, points) for array in maps)
        is_valid = {
            "deep": skull_mm > 3,
            "base": (skull_mm > 3) & is_base,
            "surface": (skull_mm > 0.3) & (skull_mm < 3) & ~is_base,
            "sinus": (skull_mm > 0.5) & (skull_mm < 3.5) & ~is_base,
            "scalp": (skin_mm > 2.5) & (skin_mm < 8),
        }
        for start in points[is_valid[course]][: rng.poisson(density * trunks_per_liter * liters)]:
            radius, axis = sample_log_uniform(*radius_range, rng), rng.normal(size=3)
            generator.add_tube(course, start, axis, radius)
            generator.add_tube(course, start, -axis, radius)
    nodes = np.vstack([np.zeros((0, 5)), *generator.curves])
    parents = np.arange(len(nodes)) - 1
    parents[np.cumsum([0, *map(len, generator.curves)], dtype=int)[:-1]] = -1
    return VesselTree(nodes[:, :3], parents, nodes[:, 3]), nodes[:, 4]
