"""Postprocessing of one binary mask. Sizes are in voxels; components are 26-connected."""

import numpy as np
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import cKDTree

from cvunet.morphology.masks import find_cavities, find_surface_points, label_components

# A component is split only between parts that keep at least this many voxels after erosion.
MIN_CORE_VOXELS = 8


def smooth_mask(mask: np.ndarray, size: int) -> np.ndarray:
    """Apply a cubic mean filter with side length `size`, and threshold it at 0.5."""
    counts = np.pad(mask, size // 2, mode="edge").astype(np.min_scalar_type(size**3))
    for axis, length in enumerate(mask.shape):
        planes = np.moveaxis(counts, axis, 0)
        shifted = (planes[shift : shift + length] for shift in range(1, size))
        counts = np.moveaxis(sum(shifted, planes[:length]), 0, axis)
    return counts > size**3 // 2


def fill_cavities(mask: np.ndarray, size: int) -> np.ndarray:
    """Fill enclosed cavities of at most `size` voxels."""
    return mask | find_cavities(mask, size)


def remove_small_components(mask: np.ndarray, size: int) -> np.ndarray:
    """Remove components of fewer than `size` voxels."""
    component_ids, result = label_components(mask)[0][mask], np.zeros_like(mask)
    result[mask] = np.bincount(component_ids)[component_ids] >= size
    return result


def split_components(mask: np.ndarray, size: int) -> np.ndarray:
    """Separate thick parts that touch through a short neck which `size` erosions remove.

    A long, thin connection is a vessel, and is kept.
    """
    eroded = ndimage.binary_erosion(mask, iterations=size)
    core_map, _ = label_components(remove_small_components(eroded, MIN_CORE_VOXELS))
    points, seeds = np.argwhere(mask), np.argwhere(core_map)
    if not len(seeds):
        return mask
    distances, nearest = cKDTree(seeds).query(points, distance_upper_bound=size + 2)
    points, nearest = points[np.isfinite(distances)], nearest[np.isfinite(distances)]
    core_ids, result = core_map[tuple(seeds[nearest].T)], mask.copy()
    first, second = cKDTree(points).query_pairs(1, p=np.inf, output_type="ndarray").T
    # Of two adjacent voxels with different cores, remove the one with the higher core ID.
    higher = np.where(core_ids[first] > core_ids[second], first, second)
    result[tuple(points[higher[core_ids[first] != core_ids[second]]].T)] = False
    return result


def join_components(mask: np.ndarray, size: int) -> np.ndarray:
    """Connect components whose nearest voxels are at most `size` apart, shortest gaps first.

    Components that are already connected get no second connection, so no cycles are added.
    """
    component_map, component_count = label_components(mask)
    points = find_surface_points(mask)
    component_ids = component_map[tuple(points.T)]
    result, joined = mask.copy(), DisjointSet(range(component_count + 1))
    while gaps := _find_gaps(points, component_ids, size):
        for start, end in gaps:
            if joined.merge(component_ids[start], component_ids[end]):
                voxel_count = np.abs(points[end] - points[start]).max() + 1
                line = np.rint(np.linspace(points[start], points[end], voxel_count)).astype(int)
                result[tuple(line.T)] = True
        component_ids = np.array([joined[index] for index in joined])[component_ids]
    return result


def _find_gaps(points: np.ndarray, component_ids: np.ndarray, size: int) -> list[list[int]]:
    """Return index pairs of `points` in different components, at most `size` apart, shortest first.

    The pairs include the shortest gap of each component.
    """
    candidates = [np.zeros((0, 3))]
    # Two component IDs differ in at least one bit, so one search per bit covers all pairs.
    for bit in range(int(component_ids.max(initial=0)).bit_length()):
        ones, zeros = (np.flatnonzero((component_ids >> bit) % 2 == value) for value in (1, 0))
        for sources, targets in ((ones, zeros), (zeros, ones)) if len(zeros) and len(ones) else ():
            distances, nearest = cKDTree(points[targets], balanced_tree=False).query(
                points[sources], distance_upper_bound=size + 1e-6, workers=-1
            )
            is_near = np.isfinite(distances)
            columns = distances[is_near], sources[is_near], targets[nearest[is_near]]
            candidates.append(np.column_stack(columns))
    gaps = np.concatenate(candidates)
    pairs = gaps[np.lexsort(gaps.T[::-1]), 1:].astype(int)
    _, first_indices = np.unique(np.sort(component_ids[pairs], axis=1), axis=0, return_index=True)
    return pairs[np.sort(first_indices)].tolist()


# The keys are the values of `PostprocessingStep.name`, which plans files store.
STEP_FUNCTIONS = {
    "smooth": smooth_mask,
    "fill_holes": fill_cavities,
    "split": split_components,
    "remove_small": remove_small_components,
    "join": join_components,
}
