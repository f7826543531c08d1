"""Intensity statistics and normalization of a channel."""

import re

import numpy as np

from cvunet.core.plans import Normalization
from cvunet.preprocessing.hounsfield import is_ct_in_hounsfield_units
from cvunet.preprocessing.voxel_sample import VoxelSample

SAMPLE_VOXEL_COUNT = 500_000
# Tissue exceeds this fraction of the range from zero signal to the typical signal.
TISSUE_THRESHOLD = 0.3
MAX_FLOAT16_VALUE = 6e4


def sample_voxels(channel: np.ndarray) -> np.ndarray:
    """Return a regular subsample of `channel`, whose size barely depends on that of the scan."""
    step = max(1, int((channel.size / SAMPLE_VOXEL_COUNT) ** (1 / 3)))
    return channel[::step, ::step, ::step].astype(np.float64).ravel()


def estimate_signal_range(sample: np.ndarray) -> tuple[float, float]:
    """Return the zero-signal intensity and the typical tissue intensity of `sample`."""
    floor = min(float(np.percentile(sample, 0.5)), 0.0)
    # Exclude padding and masked voxels (the minimum), and vessels and fat (the brightest 10%).
    measured = sample[sample > sample.min()] if np.ptp(sample) else sample
    clipped = np.minimum(measured, np.percentile(measured, 90))
    bright = clipped[clipped > clipped.mean()]
    return floor, float(bright.mean() if bright.size else clipped.max())


def is_ct_channel(channel_name: str, channel: np.ndarray) -> bool:
    """Return True if the channel is named CT, or is in Hounsfield units up to an offset."""
    if {"ct", "cta", "ncct", "cect"} & set(re.findall("[a-z]+", channel_name.casefold())):
        return True
    return is_ct_in_hounsfield_units(VoxelSample.from_channel(channel))


def split_tissue_and_air(channel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return samples of tissue and of air, without padding (the scan's minimum value)."""
    sample = sample_voxels(channel)
    floor, level = estimate_signal_range(sample)
    measured = sample[sample > sample.min()]
    is_tissue = measured > floor + TISSUE_THRESHOLD * (level - floor)
    if not is_tissue.any() or not np.ptp(measured[is_tissue]):
        return sample, np.array([floor])
    return measured[is_tissue], np.append(measured[~is_tissue], floor)


def compute_tissue_fraction(tissue: np.ndarray, air: np.ndarray) -> float:
    return tissue.size / (tissue.size + air.size)


def compute_mean_and_std(channel: np.ndarray, settings: Normalization) -> tuple[float, float]:
    """Return the offset and the scale that the scheme of `settings` gives for `channel`."""
    if settings.scheme in ("ct", "none"):
        return settings.mean, settings.std
    if settings.scheme == "rescale_to_0_1":
        return float(channel.min()), float(channel.max()) - float(channel.min()) or 1.0
    if settings.scheme == "zscore":
        sample = sample_voxels(channel)
        return float(sample.mean()), float(sample.std()) or 1.0
    tissue, air = split_tissue_and_air(channel)
    # Clip outliers such as vessels, which would otherwise dominate the standard deviation.
    clipped = np.minimum(tissue, np.percentile(tissue, 99.5))
    parts = clipped if np.ptp(clipped) else tissue, air
    # Air is weighted as in the training scans, so that a slab is scaled like a whole head.
    fraction = np.clip(compute_tissue_fraction(tissue, air), *settings.tissue_share)
    weights = np.array([fraction, 1 - fraction])
    mean = weights @ [part.mean() for part in parts]
    variance = weights @ [np.mean((part - mean) ** 2) for part in parts]
    return float(mean), float(np.sqrt(variance)) or 1.0


def normalize_channel_into(
    out: np.ndarray, channel: np.ndarray, mean: float, std: float, settings: Normalization
) -> None:
    """Write the normalized `channel` to `out` plane by plane, to avoid a full float32 copy."""
    for target, plane in zip(out, channel, strict=True):
        values = plane.astype(np.float32)
        if settings.window:
            np.clip(values, *settings.window, out=values)
        values -= mean
        values /= std
        target[...] = np.clip(values, -MAX_FLOAT16_VALUE, MAX_FLOAT16_VALUE, out=values)
