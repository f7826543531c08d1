"""Dice, cross-entropy or focal loss (Lin et al. 2017), and skeleton recall (Kirchhoff et al. 2024).

Every term is a ratio of sums over the whole batch and all ranks, so the loss does not depend on
how the batch is sharded.
"""

from collections.abc import Sequence

import torch
from torch.nn import functional

from cvunet.core.labels import IGNORED
from cvunet.core.plans import Loss
from cvunet.runtime.distributed import SINGLE_PROCESS, DistributedContext

# Dice smoothing in voxels. It makes the gradient of a class absent from a batch negligible.
SMOOTHING = 1.0
# The log odds assigned to ignored voxels, so that none of them is a patch's peak.
IGNORED_LOG_ODDS = -30.0


def compute_segmentation_loss(
    outputs: torch.Tensor | Sequence[torch.Tensor],
    classes: torch.Tensor,
    centerlines: torch.Tensor | None,
    settings: Loss,
    distributed: DistributedContext = SINGLE_PROCESS,
    *,
    has_ignored: bool = False,
) -> torch.Tensor:
    """Return the loss of the logits `outputs` against the class maps `classes` and `centerlines`.

    For deep supervision, `outputs` lists scales from fine to coarse, each with half the weight of
    the one before. `has_ignored` excludes the voxels of class `IGNORED`.
    """
    scales = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    weights = [0.5**index for index in range(len(scales))]
    total = _compute_scale_loss(scales[0], classes, centerlines, settings, distributed, has_ignored)
    for weight, logits in zip(weights[1:], scales[1:], strict=True):
        coarse_classes = downsample_classes(classes, logits.shape[2:], logits.shape[1])
        loss = _compute_scale_loss(logits, coarse_classes, None, settings, distributed, has_ignored)
        total = total + weight * loss
    total = total / sum(weights)
    if settings.peak_weight:
        total = total + settings.peak_weight * _compute_peak_loss(scales[0], classes, distributed)
    return total


def _compute_peak_loss(
    logits: torch.Tensor, classes: torch.Tensor, distributed: DistributedContext
) -> torch.Tensor:
    """Return the cross-entropy of each patch's highest-scoring foreground voxel, or of any voxel.

    A finding is scored by its peak, and this term weights a small lesion or a false positive as
    much as a large lesion.
    """
    log_odds = (logits[:, 1:].float().amax(dim=1) - logits[:, 0].float()).flatten(1)
    is_ignored = classes.flatten(1) == IGNORED
    log_odds = log_odds.masked_fill(is_ignored, IGNORED_LOG_ODDS)
    is_foreground = (classes.flatten(1) > 0) & ~is_ignored
    is_positive = is_foreground.any(dim=1)
    peaks = log_odds.masked_fill(is_positive[:, None] & ~is_foreground, -torch.inf).amax(dim=1)
    loss = functional.binary_cross_entropy_with_logits(peaks, is_positive.float(), reduction="sum")
    local_sums = torch.stack([loss, torch.full_like(loss, len(peaks))])
    loss_sum, patch_count = distributed.all_reduce_sum(local_sums)
    return loss_sum / patch_count


def downsample_classes(
    classes: torch.Tensor, shape: Sequence[int], class_count: int
) -> torch.Tensor:
    """Give each coarse voxel its most frequent foreground class, so that thin vessels remain.

    A coarse voxel with no foreground is `IGNORED` if any of its voxels is, else background.
    """
    factor = [fine // coarse for fine, coarse in zip(classes.shape[1:], shape, strict=True)]
    indices = torch.arange(class_count, device=classes.device, dtype=classes.dtype)
    indices[:1].fill_(IGNORED)
    one_hot = (classes[:, None] == indices[:, None, None, None]).float()
    fractions = functional.avg_pool3d(one_hot, factor)
    max_fraction, majority = fractions[:, 1:].max(dim=1)
    unlabeled = IGNORED * (fractions[:, 0] > 0)
    return torch.where(max_fraction > 0, majority + 1, unlabeled).to(classes.dtype)


def _compute_scale_loss(
    logits: torch.Tensor,
    classes: torch.Tensor,
    centerlines: torch.Tensor | None,
    settings: Loss,
    distributed: DistributedContext,
    has_ignored: bool,
) -> torch.Tensor:
    """Return the weighted Dice, cross-entropy and skeleton recall terms of one output scale."""
    logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
    log_probabilities = logits.flatten(2).log_softmax(dim=1)
    targets = classes.flatten(1)[:, None]
    is_labeled = targets != IGNORED if has_ignored else None
    target_indices = (targets if is_labeled is None else targets * is_labeled).long()
    cross_entropy = -log_probabilities.gather(1, target_indices)
    if settings.focal_gamma:
        focal_factor = (1 - torch.exp(-cross_entropy)).clamp_min(1e-6) ** settings.focal_gamma
        cross_entropy = focal_factor * cross_entropy
    foreground = log_probabilities[:, 1:].exp()
    voxel_count = cross_entropy.new_full((), cross_entropy.numel())
    if is_labeled is not None:
        cross_entropy, foreground = cross_entropy * is_labeled, foreground * is_labeled
        voxel_count = is_labeled.sum().float()
    labels = torch.arange(1, logits.shape[1], device=logits.device, dtype=classes.dtype)[:, None]

    def sum_overlap_and_size(class_map: torch.Tensor) -> list[torch.Tensor]:
        one_hot = (class_map.flatten(1)[:, None] == labels).float()
        return [(foreground * one_hot).sum((0, 2)), one_hot.sum((0, 2))]

    sums = [foreground.sum((0, 2)), *sum_overlap_and_size(classes)]
    if centerlines is not None and settings.centreline_weight:
        sums += sum_overlap_and_size(centerlines)
    sums += [cross_entropy.sum().expand(len(labels)), voxel_count.expand(len(labels))]
    totals = distributed.all_reduce_sum(torch.stack(sums))
    predicted_size, overlap, target_size, *centerline_sums, cross_entropy, voxel_count = totals
    dice = (2 * overlap + SMOOTHING) / (predicted_size + target_size + SMOOTHING)
    loss = settings.dice_weight * (1 - dice.mean())
    loss = loss + settings.cross_entropy_weight * cross_entropy[0] / voxel_count[0].clamp_min(1)
    if centerline_sums:
        recall = (centerline_sums[0] + SMOOTHING) / (centerline_sums[1] + SMOOTHING)
        loss = loss + settings.centreline_weight * (1 - recall.mean())
    return loss
