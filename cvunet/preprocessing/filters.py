"""Denoising and contrast enhancement, slice by slice."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from cvunet.core.parallel import count_usable_cores, map_with_prefetch
from cvunet.core.plans import SliceFilter
from cvunet.preprocessing.equalization import equalize_slice


def filter_slices(channel: np.ndarray, filters: Sequence[SliceFilter], axis: int) -> np.ndarray:
    """Apply `filters` in order to each slice of `channel` across `axis`. Return float32."""

    def filter_plane(plane: np.ndarray) -> np.ndarray:
        plane = plane.astype(np.float32)
        for step in filters:
            plane = _apply_filter(step, plane)
        return plane

    result = np.empty(channel.shape, np.float32)
    planes = map_with_prefetch(filter_plane, np.moveaxis(channel, axis, 0), count_usable_cores())
    for target, plane in zip(np.moveaxis(result, axis, 0), planes, strict=True):
        target[...] = plane
    return result


def _apply_filter(step: SliceFilter, plane: np.ndarray) -> np.ndarray:
    if step.name == "mean":
        return ndimage.uniform_filter(plane, step.size)
    if step.name == "median":
        return ndimage.median_filter(plane, step.size)
    if step.name == "gaussian":
        return ndimage.gaussian_filter(plane, step.sigma, radius=step.size // 2)
    return equalize_slice(plane, step.size, step.clip_limit)
