"""A small synthetic angiogram: an ellipsoidal head, a vessel tree and hard negatives."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from cvunet.core.geometry import Grid, Shape, Volume, make_full_box
from cvunet.synthesis import acquisition
from cvunet.synthesis.random_fields import sample_smooth_noise
from cvunet.synthesis.rasterization import RasterizedTree, rasterize_tree
from cvunet.synthesis.simple_tree import VesselTree, grow_tree

DEFAULT_SHAPE = (80, 112, 96)
DEFAULT_SPACING_MM = (0.8, 0.8, 0.8)
# The outer radius of each layer, as a fraction of the head's radius.
BRAIN_RADIUS, SKULL_RADIUS, SCALP_RADIUS = 0.84, 0.91, 1.0
VOXELS_PER_SPOT = 40_000


@dataclass(frozen=True)
class Contrast:
    """Tissue signals and the range of the noise SD, relative to the brain's signal."""

    blood: float
    spots: float
    fluid: float
    skull: float
    fat: float
    noise: tuple[float, float]


BRIGHT_BLOOD = Contrast(blood=3.0, spots=2.6, fluid=0.55, skull=0.25, fat=2.4, noise=(0.08, 0.14))
BLACK_BLOOD = Contrast(blood=0.05, spots=0.15, fluid=0.4, skull=0.12, fat=1.7, noise=(0.04, 0.07))


@dataclass(frozen=True)
class Phantom:
    """A synthetic int16 scan and its ground truth."""

    image: Volume
    vessels: RasterizedTree


def make_phantom(
    seed: int | tuple[int, ...],
    *,
    shape: Shape = DEFAULT_SHAPE,
    spacing_mm: tuple[float, ...] = DEFAULT_SPACING_MM,
    black_blood: bool = False,
    separate_spots: bool = False,
) -> Phantom:
    """Generate a phantom whose head fills the field of view. `shape` and `spacing_mm` are z, y, x.

    `separate_spots` omits bright spots that touch a vessel, which would resemble aneurysms.
    """
    rng, grid = np.random.default_rng(seed), Grid.from_spacing(shape, spacing_mm)
    contrast = BLACK_BLOOD if black_blood else BRIGHT_BLOOD
    center = grid.extent_mm * rng.uniform(0.48, 0.52, 3)
    semi_axes = grid.extent_mm * rng.uniform(0.43, 0.47, 3)
    voxel_mm = float(grid.voxel_mm3 ** (1 / 3))
    root_radius_mm = rng.uniform(2.4, 3.2) * voxel_mm
    tree = grow_tree(center, BRAIN_RADIUS * semi_axes, voxel_mm, root_radius_mm, rng)
    vessels = rasterize_tree(tree, shape, grid.spacing_mm)
    signal = _render_head(grid, center, semi_axes, contrast, tree if separate_spots else None, rng)
    # The flow, and with it the contrast of blood, varies in space.
    flow = np.clip(0.9 + 0.1 * sample_smooth_noise(grid, 20 * voxel_mm, rng), 0.6, 1.0)
    signal += vessels.fill * flow * (contrast.blood - signal)
    image = acquisition.acquire_simple_image(signal, grid, contrast.noise, rng)
    return Phantom(Volume(np.rint(image).astype(np.int16), grid), vessels)


def _render_head(
    grid: Grid,
    center_mm: np.ndarray,
    semi_axes_mm: np.ndarray,
    contrast: Contrast,
    avoided_tree: VesselTree | None,
    rng: Generator,
) -> np.ndarray:
    """Return the noise-free signal of all tissues, with no spot touching `avoided_tree`."""

    def sample_noise(feature_voxels: float) -> np.ndarray:
        return sample_smooth_noise(grid, feature_voxels * voxel_mm, rng)

    def paint_region(offset: np.ndarray, size_mm: np.ndarray, value: float) -> None:
        position_mm = center_mm + offset * semi_axes_mm
        acquisition.paint_ellipsoid(Volume(signal, grid), position_mm, size_mm, value, np.float32)

    voxel_mm, spacing, box = grid.voxel_mm3 ** (1 / 3), grid.spacing_mm, make_full_box(grid.shape)
    radii = acquisition.compute_ellipsoid_radii(box, spacing, center_mm, semi_axes_mm, np.float32)
    radii *= 1 + 0.012 * sample_noise(14)
    brain = 1 + 0.08 * sample_noise(6)
    # Sulci are thin dark sheets, which resemble black-blood vessels on a single slice.
    brain[(np.abs(sample_noise(14)) < 0.07) & (radii > 0.62)] = contrast.fluid
    fat = contrast.fat * (1 + 0.18 * sample_noise(5))
    layers = [radii < BRAIN_RADIUS, radii < SKULL_RADIUS, radii < SCALP_RADIUS]
    signal = np.select(layers, [brain, np.float32(contrast.skull), fat])
    for side in (-1, 1):
        ventricle, orbit = np.array([[0.1, 0, 0.13 * side], [-0.3, -0.75, 0.3 * side]])
        paint_region(ventricle, semi_axes_mm * [0.1, 0.3, 0.07], contrast.fluid)
        paint_region(orbit, semi_axes_mm * 0.13, contrast.fat)
    for _ in range(max(signal.size // VOXELS_PER_SPOT, 3)):
        size_mm = rng.uniform(1.5, 3.2) * rng.uniform(0.8, 1.2, 3) * voxel_mm
        offset, min_gap_mm = rng.uniform(-0.45, 0.45, 3), size_mm.max() + spacing.max()
        position_mm = center_mm + offset * semi_axes_mm
        if not avoided_tree or avoided_tree.compute_distance_mm(position_mm) >= min_gap_mm:
            paint_region(offset, size_mm, contrast.spots)
    return ndimage.gaussian_filter(signal, 0.6)
