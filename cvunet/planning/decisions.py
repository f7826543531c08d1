"""Individual planning decisions. Each `choose_*` function returns a setting and its reason."""

import math

import numpy as np

from cvunet.core.console import format_size_xyz
from cvunet.core.fingerprint import ChannelFingerprint, Fingerprint
from cvunet.core.geometry import LEFT_RIGHT_AXIS
from cvunet.core.plans import NAMED_SCHEMES, Augmentation, Loss, Normalization, Sampling
from cvunet.morphology.masks import THIN_VOXELS, is_thin

RARE_FOREGROUND_FRACTION = 0.02
ONE_SIDED_FRACTION = 0.85


def choose_spacing(fingerprint: Fingerprint) -> tuple[np.ndarray, str]:
    """Choose the median spacing, or a finer one that resolves the thinnest class."""
    median = np.array(fingerprint.median_spacing_mm)
    thinnest = min(thickness.p10 for thickness in fingerprint.thicknesses_mm)
    spacing = np.clip(thinnest / THIN_VOXELS, fingerprint.fine_spacing_mm, median)
    purpose = f"to preserve structures {thinnest:.2g} mm thick"
    if np.allclose(spacing, median):
        return median, f"{format_size_xyz(median)} mm, the median; no coarser, {purpose}"
    sizes = f"{format_size_xyz(spacing)} mm, finer than the median of {format_size_xyz(median)}"
    return spacing.round(4), f"{sizes}, {purpose}"


def choose_cropping(fingerprint: Fingerprint) -> tuple[bool, str]:
    """Choose `skip_air`: crop to the foreground unless that would remove a labeled voxel."""
    if count := fingerprint.labelled_voxels_in_air:
        return False, f"none, as {count:,} labeled voxels lie in blocks classified as air"
    ratios = np.divide(fingerprint.median_occupied_extent_mm, fingerprint.median_extent_mm)
    return True, f"air is removed, leaving {ratios.prod():.0%} of a median scan and all labels"


def choose_normalization(channel: ChannelFingerprint) -> tuple[Normalization, str]:
    """Choose nnU-Net's scheme for the channel's name if there is one, else `mr` or `ct`."""
    if settings := NAMED_SCHEMES.get(channel.name.casefold()):
        return settings, f"{channel.name}: nnU-Net's normalization for this channel name"
    if not channel.is_ct:
        # Round outward, so that adding a case rarely changes the settings and the cache key.
        low, high = channel.tissue_share_range
        low, high = math.floor(20 * low) / 20, math.ceil(20 * high) / 20
        return Normalization(scheme="mr", tissue_share=(low, high)), (
            f"{channel.name}: z-score per scan, as MR has no absolute scale; weighted to "
            f"{low:.0%}–{high:.0%} tissue, to reduce the effect of the field of view"
        )
    # A window on the vessels alone would make bone and contrast agent equally bright.
    low = min(channel.foreground.p0_5, channel.surroundings.p10)
    high = max(channel.foreground.p99_5, channel.surroundings.p99_5, low + 1)
    mean, std = channel.surroundings.median, (high - low) / 6
    return Normalization(scheme="ct", window=(low, high), mean=mean, std=std), (
        f"{channel.name}: one window for all scans, {low:g} to {high:g} HU, which spans the "
        "labels and their surroundings, as CT has an absolute scale"
    )


def _has_thin_class(fingerprint: Fingerprint, spacing_mm: np.ndarray) -> bool:
    return any(is_thin(thickness.median, spacing_mm) for thickness in fingerprint.thicknesses_mm)


def is_local_task(fingerprint: Fingerprint, spacing_mm: np.ndarray) -> bool:
    """Return True for a single thin label: it needs little context and has many examples."""
    return len(fingerprint.classes) == 1 and _has_thin_class(fingerprint, spacing_mm)


def choose_loss(fingerprint: Fingerprint, spacing_mm: np.ndarray) -> tuple[Loss, str]:
    """Choose Dice and cross-entropy, plus centerline recall for thin labels that are not bright."""
    if not _has_thin_class(fingerprint, spacing_mm):
        return Loss(), "Dice and cross-entropy; no label is thin enough to need a centerline term"
    if any(channel.contrast == "bright" for channel in fingerprint.channels):
        return Loss(), "Dice and cross-entropy; a centerline term would only dilate bright vessels"
    reason = "Dice, cross-entropy and centerline recall, as Dice misses thin, non-bright branches"
    return Loss(centreline_weight=1.0), reason


def choose_sampling(fingerprint: Fingerprint, *, is_short: bool) -> tuple[Sampling, str]:
    """Choose the fractions of patches on labels and on hard negatives, higher if `is_short`."""
    fraction = fingerprint.foreground_fraction
    if fraction < RARE_FOREGROUND_FRACTION:
        positives, negatives = (0.75, 0.2) if is_short else (0.6, 0.3)
        return Sampling(foreground_share=positives, lookalike_share=negatives), (
            f"{positives:.0%} of patches on labels and {negatives:.0%} on hard negatives of the "
            f"same intensity, as only {fraction:.2%} of voxels are labeled"
        )
    positives = 0.6 if is_short else 1 / 3
    reason = f"{positives:.0%} of patches on labels, as {fraction:.1%} of voxels are labeled"
    return Sampling(foreground_share=positives), reason


def choose_mirroring(fingerprint: Fingerprint, *, is_short: bool) -> tuple[tuple[int, ...], str]:
    """Choose the axes along which a flip leaves the labels valid."""
    partners = fingerprint.labels.find_mirror_partners()
    is_multiclass = len(fingerprint.classes) > 1
    for index, label in enumerate(fingerprint.classes, start=1):
        left = label.share_on_the_left
        is_lateral = is_multiclass and left is not None and max(left, 1 - left) > ONE_SIDED_FRACTION
        if partners.get(index) is None and (index in partners or is_lateral):
            return (), f"none, as '{label.name}' is one-sided and has no mirror partner"
    if partners:
        return (LEFT_RIGHT_AXIS,), "left–right only, with the left and right labels swapped"
    if is_multiclass:
        return (LEFT_RIGHT_AXIS,), "left–right only, as orientation helps to distinguish the labels"
    if is_short:
        return (LEFT_RIGHT_AXIS,), "left–right only, as the schedule is short"
    return (0, 1, 2), "all axes, as there is one label and it has no side"


def choose_augmentation(
    mirror_axes: tuple[int, ...], spacing_mm: np.ndarray, *, is_short: bool, is_local: bool
) -> tuple[Augmentation, str]:
    """Choose the augmentation. `is_short` marks a short schedule; see `is_local_task`."""
    strength = 0.5 if is_short else 1.0
    is_anisotropic = spacing_mm.max() >= 2 * spacing_mm.min()
    is_rotation_axis = np.arange(3) == np.argmax(spacing_mm) if is_anisotropic else np.ones(3, bool)
    is_shape_limited = is_short and not is_local
    spatial, intensity = (0.3, 0.3) if is_shape_limited else (0.2 * strength, 0.3 * strength)
    settings = Augmentation(
        mirror_axes=mirror_axes,
        rotation_probability=spatial,
        rotation_degrees=tuple(np.where(is_rotation_axis, 30.0 * strength, 0.0)),
        zoom_probability=spatial,
        gain_probability=intensity,
        offset_probability=intensity,
        noise_probability=0.15 * strength,
        blur_probability=0.1 * strength,
    )
    rotation = "in-plane rotation (thick slices)" if is_anisotropic else "rotation"
    amount = "; reduced, as the schedule is short" if is_short else ""
    if is_shape_limited:
        settings = settings.copy_with(zoom_range=(0.87, 1.15), stretch_limit=0.1)
        amount = "; small but frequent, as a scan has one example of each shape"
    return settings, f"{rotation}, zoom, gain, offset, noise and blur{amount}"
