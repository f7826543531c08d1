"""Restoration of stored intensities: wraparound, fill values, offset and thresholding.

MR becomes a magnitude image, in which zero signal and padding are 0. CT becomes Hounsfield units. A
channel that already has that form is returned as the same array.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from cvunet.core.plans import Normalization
from cvunet.preprocessing.hounsfield import (
    MAX_MEAN_HU,
    estimate_hounsfield_offset,
    is_ct_in_hounsfield_units,
)
from cvunet.preprocessing.intensity import estimate_signal_range
from cvunet.preprocessing.voxel_sample import INTERIOR_MM, VoxelSample

MIN_FILL_FACE_FRACTION = 0.4
# If the interior fraction of non-fill voxels is below this, a threshold removed the tissue.
MIN_INTERIOR_FRACTION = 0.35
# The maximum noise floor of a scan without an offset, as a fraction of the tissue signal.
MAX_NOISE_FLOOR = 0.12
# A scan has air if the range of its darkest 5% is below this fraction of the tissue signal.
MAX_AIR_RANGE = 0.15
TYPICAL_SNR, MAX_SNR = 14, 40
# The mean and SD of imputed tissue, as fractions of the threshold that removed it.
IMPUTED_SIGNAL, IMPUTED_NOISE = 0.68, 0.05


def restore_channels(
    channels: Sequence[np.ndarray], spacing_mm: np.ndarray, normalizations: Sequence[Normalization]
) -> list[np.ndarray]:
    """Apply to each channel the restoration that its normalization scheme supports."""
    pairs = zip(channels, normalizations, strict=True)
    return [_restore_channel(channel, spacing_mm, settings) for channel, settings in pairs]


def _restore_channel(
    channel: np.ndarray, spacing_mm: np.ndarray, normalization: Normalization
) -> np.ndarray:
    if normalization.scheme == "none":
        return channel
    sample = VoxelSample.from_channel(channel)
    if normalization.scheme == "ct":
        # A window far above soft tissue's HU means that the training scans had an offset.
        offset = estimate_hounsfield_offset(sample) if normalization.mean < MAX_MEAN_HU else 0
        return _subtract_offset(channel, offset) if offset else channel
    if is_ct_in_hounsfield_units(sample):
        return channel
    if (unwrapped := _unwrap_integers(channel)) is not channel:
        sample = VoxelSample.from_channel(unwrapped)
    return _restore_mr(unwrapped, sample, spacing_mm)


def _restore_mr(channel: np.ndarray, sample: VoxelSample, spacing_mm: np.ndarray) -> np.ndarray:
    """Return `channel` with its offset removed, fill values zeroed and missing tissue imputed."""
    fills = _find_fill_values(sample)
    measured = sample.select(~np.isin(sample.values, fills))
    if not measured.values.size or not np.ptp(measured.values):
        return channel
    is_thin = bool(fills) and (
        measured.compute_interior_fraction(fills, INTERIOR_MM / spacing_mm) < MIN_INTERIOR_FRACTION
    )
    if is_thin and _has_lost_tissue(measured, fills):
        return _impute_tissue(channel, measured.values, fills)
    if any(_is_noise_free_region(fill, measured.values, is_thin) for fill in fills):
        measured, fills = sample, []
    offset = _estimate_offset(measured, fills)
    fills = [fill for fill in fills if fill != offset]
    if fills:
        # A fill value within the noise floor is equivalent to air.
        signal = estimate_signal_range(measured.values - offset)[1]
        fills = [fill for fill in fills if not 0 <= fill - offset <= MAX_NOISE_FLOOR * signal]
    if not offset and not fills:
        return channel
    restored = _subtract_offset(channel, offset)
    for fill in fills:
        np.maximum(restored, 0, out=restored)
        restored[_find_fill_region(channel, fill, measured.values)] = 0
    return restored


def _subtract_offset(channel: np.ndarray, offset: float) -> np.ndarray:
    """Return `channel - offset`, rounded to float32 only afterward to preserve precision."""
    dtype = np.result_type(channel, np.float32)
    return np.subtract(channel, offset, out=np.empty(channel.shape, np.float32), dtype=dtype)


def _unwrap_integers(channel: np.ndarray) -> np.ndarray:
    """Undo the integer wraparound of unsigned values that were stored as signed."""
    period = 256 if channel.dtype == np.int8 else 65536
    low = float(channel.min())
    if not -period / 2 <= low < -period / 4 or not period / 4 < channel.max() < period / 2:
        return channel
    is_negative = channel < 0
    crosses = is_negative[..., 1:] != is_negative[..., :-1]
    jumps = np.abs(channel[..., 1:][crosses].astype(np.float32) - channel[..., :-1][crosses])
    if not jumps.size or np.median(jumps) <= period / 2:
        return channel
    return np.add(channel, np.float32(period), out=channel.astype(np.float32), where=is_negative)


def _find_fill_values(sample: VoxelSample) -> list[float]:
    """Return the fill values of `sample`: outlier extrema, and constant padding.

    A value is padding if it is at a corner and covers over `MIN_FILL_FACE_FRACTION` of a face.
    """
    channel = sample.channel
    faces = [np.moveaxis(channel, axis, 0)[end] for axis in range(3) for end in (0, -1)]
    corners = {channel[corner] for corner in itertools.product((0, -1), repeat=3)}
    coverage = {value: max(np.mean(face == value) for face in faces) for value in corners}
    fills = [float(value) for value in corners if coverage[value] > MIN_FILL_FACE_FRACTION]
    low, high = float(channel.min()), float(channel.max())
    others = sample.values[~np.isin(sample.values, [*fills, low, high])]
    if not others.size:
        return fills
    darkest, median, brightest = others.min(), np.median(others), others.max()
    spread = np.percentile(others, 90) - darkest
    is_sparse = np.mean(sample.values == low) > 0.5
    min_gap = 0.25 * spread if low < 0 or is_sparse else spread
    if low not in fills and (low <= 0 or is_sparse) and darkest - low > min_gap:
        fills.append(low)
    # An outlier maximum may be a synthetic lumen, unless there are other bright vessels.
    has_vessels = brightest - median > spread
    is_isolated = high - brightest > 0.5 * (brightest - darkest)
    is_repeated = high not in fills and np.count_nonzero(sample.values == high) > 1
    if is_repeated and is_isolated and (has_vessels or high - median > 100 * spread):
        fills.append(high)
    return fills


def _find_fill_region(channel: np.ndarray, fill: float, measured: np.ndarray) -> np.ndarray:
    """Return a mask of the `fill` padding, excluding tissue and clipped vessels of that value."""
    region = channel == fill
    margin = 0.05 * np.ptp(measured)
    if not measured.min() < fill < measured.max() + margin:
        return region
    # Fill extends to a face of the volume along at least two axes, and a vessel along one.
    axis_count = np.zeros(region.shape, np.uint8)
    for axis in range(3):
        backward = np.flip(np.logical_and.accumulate(np.flip(region, axis), axis), axis)
        axis_count += np.logical_and.accumulate(region, axis) | backward
    exterior = axis_count >= 2
    if fill < measured.max():
        exterior |= ndimage.maximum_filter(ndimage.minimum_filter(region, 3), 3)
    return exterior


def _estimate_offset(measured: VoxelSample, fills: list[float]) -> float:
    """Return the zero-signal intensity, preferring 0 if the intensities are consistent with it."""
    values = measured.values
    darkest, dark, noise_floor, lower, median, upper, peak = np.percentile(
        values, [0.001, 0.01, 0.5, 5, 50, 90, 99.95]
    )
    level = estimate_signal_range(np.append(values, darkest - 1))[1]
    signal, noise = level - darkest, measured.estimate_noise()
    if signal <= 0 or median - darkest < 1e-6 * signal:
        return 0.0
    spread = (lower - darkest) / signal
    if (lower - noise_floor) / signal < MAX_AIR_RANGE and signal > 8 * noise:
        # Magnitude noise has a sharp lower bound at zero signal, unless it was interpolated.
        estimate = darkest if noise_floor - darkest < 0.1 * signal else noise_floor
        max_floor = MAX_NOISE_FLOOR * signal
    elif not (3.5 * noise < median - darkest < 6 * noise and upper - lower < 4 * noise):
        # No air: fluid and bone are near zero signal, and the vessel peak bounds the offset.
        estimate = darkest - 0.15 * spread * signal
        max_floor = max((MAX_NOISE_FLOOR + 0.3 * spread) * signal, (peak - level) / 1.5 - signal)
    else:
        # Uniform tissue: estimate the signal from the noise SD and the vessel peak.
        estimate = median - max(TYPICAL_SNR * noise, (peak - median) / 2.5)
        max_floor = max(MAX_SNR * noise, (peak - median) / 0.8) - (median - darkest)
    if fills and _is_thresholded(measured, fills):
        max_floor = max(max_floor, 1.5 * (peak - darkest))
    # Prefer a fill value as the offset, unless it is negative and the other voxels suggest 0.
    limit = 0 if abs(darkest) < 0.03 * signal else -0.5 * signal
    masked = [fill for fill in fills if fill <= dark and fill != 0]
    for zero in sorted([0.0, *masked], key=lambda zero: (zero < limit, zero == 0)):
        # Interpolation undershoots beside a masked background.
        lowest = noise_floor + 0.1 * signal if zero in fills else dark + 0.02 * signal
        if lowest >= zero and darkest - zero <= max_floor:
            return zero
    return float(estimate)


def _is_thresholded(measured: VoxelSample, fills: list[float]) -> bool:
    """Return True if the histogram starts abruptly, and the darkest voxels border on `fills`."""
    lowest, low, lower = np.percentile(measured.values, [0.01, 1, 10])
    darkest = measured.select(measured.values <= low)
    is_abrupt = low - lowest <= 0.35 * (lower - low)
    return bool(is_abrupt) and darkest.compute_interior_fraction(fills, np.ones(3)) < 0.5


def _has_lost_tissue(measured: VoxelSample, fills: list[float]) -> bool:
    """Return True if thresholding removed the tissue and left only the histogram's upper tail."""
    unclipped = measured.values[measured.values < measured.values.max()]
    threshold, lower, upper = np.percentile(unclipped, [1, 25, 90])
    is_tail = 0 < lower - threshold < 0.7 * (upper - lower) < 3 * (threshold - min(fills))
    return bool(is_tail) and _is_thresholded(measured, fills)


def _is_noise_free_region(fill: float, measured: np.ndarray, is_thin: bool) -> bool:
    """Return True if `fill` is noise-free tissue or air, which `measured` values converge to."""
    distances = np.abs(measured - fill)
    scale = np.percentile(distances, 99)
    is_limit_value = np.mean(distances < 5e-4 * scale) > 0.1
    return bool(is_limit_value or (is_thin and distances.min() < scale / 20))


def _impute_tissue(channel: np.ndarray, measured: np.ndarray, fills: list[float]) -> np.ndarray:
    """Replace `fills` by synthetic noisy tissue, the reference level for vessel contrast."""
    threshold, fill = np.percentile(measured, 1), min(fills)
    offset = 0.0 if fill < -threshold < 0 else fill
    restored, rng = _subtract_offset(channel, offset), np.random.default_rng(0)
    for plane, stored in zip(restored, channel, strict=True):
        tissue = IMPUTED_SIGNAL + IMPUTED_NOISE * rng.standard_normal(plane.shape, np.float32)
        np.copyto(plane, tissue * (threshold - offset), where=np.isin(stored, fills))
    return restored
