"""A U-Net with a residual encoder and deep supervision (after Isensee et al. 2024)."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn

from cvunet.core.geometry import Shape
from cvunet.core.plans import NetworkPlan
from cvunet.networks.layers import init_background_bias, make_convolution, make_upsampling

NO_STRIDE = POINTWISE_KERNEL = (1, 1, 1)
SUPERVISED_SCALES = 3


class InstanceNorm(nn.GroupNorm):
    """Instance norm as one group per channel, which preserves the channels-last layout.

    It keeps its input's precision. CUDA's autocast would use float32, which doubles the memory that
    the plans budget for.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        weight, bias = self.weight.to(features.dtype), self.bias.to(features.dtype)
        with torch.autocast(features.device.type, enabled=False):
            return nn.functional.group_norm(features, self.num_groups, weight, bias, self.eps)


Norm = Callable[[int], nn.Module]


def _add_norm(layer: nn.Conv3d, norm: Norm) -> nn.Sequential:
    return nn.Sequential(layer, norm(layer.out_channels))


def _add_norm_relu(layer: nn.Conv3d, norm: Norm = InstanceNorm) -> nn.Sequential:
    return _add_norm(layer, norm).append(nn.LeakyReLU(inplace=True))


class ResidualBlock(nn.Module):
    """Two convolutions and a shortcut, which is projected if the shape changes."""

    def __init__(
        self, inputs: int, outputs: int, kernel: Shape, stride: Shape, norm: Norm = InstanceNorm
    ) -> None:
        super().__init__()
        self.first = _add_norm_relu(make_convolution(inputs, outputs, kernel, stride), norm)
        self.second = _add_norm(make_convolution(outputs, outputs, kernel), norm)
        self.shortcut: nn.Module = nn.Identity()
        if inputs != outputs or stride != NO_STRIDE:
            self.shortcut = _add_norm(make_convolution(inputs, outputs, stride, stride), norm)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        residual = self.second(self.first(features))
        return nn.functional.leaky_relu_(residual.add_(self.shortcut(features)))


class ResidualUNet(nn.Module):
    """The network of the kind `residual`. In training mode it returns logits per scale.

    The list is ordered finest first.
    """

    def __init__(self, plan: NetworkPlan, channels: int, classes: int) -> None:
        super().__init__()
        features = plan.stages[0].features
        self.stem = _add_norm_relu(make_convolution(channels, features, plan.stages[0].kernel))
        self.encoder = nn.ModuleList()
        for stage in plan.stages:
            blocks = nn.Sequential()
            for index in range(stage.blocks):
                stride = NO_STRIDE if index else stage.stride
                blocks.append(ResidualBlock(features, stage.features, stage.kernel, stride))
                features = stage.features
            self.encoder.append(blocks)
        self.upsample, self.decoder, self.heads = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for fine, coarse in pairwise(plan.stages):
            self.upsample.insert(0, make_upsampling(coarse.features, fine.features, coarse.stride))
            merge = make_convolution(2 * fine.features, fine.features, fine.kernel)
            self.decoder.insert(0, _add_norm_relu(merge))
        for stage in plan.stages[:-1][:SUPERVISED_SCALES]:
            head = nn.Conv3d(stage.features, classes, POINTWISE_KERNEL)
            init_background_bias(head)
            self.heads.append(head)

    def forward(self, image: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        features, skips = self.stem(image), []
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        skips.pop()
        scales: list[torch.Tensor] = []
        for upsample, stage in zip(self.upsample, self.decoder, strict=True):
            features = stage(torch.cat([upsample(features), skips.pop()], dim=1))
            if self.training:
                scales.insert(0, features)
        if not self.training:
            return self.heads[0](features)
        return [head(scale) for head, scale in zip(self.heads, scales, strict=False)]
