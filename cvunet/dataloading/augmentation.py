"""Random augmentation of a training patch. All random numbers come from the `rng` argument."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch.nn import functional

from cvunet.core import geometry
from cvunet.core.geometry import Box, crop_with_padding, make_box
from cvunet.core.labels import compute_argmax_class
from cvunet.core.plans import Augmentation


@dataclass(frozen=True)
class Patch:
    """An image (channels, z, y, x), its class map, and the class map of its centerlines."""

    image: np.ndarray
    classes: np.ndarray
    centerlines: np.ndarray


def sample_affine(
    settings: Augmentation, spacing_mm: Sequence[float] | np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """Return a random 3×3 matrix from patch offsets to scan offsets, or None for the identity.

    The rotation is applied in millimeters, so anisotropic voxels cause no shear.
    """
    is_rotated = rng.random() < settings.rotation_probability
    is_zoomed = rng.random() < settings.zoom_probability
    if not (is_rotated or is_zoomed):
        return None
    angles = is_rotated * rng.uniform(-1, 1, 3) * settings.rotation_degrees
    zoom = np.exp(is_zoomed * rng.uniform(*np.log(settings.zoom_range)))
    rotation = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    if is_zoomed and settings.stretch_limit:
        rotation = rotation * np.exp(rng.uniform(-1, 1, 3) * settings.stretch_limit)
    spacing = np.asarray(spacing_mm)
    return zoom * rotation * spacing / spacing[:, None]


def compute_source_box(start: np.ndarray, size: np.ndarray, affine: np.ndarray | None) -> Box:
    """Return the box of scan voxels that the patch at `start` interpolates under `affine`."""
    if affine is None:
        return make_box(start, start + size)
    center = (size - 1) / 2
    radius = np.abs(affine) @ center + 1
    return make_box(np.floor(start + center - radius), np.ceil(start + center + radius) + 1)


def extract_patch(
    image: np.ndarray,
    classes: np.ndarray,
    centerlines: np.ndarray,
    start: np.ndarray,
    size: np.ndarray,
    affine: np.ndarray | None,
) -> Patch:
    """Crop the patch of `size` at `start`, transformed by `affine` about its center.

    Each row of `centerlines` holds z, y, x and a class index.
    """
    points, box = centerlines[:, :3] - start, compute_source_box(start, size, affine)
    voxels, labels = crop_with_padding(image, box, np.float32), crop_with_padding(classes, box)
    if affine is not None:
        center = (size - 1) / 2
        offset = start + center - geometry.get_box_start(box) - affine @ center
        present_classes = np.unique(labels[labels > 0])
        layers = np.concatenate([voxels, labels == present_classes[:, None, None, None]])
        voxels, fractions = np.split(_resample_layers(layers, affine, offset, size), [len(image)])
        labels = np.zeros(tuple(size), np.uint8)
        if len(present_classes):
            labels = np.r_[0, present_classes].astype(np.uint8)[compute_argmax_class(fractions)]
        points = np.rint((points - center) @ np.linalg.inv(affine).T + center).astype(int)
    is_in_patch = geometry.is_inside(points, size)
    indices, centerline_map = tuple(points[is_in_patch].T), np.zeros_like(labels)
    # Writing the centerline into the labels keeps thin vessels connected after interpolation.
    centerline_map[indices] = labels[indices] = centerlines[is_in_patch, 3]
    return Patch(voxels, labels, centerline_map)


def _resample_layers(
    layers: np.ndarray, affine: np.ndarray, offset: np.ndarray, size: np.ndarray
) -> np.ndarray:
    """Interpolate all `layers` in one pass, because the neighbor lookup dominates the cost."""
    # grid_sample expects x, y, z coordinates, each normalized to [-1, 1].
    source_center, center = (np.array(layers.shape[1:]) - 1) / 2, (size - 1) / 2
    scaled = np.column_stack([(affine * center)[:, ::-1], offset + affine @ center - source_center])
    matrix = torch.tensor((scaled / source_center[:, None])[::-1].copy(), dtype=torch.float32)
    x, y, z = (
        torch.linspace(-1, 1, length)[:, None] * step
        for length, step in zip(size[::-1].tolist(), matrix.T, strict=False)
    )
    grid = (z + matrix[:, 3])[:, None, None] + (y[:, None] + x)
    result = functional.grid_sample(torch.from_numpy(layers)[None], grid[None], align_corners=True)
    return result[0].numpy()


def mirror_patch(
    patch: Patch, settings: Augmentation, rng: np.random.Generator, class_map: np.ndarray | None
) -> Patch:
    """Flip random axes. A left-right flip maps each class index through `class_map`, if given."""
    axes = [axis for axis in settings.mirror_axes if rng.random() < settings.mirror_probability]
    image, classes, centerlines = (
        np.flip(array, tuple(axis - 3 for axis in axes))
        for array in (patch.image, patch.classes, patch.centerlines)
    )
    if class_map is not None and geometry.LEFT_RIGHT_AXIS in axes:
        classes, centerlines = class_map[classes], class_map[centerlines]
    return Patch(image, classes, centerlines)


def augment_intensity(
    image: np.ndarray, settings: Augmentation, rng: np.random.Generator
) -> np.ndarray:
    """Apply random blur, gain, offset and Gaussian noise to each channel of `image`."""
    channels = []
    for channel in image:
        if rng.random() < settings.blur_probability:
            channel = ndimage.gaussian_filter(channel, rng.uniform(0, settings.blur_limit_voxels))
        if rng.random() < settings.gain_probability:
            channel = channel * rng.uniform(*settings.gain_range)
        if rng.random() < settings.offset_probability:
            channel = channel + rng.uniform(-settings.offset_limit, settings.offset_limit)
        if rng.random() < settings.noise_probability:
            noise = rng.standard_normal(channel.shape, np.float32)
            channel = channel + rng.uniform(0, settings.noise_limit) * noise
        channels.append(channel)
    return np.stack(channels)
