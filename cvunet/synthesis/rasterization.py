"""Rasterization of a vessel tree with partial volume."""

from dataclasses import dataclass

import numpy as np

from cvunet.core.geometry import Shape, clip_box, is_inside, make_box
from cvunet.synthesis.simple_tree import VesselTree

POINTS_PER_SEGMENT = 9


@dataclass(frozen=True)
class RasterizedTree:
    """A tree on a grid. `fill` is the blood fraction; `radius_mm` is 0 in unlabeled voxels."""

    fill: np.ndarray
    radius_mm: np.ndarray
    centerline: np.ndarray
    centerline_radius_mm: np.ndarray

    def apply_mask(self, region: np.ndarray) -> "RasterizedTree":
        """Return the part of the tree inside `region`."""
        is_kept = region[tuple(self.centerline.T)]
        line = self.centerline[is_kept], self.centerline_radius_mm[is_kept]
        return RasterizedTree(self.fill * region, self.radius_mm * region, *line)


def rasterize_tree(tree: VesselTree, shape: Shape, spacing_mm: np.ndarray) -> RasterizedTree:
    """Label each voxel whose center lies in the lumen or that the centerline passes through."""
    fill, radius_map = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    voxel_mm, nodes = spacing_mm.min(), np.flatnonzero(tree.parents >= 0)
    starts, ends = tree.points_mm[tree.parents[nodes]], tree.points_mm[nodes]
    radii = tree.radii_mm[nodes]
    for start, end, radius in zip(starts, ends, radii, strict=True):
        low = np.floor((np.minimum(start, end) - radius) / spacing_mm) - 1
        high = np.ceil((np.maximum(start, end) + radius) / spacing_mm) + 2
        box = clip_box(make_box(low, high), shape)
        offset = np.moveaxis(np.mgrid[box], 0, -1) * spacing_mm - start
        projection = np.clip(offset @ (end - start) / np.sum((end - start) ** 2), 0, 1)
        radial = offset - projection[..., None] * (end - start)
        distance = np.linalg.norm(radial, axis=-1)
        # The partial-volume width is one voxel, so it is larger along a coarse axis.
        width = np.linalg.norm(radial * spacing_mm, axis=-1) / (distance + 1e-9)
        occupancy = np.clip(0.5 + (radius - distance) / np.maximum(width, voxel_mm), 0, 1)
        fill[box] = np.maximum(fill[box], occupancy * min(np.pi * (radius / voxel_mm) ** 2, 1))
        radius_map[box] = np.maximum(radius_map[box], radius * (distance <= radius))
    fractions = np.linspace(0, 1, POINTS_PER_SEGMENT)[:, None, None]
    line = _rasterize_segments(starts + fractions * (ends - starts), spacing_mm)
    line_radii, inside = np.broadcast_to(radii, line.shape[:2]), is_inside(line, shape)
    np.maximum.at(radius_map, tuple(line[inside].T), line_radii[inside].astype(np.float32))
    line = np.unique(line[inside], axis=0)
    return RasterizedTree(fill, radius_map, line, radius_map[tuple(line.T)])


def _rasterize_segments(points_mm: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the voxels of a digital line per segment. Shapes are (points, segments, 3)."""
    exact = points_mm / spacing_mm
    voxels, direction = np.rint(exact).astype(int), exact[-1] - exact[0]
    segments, axes = np.arange(len(direction)), np.argmax(np.abs(direction), axis=1)
    # Move each point along its segment to the nearest voxel plane of the dominant axis.
    shifts = (voxels - exact)[:, segments, axes] / direction[segments, axes]
    voxels[1:-1] = np.rint(exact + shifts[..., None] * direction)[1:-1]
    return voxels
