"""Segmentation of bright arteries by Otsu's threshold and region growing, without a model.

On a whole scan, Otsu's threshold (1979) separates the head from air. Here it is computed only from
voxels that are brighter than the surrounding tissue and lie below the scalp, so it separates
arteries from faint structures, in whole heads and in slabs, with or without intensity clipping.
"""

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu

from cvunet.core.geometry import Grid, Volume, find_bounding_box
from cvunet.morphology.masks import MIN_TREE_LENGTH_MM, find_points, label_components, trace_tree
from cvunet.morphology.thinning import NEIGHBORHOOD_OFFSETS
from cvunet.preprocessing.resampling import resample

# The median filter's size in coarse voxels. It exceeds every artery's diameter, to remove them.
COARSE_SPACING_MM, BACKGROUND_WINDOW = 2.0, 9
# Scalp fat is as bright as blood. It lies within this depth and this fraction of the maximum depth.
MAX_SCALP_MM, MAX_SCALP_FRACTION = 14.0, 0.25
# Seeds lie below the scalp depth; regions grow outward to this fraction of it.
MIN_GROWTH_DEPTH = 0.75
# The median of air exceeds the darkest intensity by at most this fraction of the intensity range.
MAX_AIR_LEVEL = 0.08
# The contrast of a vessel, in robust standard deviations of the tissue.
MIN_CONTRAST, SD_PER_MAD = 3.0, 1.4826
MIN_COMPONENT_MM, SHELL_MM = 4.0, 4.0


def find_arteries(channel: np.ndarray, grid: Grid) -> np.ndarray:
    """Return a mask of the arteries in `channel`, independent of its intensity scale."""
    step = np.maximum(np.round(COARSE_SPACING_MM / grid.spacing_mm), 1).astype(int)
    coarse, coarse_grid = channel[:: step[0], :: step[1], :: step[2]], grid.subsample_grid(step)
    background = coarse.astype(np.float32)
    for axis in range(3):
        background = ndimage.median_filter(background, BACKGROUND_WINDOW, axes=axis, mode="mirror")
    depth = _compute_relative_depth(background, coarse_grid.spacing_mm)
    is_deep = depth > 1
    # Without this lower bound, all tissue adjacent to bone or air would have high contrast.
    baseline = np.maximum(background, np.median(background[is_deep]))
    noise_sd = SD_PER_MAD * np.median(np.abs(coarse - background)[is_deep])
    baseline[depth < MIN_GROWTH_DEPTH] = np.max(coarse)
    contrast = resample(Volume(-baseline, coarse_grid), grid, "linear").array
    contrast += channel

    points = find_points(contrast > MIN_CONTRAST * noise_sd)
    points = points[is_deep[tuple((points // step).T)]]
    values = contrast[tuple(points.T)]
    if not (len(values) and np.ptp(values)):
        return np.zeros(grid.shape, bool)
    seed_level = threshold_otsu(values)
    growth_level = threshold_otsu(values[values <= max(seed_level, values.min())])
    component_map, component_count = label_components(contrast > growth_level)
    is_artery = np.zeros(component_count + 1, bool)
    is_artery[component_map[tuple(points[values > (seed_level + growth_level) / 2].T)]] = True
    for component_id, box in enumerate(ndimage.find_objects(component_map), start=1):
        is_artery[component_id] &= np.linalg.norm(grid.crop(box).extent_mm) >= MIN_COMPONENT_MM
    return is_artery[component_map]


def _compute_relative_depth(background: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the distance to the air around the head, in units of the scalp depth.

    Sinuses and the faces of a slab are not air. Without surrounding air, the depth is infinite.
    """
    low, high = np.percentile(background, [1, 90])
    tissue = background > low + 0.3 * (high - low)
    head = tissue.copy()
    for axis in range(3):
        backward = np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis), axis)
        head |= np.logical_or.accumulate(tissue, axis) & backward
    max_air = low + MAX_AIR_LEVEL * (high - low)
    if not _is_head_shaped(head) or np.median(background[~head]) > max_air:
        return np.full(background.shape, np.inf)
    depth = ndimage.distance_transform_edt(head, spacing_mm)
    return depth / min(MAX_SCALP_MM, MAX_SCALP_FRACTION * depth.max())


def _is_head_shaped(mask: np.ndarray) -> bool:
    """Return whether `mask` excludes the slice corners and at least 10% of its bounding box.

    A slab with a darker side or darker faces fails this test, so no scalp is excluded from it.
    """
    box, corners = find_bounding_box(mask), mask[:, [0, 0, -1, -1], [0, -1, 0, -1]]
    return box is not None and corners.mean() < 0.1 and mask[box].mean() < 0.9


def extract_artery_skeleton(image: Volume) -> np.ndarray:
    """Return `trace_tree`'s rows for the arteries in the first channel of a preprocessed `image`.

    The result is empty if less than `MIN_TREE_LENGTH_MM` of the skeleton is tubular.
    """
    channel, spacing_mm = image.array[0], image.grid.spacing_mm
    skeleton = trace_tree(find_arteries(channel, image.grid), image.grid)
    tubular_count = _is_tubular(channel, skeleton[:, :3].astype(int), spacing_mm).sum()
    return skeleton if tubular_count * spacing_mm.mean() >= MIN_TREE_LENGTH_MM else skeleton[:0]


def _is_tubular(channel: np.ndarray, points: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return which of `points` are brighter than most of a spherical shell around them.

    Fat and white matter have skeletons too, but extend in many directions.
    """
    directions = np.delete(NEIGHBORHOOD_OFFSETS, 13, axis=0)
    offsets = SHELL_MM / spacing_mm * directions / np.linalg.norm(directions, axis=1)[:, None]
    shell = np.clip(points[:, None] + np.rint(offsets).astype(int), 0, np.array(channel.shape) - 1)
    values = channel[tuple(shell.T)].astype(np.float32)
    lower, median, upper = np.percentile(values, [25, 50, 75], axis=0)
    return channel[tuple(points.T)] - median > MIN_CONTRAST * (upper - lower)
