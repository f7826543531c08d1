"""The preprocessing pipeline that training and prediction share. It never reads a label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cvunet.core import geometry
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Box, Grid, Volume
from cvunet.core.plans import Preprocessing
from cvunet.preprocessing import intensity
from cvunet.preprocessing.bias_field import correct_bias_into, estimate_bias_field
from cvunet.preprocessing.filters import filter_slices
from cvunet.preprocessing.foreground import find_foreground_blocks, find_foreground_box
from cvunet.preprocessing.resampling import resample
from cvunet.preprocessing.restoration import restore_channels

MAX_RESAMPLED_VOXELS = 2_000_000_000


@dataclass(frozen=True)
class PreprocessedImage:
    """A network input: `image` is float16, channels first.

    `foreground_mask` marks the blocks that are not air. `source_grid` is the whole scan's canonical
    grid.
    """

    image: Volume
    foreground_mask: Volume
    source_grid: Grid

    @property
    def is_resampled(self) -> bool:
        return not np.allclose(self.image.grid.spacing_mm, self.source_grid.spacing_mm)

    def find_foreground_part(self, box: Box) -> Box | None:
        """Return the part of `box`, a box of `image`, that is not air, or None if all of it is."""
        part = find_foreground_box(self.foreground_mask, self.image.grid.crop(box))
        return part and geometry.shift_box(part, geometry.get_box_start(box))


def preprocess_scan(
    channels: Sequence[np.ndarray], grid: Grid, settings: Preprocessing
) -> PreprocessedImage:
    """Restore, filter, crop, resample and normalize canonical channels."""
    restored = restore_channels(channels, grid.spacing_mm, settings.normalization)
    return preprocess_restored_channels(restored, grid, settings)


def preprocess_restored_channels(
    channels: Sequence[np.ndarray], grid: Grid, settings: Preprocessing
) -> PreprocessedImage:
    """Filter, crop, resample and normalize `channels`, the result of `restore_channels`."""
    if settings.skip_air:
        is_ct = [normalization.scheme == "ct" for normalization in settings.normalization]
        foreground = find_foreground_blocks(channels, grid, is_ct)
    else:
        foreground = Volume(np.ones((1, 1, 1), bool), grid.resize((1, 1, 1)))
    box = find_foreground_box(foreground, grid) or geometry.make_full_box(grid.shape)
    if settings.crop_voxels:
        size_mm = np.multiply(settings.crop_voxels, settings.spacing_mm)
        box = _find_centered_box(channels[0], np.round(size_mm / grid.spacing_mm).astype(int))
    cropped = grid.crop(box)
    target = cropped.resize(_compute_target_shape(cropped.shape, cropped.spacing_mm, settings))
    if math.prod(target.shape) > MAX_RESAMPLED_VOXELS:
        raise CVUNetError(
            f"A scan of spacing {grid.spacing_mm[::-1].round(3).tolist()} mm would have more than "
            f"{MAX_RESAMPLED_VOXELS:,} voxels at the planned spacing. Check its header's units."
        )
    image = np.empty((len(channels), *target.shape), np.float16)
    for out, channel, normalization in zip(image, channels, settings.normalization, strict=True):
        if settings.filters:
            channel = filter_slices(channel, settings.filters, settings.slice_axis)
        voxels = Volume(channel[box], cropped)
        if target.shape != cropped.shape:
            voxels = resample(voxels, target, "cubic")
        if normalization.scheme == "levelled":
            correct_bias_into(out, voxels, *estimate_bias_field(channel, grid))
        else:
            measured = channel[box] if settings.crop_voxels else channel
            mean, std = intensity.compute_mean_and_std(measured, normalization)
            intensity.normalize_channel_into(out, voxels.array, mean, std, normalization)
    return PreprocessedImage(Volume(image, target), foreground, grid)


def _find_centered_box(channel: np.ndarray, size: np.ndarray) -> Box:
    """Return a box of `size`, limited to the scan, centered on the tissue's centroid."""
    step, size = 4, np.minimum(size, channel.shape)
    floor, level = intensity.estimate_signal_range(intensity.sample_voxels(channel))
    threshold = floor + intensity.TISSUE_THRESHOLD * (level - floor)
    tissue = np.argwhere(channel[::step, ::step, ::step] > threshold)
    center = step * tissue.mean(axis=0) if len(tissue) else np.divide(channel.shape, 2)
    start = np.clip(np.round(center - size / 2), 0, channel.shape - size)
    return geometry.make_box(start, start + size)


def _compute_target_shape(
    shape: Sequence[int], spacing_mm: Sequence[float] | np.ndarray, settings: Preprocessing
) -> list[int]:
    """Return `shape` at the planned spacing. Axes within the tolerance are not resampled."""
    ratio = np.divide(spacing_mm, settings.spacing_mm)
    ratio[np.abs(ratio - 1) <= settings.spacing_tolerance] = 1
    return np.maximum(np.round(ratio * shape), 1).astype(int).tolist()
