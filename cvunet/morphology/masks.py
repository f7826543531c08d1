"""Connected components, surfaces, centerlines and diameters of a binary mask."""

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree
from skimage.morphology import skeletonize

from cvunet.core.geometry import Grid, find_bounding_box, get_box_start, grow_box, is_inside
from cvunet.morphology.thinning import thin_mask

# A structure is thin if its diameter is at most this many voxels.
THIN_VOXELS = 2.0
FACE_STEPS = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
# A restored branch must extend from the skeleton by this many local radii plus this many voxels.
MIN_BRANCH_RADII, MIN_BRANCH_VOXELS = 2.5, 2.0
# Above this foreground fraction, a distance transform is faster than k-d tree queries.
MIN_DENSE_FRACTION = 0.03
MIN_TREE_LENGTH_MM, MAX_ARTERY_DIAMETER_MM = 15.0, 7.0


def label_components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Return a map of the components, with IDs from 1, and their count.

    Components are 26-connected, because thin diagonal vessels touch only at edges and corners.
    """
    return ndimage.label(mask, np.ones((3, 3, 3), bool))


def find_cavities(mask: np.ndarray, max_voxels: int) -> np.ndarray:
    """Return a mask of the enclosed background components of at most `max_voxels` voxels."""
    component_map, _ = ndimage.label(~np.pad(mask, 1))
    exterior_id, component_map = component_map[0, 0, 0], component_map[1:-1, 1:-1, 1:-1]
    cavities = (component_map != exterior_id) & ~mask
    cavity_ids = component_map[cavities]
    cavities[cavities.copy()] = np.bincount(cavity_ids)[cavity_ids] <= max_voxels
    return cavities


def find_tunnels(mask: np.ndarray, max_area: int) -> np.ndarray:
    """Return the voxels of holes that `mask` encloses within a slice along any axis.

    `max_area` is in voxels and must be at most 4, so that every voxel of a hole touches `mask`.
    """
    padded, shape = np.pad(mask, 2).ravel(), np.add(mask.shape, 4)
    strides = np.array([shape[1] * shape[2], shape[2], 1])
    foreground, tunnels = np.flatnonzero(padded), []
    for axis in range(3):
        offsets = np.outer([1, -1], np.delete(strides, axis)).ravel()
        neighbors = (foreground[:, None] + offsets).ravel()
        border = np.unique(neighbors[~padded[neighbors]])
        neighbors = border[:, None] + offsets
        is_closed = (padded[neighbors] | np.isin(neighbors, border, kind="table")).all(axis=1)
        # A hole's voxels, and their neighbors, are adjacent only to `mask` or its border.
        is_beside_open = np.isin(neighbors[is_closed], border[~is_closed]).any(axis=1)
        points = np.column_stack(np.unravel_index(border[is_closed], shape)) - 2
        hole_ids = _label_points(points * np.where(np.arange(3) == axis, 2, 1), 1)
        is_small = np.bincount(hole_ids)[hole_ids] <= max_area
        tunnels.append(points[is_small & ~np.isin(hole_ids, hole_ids[is_beside_open])])
    return np.concatenate(tunnels)


def find_points(mask: np.ndarray) -> np.ndarray:
    """Return `np.argwhere(mask)`, several times faster for a sparse volume."""
    return np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape))


def get_values_at(array: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the value of `array` at each row of `points`, or 0 where it is out of bounds."""
    inside, values = is_inside(points, array.shape), np.zeros(len(points), array.dtype)
    values[inside] = array[tuple(points[inside].T)]
    return values


def find_surface_points(mask: np.ndarray) -> np.ndarray:
    """Return the indices of the voxels that a 6-connected erosion of `mask` removes."""
    points = find_points(mask)
    is_interior = np.all([get_values_at(mask, points + step) for step in FACE_STEPS], axis=0)
    return points[~is_interior]


def extract_centerline(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the skeleton voxels of `mask` (Lee et al. 1994) and the component ID of each.

    Every component has at least one skeleton voxel, so the maximum ID is the component count.
    """
    if (box := find_bounding_box(mask)) is None:
        return np.zeros((0, 3), int), np.zeros(0, int)
    component_map, _ = label_components(mask[box])
    skeleton = np.zeros(component_map.shape, bool)
    for component_id, part in enumerate(ndimage.find_objects(component_map), start=1):
        component = component_map[part] == component_id
        skeleton[part] |= component if component.size <= 2 else skeletonize(component)
    points = _restore_eroded_branches(mask[box], skeleton, component_map)
    component_ids = component_map[tuple(points.T)]
    order = np.argsort(component_ids, kind="stable")
    return points[order] + get_box_start(box), component_ids[order].astype(int)


def _restore_eroded_branches(
    mask: np.ndarray, skeleton: np.ndarray, component_map: np.ndarray
) -> np.ndarray:
    """Return the points of `skeleton` and of the branches of `mask` that it lacks.

    `skeletonize` erodes a tube of even width from its free end, up to a whole component. Thinning
    `mask` again with `skeleton` fixed restores those branches; its short spurs are discarded.
    """
    points = find_points(mask)
    is_kept = skeleton[tuple(points.T)]
    depths = _compute_depths(mask, points)
    added = np.flatnonzero(thin_mask(points, np.where(is_kept, -1, np.rint(2 * depths))) & ~is_kept)
    point_ids = component_map[tuple(points.T)]
    is_branch = ~np.isin(point_ids[added], point_ids[is_kept])
    if is_kept.any():
        # A fourth coordinate keeps each query within its own component.
        separated = np.column_stack([points, point_ids * float(sum(mask.shape))])
        distances, nearest = cKDTree(separated[is_kept]).query(separated[added])
        is_branch |= distances > MIN_BRANCH_RADII * depths[is_kept][nearest] + MIN_BRANCH_VOXELS
    branch_ids = _label_points(points[added], np.inf)
    is_kept[added[np.isin(branch_ids, branch_ids[is_branch])]] = True
    return points[is_kept]


def _compute_depths(mask: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the distance in voxels from each of `points` to the nearest surface voxel, plus 1."""
    surface = find_surface_points(mask)
    if len(points) < MIN_DENSE_FRACTION * mask.size:
        return cKDTree(surface, balanced_tree=False).query(points)[0] + 1
    is_interior = np.ones(mask.shape, bool)
    is_interior[tuple(surface.T)] = False
    return ndimage.distance_transform_edt(is_interior)[tuple(points.T)] + 1


def _label_points(points: np.ndarray, norm: float) -> np.ndarray:
    """Return a component ID for each point: 6-connected for `norm` 1, 26-connected for inf."""
    pairs = cKDTree(points, balanced_tree=False).query_pairs(1, p=norm, output_type="ndarray")
    graph = coo_array((np.ones(len(pairs)), pairs.T), shape=(len(points), len(points)))
    return connected_components(graph, directed=False)[1]


def measure_diameters_mm(
    mask: np.ndarray, points: np.ndarray, spacing_mm: np.ndarray
) -> np.ndarray:
    """Return twice the distance from each of `points` to the nearest background voxel face."""
    if (box := find_bounding_box(mask)) is None:
        return np.zeros(len(points))
    box = grow_box(box, 1, mask.shape)
    neighbors = (find_surface_points(mask[box]) + FACE_STEPS[:, None]).reshape(-1, 3)
    wall_mm = (neighbors[~get_values_at(mask[box], neighbors)] + get_box_start(box)) * spacing_mm
    points_mm = points * spacing_mm
    _, nearest = cKDTree(wall_mm, balanced_tree=False).query(points_mm)
    face_offsets = np.maximum(np.abs(wall_mm[nearest] - points_mm) - spacing_mm / 2, 0)
    return 2 * np.linalg.norm(face_offsets, axis=1)


def trace_tree(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the skeleton of `mask` as rows of z, y, x and diameter in mm.

    The result is empty unless a component has a tubular part of at least `MIN_TREE_LENGTH_MM`.
    """
    points, component_ids = extract_centerline(mask)
    diameters = measure_diameters_mm(mask, points, grid.spacing_mm)
    tubular_counts = np.bincount(component_ids[diameters <= MAX_ARTERY_DIAMETER_MM], minlength=1)
    if tubular_counts.max() * grid.spacing_mm.mean() < MIN_TREE_LENGTH_MM:
        return np.zeros((0, 4), np.float32)
    return np.column_stack([points, diameters]).astype(np.float32)


def is_thin(median_thickness_mm: float, spacing_mm: np.ndarray) -> bool:
    """Return whether the median thickness is at most `THIN_VOXELS` along the coarsest axis."""
    return bool(median_thickness_mm <= THIN_VOXELS * spacing_mm.max())
