"""No-reference image quality scores, comparable between scans of one protocol."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.signal import savgol_filter

from cvunet.preprocessing.intensity import TISSUE_THRESHOLD, estimate_signal_range, sample_voxels

SAMPLED_SLICE_COUNT = 24
# The mean of the lowest 90% of |x|, where x is standard normal.
TRIMMED_MEAN_PER_SD = 0.657
STRONGEST_EDGES_PERCENT = 2
SPECTRUM_TREND_BINS = 9
AIR_MARGIN_VOXELS, MIN_AIR_VOXELS = 5, 2000


@dataclass(frozen=True)
class ImageQuality:
    """Quality scores of one scan. A score is None if the scan is too small or contains no air."""

    noise: float | None
    sharpness: float | None
    ghosting: float | None
    motion: float | None


def assess_quality(channel: np.ndarray, slice_axis: int) -> ImageQuality:
    """Score `channel` on up to `SAMPLED_SLICE_COUNT` slices along `slice_axis`."""
    floor, level = estimate_signal_range(sample_voxels(channel))
    stack = np.moveaxis(channel, slice_axis, 0)
    if min(stack.shape[1:]) < 8 or level <= floor:
        return ImageQuality(None, None, None, None)
    indices = np.unique(np.linspace(0.15, 0.85, SAMPLED_SLICE_COUNT) * len(stack) // 1).astype(int)
    slices = ((stack[indices].astype(np.float64) - floor) / (level - floor)).astype(np.float32)
    smoothed = ndimage.gaussian_filter(slices, 2, axes=(1, 2))
    tissue = smoothed > TISSUE_THRESHOLD
    noise, sharpness = _estimate_noise(slices, tissue), _measure_sharpness(slices, smoothed)
    return ImageQuality(noise, sharpness, _measure_ghosting(slices), _measure_motion(smoothed))


def _estimate_noise(slices: np.ndarray, tissue: np.ndarray) -> float | None:
    """Estimate relative noise from the finest diagonal detail (Donoho and Johnstone 1994)."""
    detail = np.diff(np.diff(slices, axis=1), axis=2)[tissue[:, 1:, 1:]] / 2
    if not detail.size:
        return None
    # Use a trimmed mean, because the median of a few integer levels is coarsely quantized.
    magnitude = np.abs(detail)
    return float(magnitude[magnitude <= np.percentile(magnitude, 90)].mean() / TRIMMED_MEAN_PER_SD)


def _measure_sharpness(slices: np.ndarray, smoothed: np.ndarray) -> float | None:
    """Return the gradient ratio of `slices` to `smoothed` at strong edges; 1 means blurred.

    The gradient is projected onto the smoothed gradient, so that noise averages out.
    """
    fine, coarse = (np.stack(np.gradient(each, axis=(1, 2))) for each in (slices, smoothed))
    strength = (coarse**2).sum(axis=0)
    edges = strength > np.percentile(strength, 100 - STRONGEST_EDGES_PERCENT)
    return float((fine * coarse)[:, edges].sum() / strength[edges].sum()) if edges.any() else None


def _measure_ghosting(slices: np.ndarray) -> float | None:
    """Measure the ripple that ghosts add to the power spectrum along the phase-encoding axis."""
    ripples = []
    for axis, other_axis in ((1, 2), (2, 1)):
        # Differencing along the other axis whitens the slices, so that no structure dominates.
        power = np.abs(np.fft.rfft(np.diff(slices, axis=other_axis), axis=axis)) ** 2
        spectrum = np.log(power.mean(axis=(0, other_axis)) + 1e-12)
        band = spectrum[len(spectrum) // 12 : len(spectrum) // 2]
        if len(band) >= SPECTRUM_TREND_BINS:
            ripples.append(float(np.std(band - savgol_filter(band, SPECTRUM_TREND_BINS, 2))))
    return max(ripples, default=None)


def _measure_motion(smoothed: np.ndarray) -> float | None:
    """Measure the intensity spread in the air around the head, which motion increases."""
    width = 2 * AIR_MARGIN_VOXELS + 1
    in_plane = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])
    near_head = ndimage.maximum_filter(smoothed > 1.5 * TISSUE_THRESHOLD, width, axes=(1, 2))
    air = smoothed[~ndimage.binary_fill_holes(near_head, in_plane)]
    return float(np.ptp(np.percentile(air, [10, 95]))) if air.size >= MIN_AIR_VOXELS else None
