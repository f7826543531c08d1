"""A vessel mask as point sets in world millimeters: its interior voxels and its wall."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial import cKDTree

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, find_bounding_box
from cvunet.morphology import masks
from cvunet.morphology.masks import FACE_STEPS, get_values_at

MAX_VOXELS = 10_000_000
# The maximum mask thickness, above that of a giant aneurysm. It is checked on a voxel sample.
MAX_THICKNESS_MM, THICKNESS_SAMPLE_COUNT = 60.0, 200
# A tunnel with a cross-section above this is an anatomical loop, and is not filled.
MAX_TUNNEL_AREA_VOXELS = 4


@dataclass(frozen=True)
class Lumen:
    """A filled vessel mask with spatial indices in world millimeters.

    `interior` holds the centers of `voxels`. `wall` holds the center of each face between a
    foreground and a background voxel.
    """

    mask: np.ndarray
    grid: Grid
    voxels: np.ndarray
    interior: cKDTree
    wall: cKDTree
    wall_areas_mm2: np.ndarray

    @classmethod
    def from_mask(cls, mask: np.ndarray, grid: Grid) -> Self:
        """Index a nonempty `mask`. Raise `CVUNetError` if it is too large or thick for vessels."""
        if (voxel_count := np.count_nonzero(mask)) > MAX_VOXELS:
            raise CVUNetError(
                f"A vessel mask must have at most {MAX_VOXELS:,} labeled voxels, got "
                f"{voxel_count:,}. Check that the file is not a scan or a brain mask."
            )
        mask, box = mask.copy(), find_bounding_box(mask)
        assert box
        # Thinning would leave a cycle around a tunnel, and a shell around a cavity.
        mask[box][tuple(masks.find_tunnels(mask[box], MAX_TUNNEL_AREA_VOXELS).T)] = True
        mask[box] |= masks.find_cavities(mask[box], MAX_VOXELS)
        voxels = masks.find_points(mask)
        faces = [voxels[~get_values_at(mask, voxels + step)] + step / 2 for step in FACE_STEPS]
        areas = grid.voxel_mm3 / (np.abs(FACE_STEPS) @ grid.spacing_mm)
        interior = cKDTree(grid.to_world_mm(voxels), balanced_tree=False)
        wall = cKDTree(grid.to_world_mm(np.concatenate(faces)), balanced_tree=False)
        depths, _ = wall.query(interior.data[:: len(voxels) // THICKNESS_SAMPLE_COUNT + 1])
        if 2 * depths.max() > MAX_THICKNESS_MM:
            raise CVUNetError(
                f"A vessel mask must be at most {MAX_THICKNESS_MM:g} mm thick, got "
                f"{2 * depths.max():.1f} mm. Check the file and the spacing units in its header."
            )
        return cls(mask, grid, voxels, interior, wall, np.repeat(areas, [*map(len, faces)]))

    @property
    def min_spacing_mm(self) -> float:
        return float(self.grid.spacing_mm.min())

    @property
    def max_spacing_mm(self) -> float:
        return float(self.grid.spacing_mm.max())

    def compute_depth_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the distance from each of `points_mm` to the wall."""
        return self.wall.query(points_mm, workers=-1 if len(points_mm) > 10_000 else 1)[0]

    def contains_point(self, points_mm: np.ndarray) -> np.ndarray:
        """Return which of `points_mm`, of shape (..., 3), lie in a foreground voxel."""
        voxels = np.rint(self.grid.to_indices(points_mm)).astype(int)
        return get_values_at(self.mask, voxels.reshape(-1, 3)).reshape(voxels.shape[:-1])
