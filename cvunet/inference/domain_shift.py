"""Detection of differences between a scan and a model's training scans."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from cvunet.core.console import format_size_xyz
from cvunet.core.errors import CVUNetError
from cvunet.core.fingerprint import ChannelFingerprint, Fingerprint
from cvunet.core.plans import Preprocessing
from cvunet.io.images import Scan
from cvunet.preprocessing.hounsfield import (
    MIN_RANGE_HU,
    has_hounsfield_scale,
    is_ct_in_hounsfield_units,
    is_rescaled_ct,
)
from cvunet.preprocessing.ridge_contrast import RidgeContrast, measure_ridge_contrast
from cvunet.preprocessing.voxel_sample import VoxelSample

MAX_SPACING_RATIO, MAX_BALANCE_RATIO, MAX_BRIGHTNESS_RATIO = 1.5, 1.4, 3.0
# A ridge `balance` above this is bright-blood; further variation is due to the protocol.
BRIGHT_BLOOD_BALANCE = 1.5
_UNRELIABLE_NOTE = "Do not trust the result."


class ChannelStatistics(NamedTuple):
    """The properties of one channel that are compared with the fingerprint.

    Attributes:
        modality: The DICOM modality, else "CT" if the intensities indicate it, else None.
        contrast: None if the scan or the model is CT, whose contrast is not compared.
    """

    modality: str | None
    contrast: RidgeContrast | None

    @classmethod
    def from_scan(cls, scan: Scan, index: int, trained: ChannelFingerprint) -> Self:
        """Measure channel `index` of `scan`, for comparison with `trained`."""
        voxels, spacing = scan.channels[index], scan.grid.spacing_mm
        modality = scan.dicom.frames[0].modality if scan.dicom and index == 0 else None
        if modality in (None, "", "OT"):
            sample = VoxelSample.from_channel(voxels)
            is_ct = is_ct_in_hounsfield_units(sample) or is_rescaled_ct(sample, spacing)
            modality = "CT" if is_ct else None
        has_contrast = modality != "CT" and not trained.is_ct
        return cls(modality, measure_ridge_contrast(voxels, spacing) if has_contrast else None)


def check_hounsfield_scale(scan: Scan, fingerprint: Fingerprint, settings: Preprocessing) -> None:
    """Raise `CVUNetError` if the model requires Hounsfield units and `scan` is not in them."""
    for channel, trained, normalization in zip(
        scan.channels, fingerprint.channels, settings.normalization, strict=True
    ):
        low, high = normalization.window or (0, 0)
        is_hounsfield = trained.background.p0_5 < 0 and high - low > MIN_RANGE_HU
        if is_hounsfield and not has_hounsfield_scale(
            VoxelSample.from_channel(channel), scan.grid.spacing_mm
        ):
            raise CVUNetError(
                f"{scan.name} is not CT in Hounsfield units, which this model requires: its "
                f"intensities span {channel.min():g} to {channel.max():g}. If it is CT, export it "
                "again without windowing or normalization, or predict from its DICOM series."
            )


def detect_domain_shift(
    scan: Scan, statistics: Sequence[ChannelStatistics], fingerprint: Fingerprint
) -> list[str]:
    """Return a warning for each large difference in spacing, modality or contrast."""
    warnings = []
    finest, coarsest = map(np.array, fingerprint.spacing_range_mm)
    spacing = scan.grid.spacing_mm
    if (np.maximum(finest / spacing, spacing / coarsest) > MAX_SPACING_RATIO).any():
        warnings.append(
            f"The scan's spacing of {format_size_xyz(spacing)} mm is far from the training scans' "
            f"{format_size_xyz(fingerprint.median_spacing_mm)} mm. Check the result."
        )
    for channel, measured, trained in zip(
        scan.channels, statistics, fingerprint.channels, strict=True
    ):
        warning = _compare_modality(channel, trained, measured.modality)
        if warning := warning or _compare_contrast(measured.contrast, trained):
            prefix = f"Channel {trained.name}: " if len(scan.channels) > 1 else ""
            warnings.append(prefix + warning)
    return warnings


def _compare_modality(
    channel: np.ndarray, trained: ChannelFingerprint, found: str | None
) -> str | None:
    expected = "CT" if trained.is_ct else "MR"
    if found not in (None, expected):
        return f"The scan looks like {found}, but the model requires {expected}. {_UNRELIABLE_NOTE}"
    if trained.is_ct and found is None and trained.background.p0_5 < 0 <= channel.min():
        return (
            "The scan has no negative values, so it is not in Hounsfield units like the training "
            f"scans. {_UNRELIABLE_NOTE}"
        )
    return None


def _compare_contrast(contrast: RidgeContrast | None, trained: ChannelFingerprint) -> str | None:
    if not (contrast and trained.spots):
        return None
    lowest, highest = trained.spots.balance
    if contrast.balance < min(lowest / MAX_BALANCE_RATIO, BRIGHT_BLOOD_BALANCE):
        cause = "its thin structures are darker, as in a black-blood, anatomical or inverted scan"
    elif contrast.balance > MAX_BALANCE_RATIO * highest and highest < BRIGHT_BLOOD_BALANCE:
        cause = "its thin structures are brighter, as in a bright-blood angiogram"
    elif contrast.brightness < trained.spots.least_brightness / MAX_BRIGHTNESS_RATIO:
        cause = "it has no distinct thin structures"
    else:
        return None
    return f"The scan's contrast is far from the training scans': {cause}. {_UNRELIABLE_NOTE}"
