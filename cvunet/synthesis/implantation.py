"""Rendering of a shape onto an artery, with that artery's intensity, blur and noise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.spatial.distance import cdist

from cvunet.core import geometry
from cvunet.core.geometry import Box, get_box_shape, get_box_start
from cvunet.morphology.implant_sites import ImplantSites
from cvunet.morphology.masks import find_points, label_components

RAY_LENGTH_MM, RAY_STEP_MM, RAY_COUNT = 6.0, 0.2, 12
MIN_PARENT_RADIUS_MM, MAX_PARENT_RADIUS_MM = 0.5, 3.5
# The maximum fraction of a sac that may overlap vessels other than its parent artery.
MAX_OVERLAP_FRACTION = 0.2
MIN_CONTRAST_TO_NOISE = 5.0

PointFilter = Callable[[np.ndarray], bool]


@dataclass(frozen=True)
class Wall:
    """A point on an artery's wall. The rows of `frame` are its normal, tangent and binormal."""

    site_index: int
    point_mm: np.ndarray
    frame: np.ndarray
    radius_mm: float
    lumen: float
    background: float
    blur_mm: float


@dataclass(frozen=True)
class Implant:
    """The new `voxels` of `box`, and the `mask` of the shape implanted there on `wall`."""

    wall: Wall
    box: Box
    voxels: np.ndarray
    mask: np.ndarray

    @property
    def points(self) -> np.ndarray:
        """The indices of the shape's voxels in the whole scan."""
        return find_points(self.mask) + get_box_start(self.box)


@dataclass(frozen=True)
class Implanter:
    """Creates implants for `channel`. `clipping_value` is infinity for an unclipped scan."""

    channel: np.ndarray
    spacing_mm: np.ndarray
    sites: ImplantSites
    clipping_value: float

    def generate_implants(
        self, spheres: np.ndarray, is_allowed: PointFilter, attempts: int, rng: Generator
    ) -> Iterator[Implant]:
        """Sample `attempts` sites lazily, and yield an implant at each where `spheres` fits.

        `is_allowed` receives the wall point in mm. The shape is the same in every attempt, so
        that large shapes are not underrepresented.
        """
        for _ in range(attempts):
            wall = self.measure_wall(self.sites.sample_index(rng), rng)
            implant = wall and is_allowed(wall.point_mm) and self.create_implant(wall, spheres, rng)
            if isinstance(implant, Implant):
                yield implant

    def measure_wall(self, index: int, rng: Generator) -> Wall | None:
        """Measure the wall at site `index` in a random direction; return None if not an artery.

        The wall is measured on the scan, because masks are often thinner than the lumen.
        """
        tangent, center = self.sites.tangents[index], self.sites.points[index] * self.spacing_mm
        normal = 2 * self.sites.outward[index] + rng.normal(size=3)
        normal -= (normal @ tangent) * tangent
        normal /= np.linalg.norm(normal)
        frame = np.array([normal, tangent, np.cross(normal, tangent)])
        angles = np.linspace(0, 2 * np.pi, RAY_COUNT, endpoint=False)[:, None, None]
        distances = np.arange(0, RAY_LENGTH_MM, RAY_STEP_MM)[:, None]
        rays = center + distances * (np.cos(angles) * normal + np.sin(angles) * frame[2])
        box = self._make_box(center - RAY_LENGTH_MM, center + RAY_LENGTH_MM)
        coordinates = (rays / self.spacing_mm - get_box_start(box)).T
        region = self.channel[box].astype(np.float32)
        profiles = ndimage.map_coordinates(region, coordinates, order=1, mode="nearest").T
        lumen, background = profiles[:, :3].mean(), np.median(profiles[:, len(distances) // 2 :])
        is_dark = profiles < (lumen + background) / 2
        radii = np.where(is_dark.any(axis=1), is_dark.argmax(axis=1) - 0.5, np.inf) * RAY_STEP_MM
        radius = float(np.median(radii))
        if not MIN_PARENT_RADIUS_MM <= radius <= MAX_PARENT_RADIUS_MM or radii[0] > 1.6 * radius:
            return None
        if lumen >= background + 0.97 * (self.clipping_value - background):
            lumen = background + (lumen - background) * rng.uniform(1.1, 1.5)
        max_slope = np.median(-np.diff(profiles, axis=1).min(axis=1)) / RAY_STEP_MM
        blur_mm = min((lumen - background) / (max_slope * np.sqrt(2 * np.pi)), 0.9)
        return Wall(index, center + radii[0] * normal, frame, radius, lumen, background, blur_mm)

    def create_implant(self, wall: Wall, spheres: np.ndarray, rng: Generator) -> Implant | None:
        """Render `spheres` on `wall`, or return None if the shape does not fit there."""
        radii, max_radius, voxel_mm = spheres[:, 3:], spheres[:, 3].max(), self.spacing_mm.mean()
        # A sphere that extended through the artery would also protrude from its opposite side.
        center_heights = np.maximum(spheres[:, 0], spheres[:, 3] - 1.6 * wall.radius_mm)
        centers = wall.point_mm + np.column_stack([center_heights, spheres[:, 1:3]]) @ wall.frame
        low, high = (centers - radii).min(axis=0), (centers + radii).max(axis=0)
        if (low < 0).any() or (high > (np.array(self.channel.shape) - 1) * self.spacing_mm).any():
            return None
        box = self._make_box(low - 3 * wall.blur_mm, high + 3 * wall.blur_mm)
        original, shape = self.channel[box].astype(np.float32), get_box_shape(box)
        points_mm = (np.indices(shape).reshape(3, -1).T + get_box_start(box)) * self.spacing_mm
        distances = (cdist(centers, points_mm) - radii).min(axis=0).reshape(shape)
        distances += 0.1 * max_radius * _sample_sinusoids(points_mm, max_radius, rng).reshape(shape)
        heights = ((points_mm - wall.point_mm) @ wall.frame[0]).reshape(shape)
        contrast, noise = wall.lumen - wall.background, self._sample_noise(box, rng)
        is_vessel = original > wall.background + contrast / 2
        overlap = is_vessel[(distances < 0) & (heights > voxel_mm)]
        is_faint = contrast < MIN_CONTRAST_TO_NOISE * noise.std()
        if is_faint or not overlap.size or overlap.mean() > MAX_OVERLAP_FRACTION:
            return None

        # Sampling the edge twice has added about one voxel to the measured blur.
        sigma = np.sqrt(max(wall.blur_mm**2 - voxel_mm**2 / 4, 0)) / self.spacing_mm
        occupancy = np.clip(0.5 - distances / voxel_mm, 0, 1)
        occupancy = ndimage.gaussian_filter(occupancy, np.maximum(sigma, 0.35))
        blood = wall.background + contrast * _sample_flow(points_mm, heights, max_radius, rng)
        alpha = occupancy * np.clip((blood - original) / (0.1 * contrast), 0, 1)
        # Blending attenuates the scan's noise; the last term restores its variance.
        voxels = original + alpha * (blood - original) + np.sqrt(1 - (1 - alpha) ** 2) * noise
        components, _ = label_components((distances < 0) & ~is_vessel & (heights > -wall.radius_mm))
        largest_id = np.bincount(components.ravel())[1:].argmax() + 1
        return Implant(wall, box, np.minimum(voxels, self.clipping_value), components == largest_id)

    def _make_box(self, low_mm: np.ndarray, high_mm: np.ndarray) -> Box:
        start, stop = np.floor(low_mm / self.spacing_mm), np.ceil(high_mm / self.spacing_mm) + 1
        return geometry.clip_box(geometry.make_box(start, stop), self.channel.shape)

    def _sample_noise(self, box: Box, rng: Generator) -> np.ndarray:
        """Return the scan's high-pass residual in the darkest of three boxes adjacent to `box`."""
        shape = np.array(get_box_shape(box))
        starts = get_box_start(box) + rng.choice([-1, 1], (3, 3)) * shape
        starts = np.clip(starts, 0, self.channel.shape - shape)
        boxes = [geometry.make_box(start, start + shape) for start in starts]
        regions = [self.channel[adjacent].astype(np.float32, order="C") for adjacent in boxes]
        darkest = min(regions, key=lambda region: region.max() if np.ptp(region) else np.inf)
        residual = darkest - ndimage.uniform_filter(darkest, 5)
        limit = 4 * np.abs(residual).mean()
        return np.clip(residual, -limit, limit)


def _sample_sinusoids(points_mm: np.ndarray, feature_mm: float, rng: Generator) -> np.ndarray:
    """Evaluate a random field with an SD near 1 and features of about `feature_mm`."""
    phases = points_mm @ rng.normal(0, 1.3 / feature_mm, (3, 3)) + rng.uniform(0, 2 * np.pi, 3)
    return 0.8 * np.sin(phases.astype(np.float32)).sum(axis=1)


def _sample_flow(
    points_mm: np.ndarray, heights_mm: np.ndarray, radius_mm: float, rng: Generator
) -> np.ndarray:
    """Return the sac's signal relative to the parent artery, decreasing toward the dome."""
    loss = rng.uniform(0, min(0.25 + 0.1 * radius_mm, 0.55))
    depth = np.clip(0.3 + heights_mm / (1.5 * radius_mm), 0, 1)
    variation = _sample_sinusoids(points_mm, radius_mm, rng).reshape(depth.shape)
    return 1 - loss * depth * (1 + 0.3 * variation)


def estimate_clipping_value(channel: np.ndarray, skeleton: np.ndarray) -> float:
    """Return the maximum on `skeleton` if over 2% of its voxels have that value, else infinity."""
    values = channel[tuple(skeleton[:, :3].astype(int).T)].astype(np.float32)
    return float(values.max()) if np.mean(values == values.max()) > 0.02 else np.inf
