"""The recipe of Zhou et al. 2024. documentation/paper.md explains each setting."""

import numpy as np

from cvunet.core.console import format_size_xyz
from cvunet.core.fingerprint import Fingerprint
from cvunet.core.geometry import round_up
from cvunet.core.plans import (
    Augmentation,
    Configuration,
    Loss,
    Normalization,
    Plans,
    PostprocessingStep,
    Sampling,
    Schedule,
    SliceFilter,
)
from cvunet.planning import topology
from cvunet.planning.default_recipe import make_default_plans

PATCH_IN_PLANE, PATCH_SLICES = 192, 64
# The paper trained on RTX 3090 cards.
PAPER_GPU_MEMORY_GB = 24.0
AUGMENTATION_PROBABILITY = 0.1
FILTERS = (
    SliceFilter(name="mean", size=3),
    SliceFilter(name="gaussian", size=3, sigma=1.0),
    SliceFilter(name="adaptive_equalization", size=8, clip_limit=0.1),
)
POSTPROCESSING = (
    PostprocessingStep(name="smooth", size=3),
    PostprocessingStep(name="remove_small", size=50),
    PostprocessingStep(name="join", size=10),
)


def make_paper_plans(fingerprint: Fingerprint, gpu_memory_gb: float) -> Plans:
    """Plan `3d_fullres` as published, and `3d_fast` likewise but with its own patch size."""
    plans = make_default_plans(fingerprint, gpu_memory_gb)
    fullres = _apply_paper_settings(plans.get_configuration("3d_fullres"), fingerprint)
    fast = _apply_paper_settings(plans.get_configuration("3d_fast"), fingerprint)
    spacing = np.array(fingerprint.median_spacing_mm)
    published = np.full(3, PATCH_IN_PLANE)
    published[fullres.preprocessing.slice_axis] = PATCH_SLICES
    patch = np.minimum(published, np.round(fingerprint.median_extent_mm / spacing)).astype(int)
    network = topology.plan_residual_network(patch, spacing)
    patch = round_up(patch, network.total_stride)
    suffix = "" if (patch == published).all() else ", limited to the median scan size"
    reasons = fullres.reasons | {"network": topology.describe_network(network)}
    reasons["patch"] = f"1 of {format_size_xyz(patch)} per step, as published{suffix}"
    size = tuple(patch.tolist())
    fullres = fullres.copy_with(network=network, patch_size=size, batch_size=1, reasons=reasons)
    return plans.copy_with(configurations={"3d_fullres": fullres, "3d_fast": fast})


def _apply_paper_settings(default: Configuration, fingerprint: Fingerprint) -> Configuration:
    """Return `default` with the published settings, except network, patch size and batch size."""
    axis = default.preprocessing.slice_axis
    preprocessing = default.preprocessing.copy_with(
        spacing_mm=fingerprint.median_spacing_mm,
        skip_air=False,
        filters=FILTERS,
        normalization=(Normalization(scheme="zscore"),) * len(fingerprint.channels),
    )
    # The paper's flips are restricted so that they cannot confuse left and right labels.
    has_sides = fingerprint.labels.find_mirror_partners() or not default.augmentation.mirror_axes
    augmentation = Augmentation(
        mirror_axes=default.augmentation.mirror_axes if has_sides else (0, 1, 2),
        mirror_probability=AUGMENTATION_PROBABILITY,
        rotation_probability=AUGMENTATION_PROBABILITY,
        rotation_degrees=tuple(np.where(np.arange(3) == axis, 30.0, 0.0)),
        gain_probability=AUGMENTATION_PROBABILITY,
        gain_range=(0.9, 1.1),
    )
    reasons = {
        "spacing": f"{format_size_xyz(preprocessing.spacing_mm)} mm, the median",
        "cropping": "none, as published",
        "normalization": "3×3 mean, 3×3 Gaussian, adaptive equalization, z-score, as published",
        "sampling": "half of the patches on labels; not specified in the paper",
        "mirroring": default.reasons["mirroring"] if has_sides else "all axes, as published",
        "augmentation": "flips, rotation and intensity ×0.9–1.1, each with p 0.1, as published",
        "loss": "Dice and focal loss, as published; equal weights and γ 2 are assumed",
        "schedule": "400 epochs of one patch per case, AdamW at 1e-4 with warm-up, as published",
        "postprocessing": "smooth, remove components under 50 voxels, join within 10, as published",
    }
    return default.copy_with(
        preprocessing=preprocessing,
        sampling=Sampling(foreground_share=0.5),
        augmentation=augmentation,
        loss=Loss(focal_gamma=2.0),
        schedule=Schedule(epochs=400, steps_per_epoch=None, learning_rate=1e-4, decay="none"),
        postprocessing=POSTPROCESSING,
        reasons=default.reasons | reasons,
    )
