"""A life-size synthetic angiogram with a random protocol and field of view."""

import numpy as np
from numpy.random import Generator
from scipy.spatial import cKDTree

from cvunet.core.geometry import Grid, Volume
from cvunet.morphology.masks import find_points
from cvunet.synthesis.acquisition import acquire_varied_image, paint_ellipsoid
from cvunet.synthesis.anatomy import Anatomy, generate_anatomy
from cvunet.synthesis.random_fields import sample_log_uniform, sample_smooth_noise
from cvunet.synthesis.rasterization import rasterize_tree
from cvunet.synthesis.simple_phantom import Phantom, make_phantom
from cvunet.synthesis.simple_tree import VesselTree, normalize_vectors
from cvunet.synthesis.varied_tree import BloodSignal, grow_vessels

SEMI_AXES_MM = np.array([72.0, 92.0, 74.0])
MIN_SPACING_MM, MAX_SPACING_MM = 0.25, 1.0
# The other phantoms are subvolumes of a head: many small volumes train better than a few large.
WHOLE_HEAD_PROBABILITY, SLAB_PROBABILITY = 0.02, 0.08
MAX_BLOCK_MM, MAX_BLOCK_VOXELS = 64.0, 1.6e6
# A simple phantom has a denser tree, in a miniature head.
SIMPLE_PROBABILITY, SKULL_STRIPPED_PROBABILITY, CLIPPING_PROBABILITY = 0.05, 0.1, 0.45
MAX_SPOTS = 7


def make_varied_phantom(seed: int | tuple[int, ...]) -> Phantom:
    """Generate a bright-blood phantom whose grid, contrast and artifacts depend on `seed`."""
    rng = np.random.default_rng(seed)
    if rng.random() < SIMPLE_PROBABILITY:
        return make_phantom(seed, spacing_mm=(round(rng.uniform(0.45, 0.9), 3),) * 3)
    semi_axes = SEMI_AXES_MM * rng.uniform(0.9, 1.08, 3)
    grid, center = _sample_field_of_view(semi_axes, rng)
    noise_sd = sample_log_uniform(0.04, 0.28, rng)
    blood = BloodSignal(sample_log_uniform(2.2, 8, rng), min_contrast=max(2.8 * noise_sd, 0.35))
    max_signal = max(sample_log_uniform(1.35, 3, rng), 1 + 3 * noise_sd)
    max_signal = max_signal if rng.random() < CLIPPING_PROBABILITY else np.inf
    max_fat_signal = min(0.72 * blood.inflow, 0.85 * max_signal, 3)
    anatomy = generate_anatomy(grid, center, semi_axes, max_fat_signal, rng)
    tree, node_signals = grow_vessels(grid, center, anatomy, blood, rng)
    vessels, signal = rasterize_tree(tree, grid.shape, grid.spacing_mm), anatomy.signal
    if len(voxels := find_points(vessels.fill)):
        # Use the nearest wall, not the nearest axis, so that a thin branch does not dim its parent.
        distances, nodes = cKDTree(tree.points_mm).query(voxels * grid.spacing_mm, 8)
        nodes, index = nodes.clip(max=len(node_signals) - 1), tuple(voxels.T)
        nearest = nodes[np.arange(len(voxels)), (distances - tree.radii_mm[nodes]).argmin(axis=1)]
        flow = 1 + rng.uniform(0, 0.2) * sample_smooth_noise(grid, rng.uniform(2, 6), rng)[index]
        signal[index] += vessels.fill[index] * (node_signals[nearest] * flow - signal[index])
    _paint_spots(anatomy, grid, tree, blood.inflow, rng)
    image = acquire_varied_image(Volume(signal, grid), vessels.radius_mm, noise_sd, max_signal, rng)
    if rng.random() < SKULL_STRIPPED_PROBABILITY:
        brain_mask = (anatomy.below_skull_mm > rng.uniform(-2, 1)) & ~anatomy.is_base
        if brain_mask.mean() > 0.2:
            image, vessels = image * brain_mask, vessels.apply_mask(brain_mask)
    return Phantom(Volume(np.rint(image).astype(np.int16), grid), vessels)


def _paint_spots(
    anatomy: Anatomy, grid: Grid, tree: VesselTree, max_signal: float, rng: Generator
) -> None:
    """Add bright spots, like clots or lipomas. Unlike aneurysms, they touch no vessel of `tree`."""
    signal = Volume(anatomy.signal, Grid.from_spacing(grid.shape, (1, 1, 1)))
    for voxel in rng.integers(grid.shape, size=(rng.integers(MAX_SPOTS + 1), 3)):
        size_mm = sample_log_uniform(1, 4, rng) * rng.uniform(0.75, 1.25, 3)
        gap_mm = tree.compute_distance_mm(voxel * grid.spacing_mm)
        if min(gap_mm, anatomy.below_skull_mm[tuple(voxel)]) > size_mm.max() + 1:
            value = rng.uniform(1.5, max_signal)
            paint_ellipsoid(signal, voxel, size_mm / grid.spacing_mm, value, np.float64)


def _sample_field_of_view(semi_axes: np.ndarray, rng: Generator) -> tuple[Grid, np.ndarray]:
    """Return a grid, and the position of the head's center relative to its first voxel in mm."""
    selector, extent, offset = rng.random(), 2 * semi_axes + 12, np.zeros(3)
    if selector < WHOLE_HEAD_PROBABILITY:
        spacing = np.full(3, rng.uniform(0.9, MAX_SPACING_MM))
    elif selector < WHOLE_HEAD_PROBABILITY + SLAB_PROBABILITY:
        spacing = rng.uniform(0.55, 0.7) * np.array([rng.uniform(1, 1.4), 1, 1])
        extent[0], offset[0] = rng.uniform(16, 30), rng.uniform(-0.45, 0.3) * semi_axes[0]
    else:
        spacing = np.full(3, rng.triangular(MIN_SPACING_MM, 0.55, 0.85))
        if rng.random() < 0.55:
            spacing[rng.choice(3, p=[0.8, 0.1, 0.1])] *= rng.uniform(1, 3)
        spacing = spacing.clip(max=MAX_SPACING_MM)
        extent = np.full(3, min(MAX_BLOCK_MM, (MAX_BLOCK_VOXELS * spacing.prod()) ** (1 / 3)))
        offset = semi_axes * normalize_vectors(rng.normal(size=3)) * rng.uniform(0.35, 0.8)
    shape = np.round(extent / spacing).astype(int).tolist()
    grid = Grid.from_spacing(shape, spacing.round(3).tolist())
    return grid, grid.extent_mm / 2 - offset
