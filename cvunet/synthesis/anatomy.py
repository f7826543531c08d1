"""The tissues of a head in an arbitrary field of view. Signals are relative to the brain's."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from cvunet.core.geometry import Grid
from cvunet.synthesis.random_fields import sample_smooth_noise

EYE_RADIUS_MM, ORBIT_RADIUS_MM = 12.0, 21.0
EAR_PROBABILITY = 0.5


@dataclass(frozen=True)
class Anatomy:
    """The noise-free signal, with depth maps in mm that are positive inside the head.

    `is_base` marks the face and the skull base. `fat` is the mean signal of fat.
    """

    signal: np.ndarray
    below_skin_mm: np.ndarray
    below_skull_mm: np.ndarray
    is_base: np.ndarray
    fat: float


class _TissueRenderer:
    """Samples the tissue signals of one head, and renders their textures on `grid`."""

    def __init__(self, grid: Grid, max_fat_signal: float, rng: Generator) -> None:
        self.grid, self.rng, self.fat = grid, rng, max_fat_signal * rng.uniform(0.6, 1)
        self.muscle, self.fluid, self.bone = rng.uniform((0.6, 0.3, 0), (1.05, 0.85, 0.2)).tolist()

    def sample_noise(self, min_mm: float, max_mm: float) -> np.ndarray:
        """Return smooth noise with a feature size between `min_mm` and `max_mm`."""
        return sample_smooth_noise(self.grid, self.rng.uniform(min_mm, max_mm), self.rng)

    def sample_sheets(self, min_mm: float, max_mm: float, thickness_mm: float) -> np.ndarray:
        """Return the occupancy, in [0, 1], of sheets along the zero level set of a noise field."""
        size = self.rng.uniform(min_mm, max_mm)
        field = self.sample_noise(size, size) + 0.15 * self.sample_noise(size / 3, size / 3)
        # The field changes by about 1.5 over its feature size.
        return _compute_occupancy(thickness_mm / 2 - np.abs(field) * size / 1.5)

    def render_fat(self) -> np.ndarray:
        """Return fat with lobules and strands, which networks most often confuse with vessels."""
        rng, sample_noise = self.rng, self.sample_noise
        texture = rng.uniform(0.03, 0.22) * sample_noise(0.9, 3) + 0.15 * sample_noise(8, 30)
        amplitude = rng.uniform(0, 0.12)
        strand_mm = rng.permutation(rng.uniform((1.2, 2, 6), (2.5, 4, 16)))
        texture += amplitude * sample_smooth_noise(self.grid, strand_mm, rng)
        septa = rng.uniform(0, 0.8) * self.sample_sheets(3, 12, rng.uniform(0.4, 1.2))
        return self.fat * (1 + texture) * (1 - septa)

    def render_brain(self, depth_mm: np.ndarray) -> np.ndarray:
        """Return gray and white matter with sulci, fluid spaces and bright regions."""
        rng, sample_noise = self.rng, self.sample_noise
        signal = 1 + rng.uniform(0, 0.13) * np.tanh(2 * sample_noise(7, 16))
        signal += rng.uniform(0, 0.04) * sample_noise(1, 3)
        cortex = _compute_occupancy((rng.uniform(10, 40) - depth_mm) / 8 + sample_noise(20, 40))
        _blend_tissue(signal, self.fluid, self.sample_sheets(9, 22, rng.uniform(0.6, 2.5)) * cortex)
        ventricles = _compute_occupancy(6 * (sample_noise(14, 30) - rng.uniform(0.8, 2)))
        _blend_tissue(signal, self.fluid, ventricles)
        # Bright structures that are not vessels: the pituitary, a cyst, an old hemorrhage.
        bright_signal = max(min(self.fat, 1.7) * rng.uniform(0.7, 1), 1)
        _blend_tissue(signal, bright_signal, _compute_occupancy(3 * (sample_noise(6, 14) - 2.5)))
        return signal

    def render_skull_base(self, fat: np.ndarray) -> np.ndarray:
        """Return a mixture of muscle, fat planes, bone, and air spaces with their mucosa."""
        rng, sample_noise, sample_sheets = self.rng, self.sample_noise, self.sample_sheets
        signal = self.muscle * (1 + rng.uniform(0.03, 0.15) * sample_noise(1.5, 5))
        planes = sample_sheets(8, 25, rng.uniform(0.8, 3)) * _compute_occupancy(
            sample_noise(8, 20) + 0.5
        )
        pads = 5 * (sample_noise(8, 22) + 0.3 * sample_noise(3, 5) - rng.uniform(0.2, 1.2))
        self.blend_fat(signal, fat, np.maximum(planes, _compute_occupancy(pads)))
        _blend_tissue(signal, self.bone, sample_sheets(10, 30, rng.uniform(1, 3)))
        air = 10 * (sample_noise(18, 35) + 0.25 * sample_noise(3, 7) - rng.uniform(0.1, 1.2))
        _blend_tissue(signal, rng.uniform(0.7, 1.3), _compute_occupancy(air + rng.uniform(0, 2)))
        _blend_tissue(signal, 0, _compute_occupancy(air))
        folds = sample_sheets(6, 12, rng.uniform(0.8, 2.5)) * _compute_occupancy(
            4 * sample_noise(15, 30)
        )
        _blend_tissue(signal, rng.uniform(0.7, 1.5), folds * _compute_occupancy(air))
        return signal

    def blend_ears(self, signal: np.ndarray, fat: np.ndarray, depth_mm: np.ndarray) -> None:
        """Add folds of skin and fat anywhere outside the scalp. Their rims resemble vessels."""
        rng, sample_noise = self.rng, self.sample_noise
        region = np.minimum(10 * (sample_noise(20, 35) - 0.4), depth_mm + rng.uniform(8, 20))
        folds = self.sample_sheets(12, 22, rng.uniform(2, 5))
        ears = folds * _compute_occupancy(region) * _compute_occupancy(-depth_mm)
        _blend_tissue(signal, 0.9 + (fat - 0.9) * _compute_occupancy(sample_noise(4, 10)), ears)

    def blend_fat(self, signal: np.ndarray, fat: np.ndarray, fraction: np.ndarray) -> None:
        """Blend `fat` into `signal`, with out-of-phase cancellation at fat-water boundaries."""
        _blend_tissue(signal, fat, fraction)
        signal *= 1 - self.rng.uniform(0, 3.2) * fraction * (1 - fraction)


def generate_anatomy(
    grid: Grid, center_mm: np.ndarray, semi_axes_mm: np.ndarray, max_fat: float, rng: Generator
) -> Anatomy:
    """Render the part of an ellipsoidal head in `grid`, with a mean fat signal up to `max_fat`."""
    renderer = _TissueRenderer(grid, max_fat, rng)
    sample_noise = renderer.sample_noise
    offsets = [
        (indices * grid.spacing_mm[axis] - center_mm[axis]).astype(np.float32)
        for axis, indices in enumerate(np.indices(grid.shape, sparse=True))
    ]
    z, y, x = (offset / float(axis) for offset, axis in zip(offsets, semi_axes_mm, strict=True))
    depth = (1 - np.sqrt(z * z + y * y + x * x)) * float(semi_axes_mm.mean())
    depth += 2 * sample_noise(30, 50) + rng.uniform(0.1, 0.5) * sample_noise(5, 10)

    def sample_thickness(min_mm: float, max_mm: float, sd_mm: float) -> np.ndarray:
        return np.maximum(rng.uniform(min_mm, max_mm) + sd_mm * sample_noise(12, 40), 0)

    below_skin = depth - rng.uniform(0.8, 2)
    below_fat = below_skin - sample_thickness(0.8, 6, 1.5)
    below_muscle = below_fat - sample_thickness(0, 4, 3)
    below_skull = below_muscle - (2.5 + sample_thickness(0.5, 5, 2))
    fat = renderer.render_fat()
    signal = rng.uniform(0.6, 1.4) * _compute_occupancy(depth)
    _blend_tissue(signal, renderer.muscle, _compute_occupancy(below_fat))
    renderer.blend_fat(signal, fat, _compute_occupancy(below_skin) * _compute_occupancy(-below_fat))
    _blend_tissue(signal, renderer.bone, _compute_occupancy(below_muscle))
    deep_fat = _compute_occupancy(below_muscle + sample_thickness(0, 1.2, 0.8) - 0.3)
    _blend_tissue(
        signal,
        fat,
        deep_fat * _compute_occupancy(-below_muscle) * _compute_occupancy(below_fat - 0.8),
    )
    if rng.random() < EAR_PROBABILITY:
        renderer.blend_ears(signal, fat, depth)
    diploe = _compute_occupancy(below_muscle - 1.5) * _compute_occupancy(-below_skull - 1.5)
    marrow = diploe * _compute_occupancy(sample_noise(2, 8) + rng.uniform(-0.8, 1.5))
    _blend_tissue(signal, rng.uniform(0.2, 1) * fat, marrow)
    _blend_tissue(signal, renderer.fluid, _compute_occupancy(below_skull))
    below_cortex = below_skull - sample_thickness(0, 2.5, 1)
    _blend_tissue(signal, renderer.render_brain(below_cortex), _compute_occupancy(below_cortex))

    # The cranial floor rises toward the face.
    below_floor = 60 * (-z - 0.45 * y - rng.uniform(0.2, 0.4)) + 5 * sample_noise(15, 30)
    if (below_floor > -4).any():
        floor, base = (
            _compute_occupancy(below_floor + 3) * _compute_occupancy(below_skull),
            _compute_occupancy(below_floor),
        )
        _blend_tissue(signal, rng.uniform(0.1, 0.7), floor)
        _blend_tissue(signal, renderer.render_skull_base(fat), base * _compute_occupancy(below_fat))
        for side in (-1, 1):
            eye_center = (np.array([-0.2, -0.75, 0.38 * side]) * semi_axes_mm).tolist()
            dz, dy, dx = (offsets[axis] - eye_center[axis] for axis in range(3))
            eye_mm = np.sqrt(dz**2 + dy**2 + dx**2)
            orbit = (
                _compute_occupancy(ORBIT_RADIUS_MM - eye_mm) * base * _compute_occupancy(below_skin)
            )
            renderer.blend_fat(signal, fat, orbit)
            _blend_tissue(signal, 1.1, _compute_occupancy(EYE_RADIUS_MM - eye_mm))
            _blend_tissue(signal, renderer.fluid, _compute_occupancy(EYE_RADIUS_MM - 1 - eye_mm))
    return Anatomy(signal, depth, below_skull, below_floor > -3, renderer.fat)


def _compute_occupancy(distance_mm: np.ndarray) -> np.ndarray:
    """Convert a signed distance to an occupancy in [0, 1], with an edge about one voxel wide."""
    return np.clip(0.5 + 1.5 * distance_mm, 0, 1)


def _blend_tissue(signal: np.ndarray, value: np.ndarray | float, fraction: np.ndarray) -> None:
    """Interpolate `signal` toward `value` by `fraction`, in place."""
    signal += fraction * (value - signal)
