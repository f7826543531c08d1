"""Network shapes and patch sizes for a voxel spacing and a memory budget."""

from collections.abc import Callable, Sequence

import numpy as np

from cvunet.core.console import format_size_xyz
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import round_up
from cvunet.core.plans import NetworkPlan, Stage

GIGABYTE = 2**30
MIN_FEATURE_MAP_SIDE = 4
MIN_BATCH_SIZE = 2
RESIDUAL_FEATURES = (32, 64, 128, 256, 320, 320)
RESIDUAL_BLOCKS = (1, 2, 3, 3, 3, 3)
COMPACT_FEATURES, FULL_RESOLUTION_FEATURES = (24, 48, 96), (16, 32, 48, 96)
# An axis has stride 1 and kernel size 1 while it is this many times coarser than the finest.
COARSE_AXIS_RATIO = 2.0
# Weights, gradients and AdamW's two moments, in float32.
BYTES_PER_PARAMETER = 16
BYTES_PER_ACTIVATION = 2
# Temporary gradients and convolution workspaces, relative to the saved activations.
BACKWARD_OVERHEAD = 1.3
RUNTIME_BYTES = 0.5 * GIGABYTE


def _find_fine_axes(spacing_mm: np.ndarray) -> np.ndarray:
    return spacing_mm < COARSE_AXIS_RATIO * spacing_mm.min()


def _make_stage(features: int, blocks: int, halved: np.ndarray, spacing_mm: np.ndarray) -> Stage:
    stride = tuple(np.where(halved, 2, 1).tolist())
    kernel = tuple(np.where(_find_fine_axes(spacing_mm), 3, 1).tolist())
    return Stage(features=features, blocks=blocks, stride=stride, kernel=kernel)


def plan_residual_network(patch: np.ndarray, spacing_mm: np.ndarray) -> NetworkPlan:
    """Plan stages that halve the high-resolution axes of `patch` down to `MIN_FEATURE_MAP_SIDE`."""
    size, spacing = np.array(patch, float), np.array(spacing_mm, float)
    stages = [_make_stage(RESIDUAL_FEATURES[0], RESIDUAL_BLOCKS[0], np.zeros(3, bool), spacing)]
    for features, blocks in zip(RESIDUAL_FEATURES[1:], RESIDUAL_BLOCKS[1:], strict=True):
        is_large = size >= 2 * MIN_FEATURE_MAP_SIDE
        if not is_large.any() and len(stages) > 1:
            break
        halved = is_large & (spacing < COARSE_AXIS_RATIO * spacing[is_large].min(initial=np.inf))
        size, spacing = size / (1 + halved), spacing * (1 + halved)
        stages.append(_make_stage(features, blocks, halved, spacing))
    return NetworkPlan(kind="residual", stages=tuple(stages))


def plan_compact_network(
    depth: int, spacing_mm: np.ndarray, *, full_resolution: bool = False
) -> NetworkPlan:
    """Plan `depth` strided stages. `full_resolution` adds one before them, tripling the cost."""
    spacing, stages = np.array(spacing_mm, float), list[Stage]()
    widths: Sequence[int] = COMPACT_FEATURES
    if full_resolution:
        first, *widths = FULL_RESOLUTION_FEATURES
        stages.append(_make_stage(first, 1, np.zeros(3, bool), spacing))
    for features in widths[:depth]:
        halved = _find_fine_axes(spacing)
        spacing = spacing * (1 + halved)
        stages.append(_make_stage(features, 1, halved, spacing))
    return NetworkPlan(kind="compact", stages=tuple(stages))


def choose_patch_size(voxels: float, shape: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return a patch of about `voxels` voxels, as close to cubic in mm as `shape` allows."""
    sides_mm = np.geomspace(spacing_mm.min(), (shape * spacing_mm).max(), 2000)
    patches = np.clip(sides_mm[:, None] / spacing_mm, 1, shape)
    return np.round(patches[np.argmin(np.abs(patches.prod(axis=1) - voxels))]).astype(int)


def shrink_to_fit(
    patch: np.ndarray,
    spacing_mm: Sequence[float] | np.ndarray,
    get_stride: Callable[[np.ndarray], np.ndarray],
    fits_budget: Callable[[np.ndarray], bool],
    budget_gb: float,
    min_size: np.ndarray | int = 2 * MIN_FEATURE_MAP_SIDE,
) -> np.ndarray:
    """Shorten the longest side in mm of `patch`, one stride at a time, until `fits_budget`.

    Raise `CVUNetError`, which quotes `budget_gb`, if a side would fall below `min_size`.
    """
    patch = round_up(patch, get_stride(patch))
    while not fits_budget(patch):
        shrinkable = patch - get_stride(patch) >= min_size
        if not shrinkable.any():
            raise CVUNetError(
                f"The minimum patch size does not fit in {budget_gb:g} GB. Raise the budget with "
                "-gpu_memory_target, or as memory_budget_gb in the plans."
            )
        axis = np.argmax(np.where(shrinkable, patch * spacing_mm, 0))
        patch[axis] -= get_stride(patch)[axis]
        patch = round_up(patch, get_stride(patch))
    return patch


def describe_network(network: NetworkPlan) -> str:
    """Return the kind, feature counts and stride of `network`, for the plans' `reasons`."""
    features = ", ".join(str(stage.features) for stage in network.stages)
    stride = network.total_stride
    text = f"{network.kind} U-Net of {features} features, total stride {format_size_xyz(stride)}"
    has_flat_kernel = any(min(stage.kernel) == 1 for stage in network.stages)
    if has_flat_kernel or len(set(stride)) > 1:
        text += "; coarse or short axes are downsampled later than the others"
    return text + ("; kernel size 1 along coarse axes" if has_flat_kernel else "")


def estimate_training_bytes(activations: float, parameters: float, output_values: float) -> float:
    """Estimate the memory of a mixed-precision step, with six float32 outputs for the loss."""
    saved = activations * BYTES_PER_ACTIVATION + 6 * 4 * output_values
    return RUNTIME_BYTES + parameters * BYTES_PER_PARAMETER + BACKWARD_OVERHEAD * saved


def estimate_residual_bytes(
    network: NetworkPlan, patch: np.ndarray, batch_size: int, class_count: int
) -> float:
    """Estimate the training memory of the residual `network` without building it."""
    voxels = float(np.prod(patch))
    output_values, activations, parameters = voxels * class_count, 0.0, 0.0
    for stage in network.stages:
        voxels /= np.prod(stage.stride)
        # A block saves four feature maps; the stage's input layer and its decoder save six more.
        activations += voxels * stage.features * (4 * stage.blocks + 6)
        parameters += stage.features**2 * np.prod(stage.kernel) * (2 * stage.blocks + 1.5)
    return estimate_training_bytes(batch_size * activations, parameters, batch_size * output_values)
