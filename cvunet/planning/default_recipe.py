"""The default recipe, which derives every setting from the fingerprint."""

from typing import Any

import numpy as np

from cvunet.core.console import format_size_xyz
from cvunet.core.fingerprint import Fingerprint
from cvunet.core.geometry import find_slice_axis, round_up
from cvunet.core.plans import Configuration, Plans, Preprocessing, Schedule
from cvunet.planning import decisions, topology

DEFAULT_GPU_MEMORY_GB = 8.0
FULLRES_SCHEDULE = Schedule(
    epochs=500, steps_per_epoch=250, weight_decay=0.05, validate_every_epochs=20
)
FAST_SCHEDULE = Schedule(epochs=40, steps_per_epoch=100, optimizer=None)
FAST_MEMORY_GB = 4.0
FAST_PATCH_VOXELS = 32 * 48 * 48
FAST_BATCH_SIZE = 4
SMALL_SCAN_VOXELS = 64**3
MAX_BATCH_SIZE = 16
# A batch that covers more than this fraction of the dataset's voxels causes overfitting.
MAX_BATCH_FRACTION = 0.05


def make_default_plans(fingerprint: Fingerprint, gpu_memory_gb: float) -> Plans:
    """Plan `3d_fast`, and `3d_fullres` within a memory budget of `gpu_memory_gb`."""
    reasons: dict[str, str] = {}
    spacing, reasons["spacing"] = decisions.choose_spacing(fingerprint)
    skip_air, reasons["cropping"] = decisions.choose_cropping(fingerprint)
    choices = [decisions.choose_normalization(channel) for channel in fingerprint.channels]
    reasons["normalization"] = "; ".join(reason for _, reason in choices)
    loss, reasons["loss"] = decisions.choose_loss(fingerprint, spacing)
    extent = fingerprint.median_occupied_extent_mm if skip_air else fingerprint.median_extent_mm
    shape = np.maximum(np.round(np.array(extent) / spacing), 1).astype(int)
    is_local = decisions.is_local_task(fingerprint, spacing)
    preprocessing = Preprocessing(
        spacing_mm=tuple(spacing),
        skip_air=skip_air,
        slice_axis=find_slice_axis(spacing),
        normalization=tuple(normalization for normalization, _ in choices),
    )
    configurations = {}
    for name, is_short, (fields, size_reasons) in (
        ("3d_fullres", False, _plan_fullres(fingerprint, shape, spacing, gpu_memory_gb)),
        ("3d_fast", True, _plan_fast(shape, spacing, is_local=is_local)),
    ):
        sampling, reasons["sampling"] = decisions.choose_sampling(fingerprint, is_short=is_short)
        axes, reasons["mirroring"] = decisions.choose_mirroring(fingerprint, is_short=is_short)
        augmentation, reasons["augmentation"] = decisions.choose_augmentation(
            axes, spacing, is_short=is_short, is_local=is_local
        )
        fields.update(sampling=sampling, augmentation=augmentation, reasons=reasons | size_reasons)
        configurations[name] = Configuration(preprocessing=preprocessing, loss=loss, **fields)
    return Plans(
        dataset=fingerprint.dataset,
        channels=tuple(channel.name for channel in fingerprint.channels),
        labels=fingerprint.labels,
        configurations=configurations,
    )


def _plan_fullres(
    fingerprint: Fingerprint, shape: np.ndarray, spacing: np.ndarray, budget_gb: float
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the size-dependent fields of `3d_fullres` for scans of `shape`, and their reasons."""

    def fits_budget(patch: np.ndarray, batch_size: int = topology.MIN_BATCH_SIZE) -> bool:
        network = topology.plan_residual_network(patch, spacing)
        class_count = fingerprint.labels.class_count
        required = topology.estimate_residual_bytes(network, patch, batch_size, class_count)
        return required <= budget_gb * topology.GIGABYTE

    def compute_stride(patch: np.ndarray) -> np.ndarray:
        return topology.plan_residual_network(patch, spacing).total_stride

    patch = topology.shrink_to_fit(shape, spacing, compute_stride, fits_budget, budget_gb)
    network = topology.plan_residual_network(patch, spacing)
    limit = MAX_BATCH_FRACTION * fingerprint.cases * shape.prod() / patch.prod()
    batch_size = topology.MIN_BATCH_SIZE
    while batch_size + 1 <= min(limit, MAX_BATCH_SIZE) and fits_budget(patch, batch_size + 1):
        batch_size += 1
    fields = {
        "network": network,
        "memory_budget_gb": budget_gb,
        "patch_size": tuple(round_up(patch, network.total_stride).tolist()),
        "batch_size": batch_size,
        "schedule": FULLRES_SCHEDULE,
    }
    size = "a whole median scan, which" if (patch >= shape).all() else "the largest that"
    return fields, {
        "network": topology.describe_network(network),
        "patch": f"{batch_size} of {format_size_xyz(patch)} per step: {size} fits {budget_gb:g} GB",
        "schedule": "500 epochs of 250 steps, AdamW at the trainer's default learning rate",
    }


def _plan_fast(
    shape: np.ndarray, spacing: np.ndarray, *, is_local: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the size-dependent fields of `3d_fast` for scans of `shape`, and their reasons."""
    is_small = not is_local and int(shape.prod()) <= SMALL_SCAN_VOXELS
    network = topology.plan_compact_network(2 if is_local else 3, spacing, full_resolution=is_small)
    batch_size = topology.MIN_BATCH_SIZE if is_small else FAST_BATCH_SIZE
    stride = network.total_stride
    target = topology.choose_patch_size(FAST_PATCH_VOXELS, shape, spacing)
    patch = np.maximum(round_up(target - stride // 2, stride), 2 * stride)
    # A patch covers most of a small scan, so a long run would overfit without strong decay.
    weight_decay = 0.3 if is_small else 0.01 if is_local else 0.1
    fields = {
        "network": network,
        "memory_budget_gb": FAST_MEMORY_GB,
        "patch_size": tuple(patch.tolist()),
        "batch_size": batch_size,
        "schedule": FAST_SCHEDULE.copy_with(weight_decay=weight_decay),
    }
    cause = "one thin label is local" if is_local else "thick or multiple labels need context"
    cause += "; a full-resolution level is affordable for scans this small" if is_small else ""
    return fields, {
        "network": f"{topology.describe_network(network)}, as {cause}",
        "patch": f"{batch_size} of {format_size_xyz(patch)} per step: small steps suit a CPU",
        "schedule": "40 epochs of 100 steps, the trainer's default optimizer and learning rate",
    }
