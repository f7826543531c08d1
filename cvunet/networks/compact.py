"""A U-Net for CPUs that avoids convolutions at full resolution.

The stem maps each 2×2×2 cell to more features than it has voxels, and the head maps features back
to one output per voxel. The stem is initialized as single-voxel detectors and has a skip connection
to the head, which preserves vessels one voxel wide. Batch norm makes the output independent of the
tile, so prediction needs a halo but no overlapping windows.
"""

import math
import operator
from itertools import pairwise, product

import numpy as np
import torch
from torch import nn
from torch.nn.functional import linear

from cvunet.core import geometry
from cvunet.core.geometry import Box, ceil_divide, get_box_start, get_box_stop, make_box
from cvunet.core.plans import NetworkPlan, Stage
from cvunet.networks.layers import init_background_bias, make_convolution, make_upsampling

SPOT_DETECTOR_FRACTION = 0.67
# Approximately the norm of a randomly initialized filter.
SPOT_DETECTOR_GAIN = 0.6


def _add_norm_relu(layer: nn.Conv3d) -> list[nn.Module]:
    return [layer, nn.BatchNorm3d(layer.out_channels), nn.ReLU(inplace=True)]


def _make_blocks(stage: Stage, count: int) -> list[nn.Module]:
    layers = [make_convolution(stage.features, stage.features, stage.kernel) for _ in range(count)]
    return [module for layer in layers for module in _add_norm_relu(layer)]


def _init_spot_detectors(stem: nn.Conv3d) -> None:
    """Initialize one bright-spot and one dark-spot filter of `stem` per voxel of a cell.

    From random weights, a short run does not learn to distinguish a cell's voxels.
    """
    spots = product((1, -1), range(stem.in_channels), np.ndindex(stem.stride))
    weights = stem.weight.data[: int(SPOT_DETECTOR_FRACTION * stem.out_channels)]
    for weight, (sign, channel, corner) in zip(weights, spots, strict=False):
        weight *= 0.05
        neighborhood = weight[channel][make_box(corner, np.add(corner, 3))]
        neighborhood -= sign * SPOT_DETECTOR_GAIN / 27
        neighborhood[1, 1, 1] += sign * SPOT_DETECTOR_GAIN


def _crop_features(features: torch.Tensor, covered: Box | None, box: Box | None) -> torch.Tensor:
    """Crop `features`, which span the input voxels `covered`, to the input voxels `box`."""
    if not (covered and box):
        return features
    stride = np.array(geometry.get_box_shape(covered)) // features.shape[2:]
    relative = geometry.shift_box(box, -get_box_start(covered))
    cells = make_box(get_box_start(relative) // stride, get_box_stop(relative) // stride)
    return features[geometry.make_spatial_index(cells)]


class CompactUNet(nn.Module):
    """The network of the kind `compact`, with additive skip connections."""

    def __init__(self, plan: NetworkPlan, channels: int, classes: int) -> None:
        super().__init__()
        self.plan = plan
        first = plan.stages[0]
        stem_kernel = tuple(stride + 2 for stride in first.stride)
        stem = make_convolution(channels, first.features, stem_kernel, first.stride)
        _init_spot_detectors(stem)
        self.stem = nn.Sequential(*_add_norm_relu(stem))
        self.encoder = nn.ModuleList([nn.Sequential(*_make_blocks(first, first.blocks))])
        self.upsample, self.decoder = nn.ModuleList(), nn.ModuleList()
        for fine, coarse in pairwise(plan.stages):
            down = make_convolution(fine.features, coarse.features, coarse.kernel, coarse.stride)
            self.encoder.append(
                nn.Sequential(*_add_norm_relu(down), *_make_blocks(coarse, coarse.blocks))
            )
            self.upsample.insert(0, make_upsampling(coarse.features, fine.features, coarse.stride))
            self.decoder.insert(0, nn.Sequential(*_make_blocks(fine, 1)))
        merge = make_convolution(2 * first.features, first.features, (1, 1, 1))
        self.merge = nn.Sequential(*_add_norm_relu(merge))
        self.head = make_upsampling(first.features, classes, first.stride)
        init_background_bias(self.head)

    def forward(self, image: torch.Tensor, part: Box | None = None) -> torch.Tensor:
        """Return the logits of `image`, or of `part` only, without decoding most of its halo."""
        # bfloat16 would lose the scan's low contrast, and is no faster for one channel.
        device = image.device.type
        with torch.autocast(device, enabled=False):
            stem_output = self.stem(image)
        if torch.is_autocast_enabled(device):
            stem_output = stem_output.to(torch.get_autocast_dtype(device))
        features, skips = stem_output, []
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        skips.pop()
        full_box = covered = part and geometry.make_full_box(image.shape[2:])
        boxes = self._compute_decoder_boxes(part, image.shape[2:])
        for upsample, stage, box in zip(self.upsample, self.decoder, boxes, strict=True):
            features = upsample(_crop_features(features, covered, box))
            features = stage(features.add_(_crop_features(skips.pop(), full_box, box)))
            covered = box
        # The last two layers are pointwise. As matrix products they need no concatenated
        # copy of their inputs, and run several times faster than as convolutions.
        merge = self.merge[0]
        assert isinstance(merge, nn.Conv3d)
        decoder_weight, stem_weight = merge.weight.flatten(1).chunk(2, dim=1)
        features = linear(features.movedim(1, -1), decoder_weight, merge.bias)
        features += linear(
            _crop_features(stem_output, full_box, covered).movedim(1, -1), stem_weight
        )
        logits = self._apply_head(self.merge[2](self.merge[1](features.movedim(-1, 1))))
        return _crop_features(logits, covered, part)

    def _compute_decoder_boxes(self, part: Box | None, shape: torch.Size) -> list[Box | None]:
        """Return the box that each decoder level must compute for `part`, coarsest first."""
        boxes: list[Box | None] = []
        step = np.array(self.plan.stages[0].stride)
        for fine, coarse in pairwise(self.plan.stages):
            margin, step = np.array(fine.kernel) // 2 * step, step * coarse.stride
            part = part and geometry.align_box(geometry.grow_box(part, margin, shape), step)
            boxes.insert(0, part)
        return boxes

    def _apply_head(self, features: torch.Tensor) -> torch.Tensor:
        """Map each cell's `features` to the class logits of each of its voxels."""
        head, (batch, _, *cells) = self.head, features.shape
        assert head.bias is not None
        bias = head.bias.repeat_interleave(math.prod(head.stride))
        logits = linear(features.movedim(1, -1), head.weight.flatten(1).T, bias)
        logits = logits.unflatten(4, head.weight.shape[1:]).permute(0, 4, 1, 5, 2, 6, 3, 7)
        return logits.reshape(batch, head.out_channels, *map(operator.mul, cells, head.stride))

    def compute_halo(self, margin: int = 0) -> np.ndarray:
        """Return the input padding for exact logits in a stride-aligned box plus `margin`."""
        stages = self.plan.stages
        halo = ceil_divide(margin, np.array(stages[0].stride))
        for fine, coarse in pairwise(stages):
            halo = ceil_divide(halo + np.array(fine.kernel) // 2, coarse.stride)
        for stage in reversed(stages):
            radius = np.array(stage.kernel) // 2
            input_radius = 1 if stage is stages[0] else radius
            halo = (halo + stage.blocks * radius) * stage.stride + input_radius
        return halo
