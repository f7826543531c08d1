"""Synthetic tube masks with known geometry."""

import numpy as np
from scipy.spatial.transform import Rotation

from cvunet.core.geometry import Grid, Volume, clip_box, make_box


def make_tubes(segments, spacing, *, seed=0, flat=False):
    """Rasterize `segments`, each a start, an end and a radius in world mm.

    An odd `seed` rotates the grid. `flat` gives flat instead of hemispherical ends.
    """
    segments = [(*np.array(ends, float), radius) for *ends, radius in segments]
    rng, affine = np.random.default_rng(seed), np.eye(4)
    rotation = Rotation.random(rng=rng).as_matrix() if seed % 2 else np.eye(3)
    affine[:3, :3] = rotation * spacing
    ends = np.array([end for segment in segments for end in segment[:2]]) @ rotation
    low = ends.min(axis=0) - 8 - (rng.random(3) if seed % 4 else 0.5) * np.array(spacing)
    affine[:3, 3] = rotation @ low
    grid = Grid(tuple(((ends.max(axis=0) + 8 - low) / spacing).astype(int).tolist()), affine)
    mask = np.zeros(grid.shape, np.uint8)
    for start, end, radius in segments:
        voxels, margin = grid.to_indices(np.array([start, end])), radius / np.array(spacing) + 2
        box = clip_box(
            make_box(voxels.min(axis=0) - margin, voxels.max(axis=0) + margin), grid.shape
        )
        offsets = grid.to_world_mm(np.moveaxis(np.mgrid[box], 0, -1)) - start
        projection = offsets @ (end - start) / np.sum((end - start) ** 2)
        radial = offsets - np.clip(projection, 0, 1)[..., None] * (end - start)
        inside = np.linalg.norm(radial, axis=-1) <= radius
        mask[box] |= inside & (np.abs(projection - 0.5) <= 0.5) if flat else inside
    return Volume(mask, grid)
