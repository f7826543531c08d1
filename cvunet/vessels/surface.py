"""The surface of a mask as a triangle mesh in LPS millimeters."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from skimage.measure import marching_cubes

from cvunet.core.geometry import Volume, find_bounding_box, get_box_start

# At an isovalue below 0.5, voxels that share only an edge stay connected.
ISOVALUE = 0.45
# Smoothing would collapse thin vessels if a vertex could move further.
SMOOTHING_ITERATIONS, MAX_SHIFT_VOXELS = 4, 0.2


@dataclass(frozen=True)
class Surface:
    """A triangle mesh whose faces are counterclockwise when viewed from outside."""

    vertices_mm: np.ndarray
    faces: np.ndarray

    @classmethod
    def from_label_map(cls, label_map: Volume) -> "Surface":
        """Return the smoothed marching-cubes surface of the union of all labels."""
        if (box := find_bounding_box(label_map.array)) is None:
            return cls(np.zeros((0, 3)), np.zeros((0, 3), int))
        vertices, faces, *_ = marching_cubes(np.pad(label_map.array[box] != 0, 1), ISOVALUE)
        vertices = _smooth_vertices(vertices, faces) + get_box_start(box) - 1
        is_mirrored = np.linalg.det(label_map.grid.affine) < 0
        return cls(label_map.grid.to_world_mm(vertices), faces[:, :: 1 if is_mirrored else -1])

    def simplify(self, max_faces: int) -> "Surface":
        """Reduce to at most `max_faces` by vertex clustering (Rossignac and Borrel 1993)."""
        surface = self
        if len(self.faces) > max_faces:
            edges = np.diff(self.vertices_mm[self.faces[::100, :2]], axis=1)
            cell_mm = np.linalg.norm(edges, axis=2).mean()
        while len(surface.faces) > max_faces:
            cells = ((self.vertices_mm - self.vertices_mm.min(axis=0)) / cell_mm).astype(int)
            keys = np.ravel_multi_index(tuple(cells.T[::-1]), cells.max(axis=0)[::-1] + 1)
            clusters = np.unique(keys, return_inverse=True)[1]
            sums = np.column_stack([np.bincount(clusters, column) for column in self.vertices_mm.T])
            faces = clusters[self.faces]
            has_area = (faces != np.roll(faces, 1, axis=1)).all(axis=1)
            surface = Surface(sums / np.bincount(clusters)[:, None], faces[has_area])
            cell_mm *= max((len(surface.faces) / max_faces) ** 0.5, 1.15)
        return surface


def _smooth_vertices(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Apply Laplacian smoothing, moving no vertex by over `MAX_SHIFT_VOXELS` along any axis."""
    edges = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
    weights = 1 / np.bincount(edges[0])[edges[0]]
    neighbor_mean = coo_array((weights, edges), shape=(len(vertices),) * 2).tocsr()
    smoothed = vertices
    for _ in range(SMOOTHING_ITERATIONS):
        shift = neighbor_mean @ smoothed - vertices
        smoothed = vertices + np.clip(shift, -MAX_SHIFT_VOXELS, MAX_SHIFT_VOXELS)
    return smoothed
