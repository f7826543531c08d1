"""Recognition of CT by its intensities, in Hounsfield units (HU) or on another scale."""

import numpy as np

from cvunet.preprocessing.voxel_sample import INTERIOR_MM, VoxelSample

AIR_HU, SOFT_TISSUE_HU, BONE_HU = -1000, 30, 300
# Offsets that are added to HU values to store them as unsigned integers.
COMMON_OFFSETS = np.array([1000, 1024, 2048, 32768])
AIR_TO_TISSUE_RANGE_HU = (900, 1130)
MAX_NOISE_HU, MAX_MEAN_HU, MIN_RANGE_HU = 35, 700, 30
MIN_PEAK_FRACTION = 0.03


def is_ct_in_hounsfield_units(sample: VoxelSample) -> bool:
    """Return True if air and soft tissue are at their HU values, or at a constant offset."""
    peaks = _find_peaks(sample.values)
    if peaks and _is_hounsfield_distance(*peaks) and _has_ct_histogram(sample, *peaks, 0.04):
        return True
    values = sample.values
    air, between, tissue = (
        sample.select((values >= low) & (values < high))
        for low, high in ((-1100, -850), (-850, -150), (-150, 150))
    )
    peak_count = min(air.values.size, tissue.values.size)
    if peak_count <= max(MIN_PEAK_FRACTION * values.size, 1.5 * between.values.size):
        return False
    if between.values.size or np.ptp(air.values):
        # MR with an offset near -1000 differs from CT by its noise floor and noisier tissue.
        return bool(np.median(air.values) < AIR_HU + 40 and tissue.estimate_noise() < 60)
    # Constant air without partial-volume voxels is ambiguous: it may be a fill value around MR.
    lowest, median, highest = np.percentile(values[values >= -150], [0, 50, 100])
    is_soft_tissue = median < 70 and (median > 15 or lowest < -15)
    if not is_soft_tissue or (0 <= lowest < 0.25 * median and highest > 200):
        return False  # A noise floor just above 0 indicates an MR magnitude image.
    return bool(air.values[0] == AIR_HU or np.mean(values > BONE_HU) > 0.02)


def is_rescaled_ct(sample: VoxelSample, spacing_mm: np.ndarray) -> bool:
    """Return True for head CT that was scaled or windowed, so that its HU values are lost."""
    values = sample.values
    peaks = _find_peaks(values)
    if peaks and not _is_hounsfield_distance(*peaks) and _has_ct_histogram(sample, *peaks, 0.08):
        return True
    # An angiographic window saturates the air and the skull, and leaves soft tissue dark.
    low, high = values.min(), values.max()
    body = sample.select(values > low)
    return bool(
        np.mean(values == low) > MIN_PEAK_FRACTION
        and body.values.size
        and np.mean(body.values == high) > 0.06
        and high - low > 3 * (np.median(body.values) - low)
        and body.compute_interior_fraction([low], INTERIOR_MM / spacing_mm) > 0.5
    )


def estimate_hounsfield_offset(sample: VoxelSample) -> float:
    """Return the constant that was added to a known CT's HU values, or 0 if none is evident."""
    peaks = _find_peaks(sample.values)
    if peaks and _is_hounsfield_distance(*peaks):
        estimate = (peaks[0] - AIR_HU + peaks[1] - SOFT_TISSUE_HU) / 2
        nearest = COMMON_OFFSETS[np.abs(COMMON_OFFSETS - estimate).argmin()]
        if abs(estimate) < 100:
            return 0.0
        return float(nearest if abs(nearest - estimate) < 60 else round(estimate))
    # Without air in the field of view, the offset is estimated from soft tissue.
    values = sample.values[sample.values > sample.values.min()]
    if not values.size or np.mean(np.abs(values - 1024 - SOFT_TISSUE_HU) < 100) < 0.5:
        return 0.0
    return 1024.0 if np.median(values) > 1012 + SOFT_TISSUE_HU else 1000.0


def has_hounsfield_scale(sample: VoxelSample, spacing_mm: np.ndarray) -> bool:
    """Return False if a known CT, with its offset removed, cannot be in HU."""
    low, high = sample.values.min(), sample.values.max()
    values = sample.values[sample.values > low]
    if high - low < MIN_RANGE_HU or (low, high) == (0, 255) or np.mean(np.abs(values) < 150) < 0.01:
        return False
    # Clipping HU values to a window keeps their scale.
    is_clipped = low > AIR_HU + 100 and high < 3072 and 10 < np.median(values) < 80
    return bool(is_clipped) or not is_rescaled_ct(sample, spacing_mm)


def _find_peaks(values: np.ndarray) -> tuple[float, float] | None:
    """Return the median intensities of air and soft tissue, or None if either is absent."""
    above = values[values > values.min()]
    if above.size and above.min() - values.min() > 0.2 * (np.median(above) - values.min()) > 0:
        values = above  # Padding outside the reconstruction circle lies below the air.
    low, high = np.percentile(values, [1, 98])
    is_air = values < low + 0.25 * (high - low)
    if not MIN_PEAK_FRACTION < is_air.mean() < 1 - MIN_PEAK_FRACTION:
        return None
    return float(np.median(values[is_air])), float(np.median(values[~is_air]))


def _is_hounsfield_distance(air: float, tissue: float) -> bool:
    return AIR_TO_TISSUE_RANGE_HU[0] < tissue - air < AIR_TO_TISSUE_RANGE_HU[1]


def _has_ct_histogram(sample: VoxelSample, air: float, tissue: float, min_bone: float) -> bool:
    """Return True if soft tissue is nearly uniform, unlike in MR, and bone is present.

    `min_bone` is the minimum ratio of bone voxels to soft-tissue voxels.
    """
    scale = (SOFT_TISSUE_HU - AIR_HU) / (tissue - air)
    values = (sample.values - tissue) * scale
    is_soft = (values > -700) & (values < 200)
    return bool(
        is_soft.any()
        and np.mean(np.abs(values[is_soft]) < 40) > 0.5
        and np.sum(values > BONE_HU) > min_bone * is_soft.sum()
        and 0 < scale * sample.select(is_soft).estimate_noise() < MAX_NOISE_HU
    )
