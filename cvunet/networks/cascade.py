"""The two networks of the aneurysm cascade, stored together with their cutoff."""

from itertools import pairwise

import torch
from torch import nn

from cvunet.core.plans import Configuration
from cvunet.networks.compact import CompactUNet
from cvunet.networks.curvature import CurvatureUNet
from cvunet.networks.layers import make_convolution
from cvunet.networks.residual import NO_STRIDE, ResidualBlock

RESNET_FEATURES = (16, 32, 64)
KERNEL, STRIDE = (3, 3, 3), (2, 2, 2)


class ScreeningResNet(nn.Sequential):
    """A 3D ResNet (He et al. 2016). Its output is one voxel, so it shares the U-Net's loss."""

    def __init__(self, channels: int) -> None:
        stem_features = RESNET_FEATURES[0]
        stem = (
            make_convolution(channels, stem_features, KERNEL, STRIDE),
            nn.BatchNorm3d(stem_features),
            nn.ReLU(),
        )
        blocks = []
        for inputs, outputs in pairwise((stem_features, *RESNET_FEATURES)):
            stride = NO_STRIDE if inputs == outputs else STRIDE
            blocks.append(ResidualBlock(inputs, outputs, KERNEL, stride, nn.BatchNorm3d))
        head = nn.AdaptiveAvgPool3d(1), nn.Conv3d(RESNET_FEATURES[-1], 2, 1)
        super().__init__(nn.Sequential(*stem), *blocks, *head)


class CascadeNetwork(nn.Module):
    """The screening and localization networks. `cutoff` is NaN until both are trained."""

    cutoff: torch.Tensor

    def __init__(self, configuration: Configuration, channels: int) -> None:
        super().__init__()
        cascade, plan = configuration.cascade, configuration.network
        assert cascade

        def build_unet() -> CompactUNet:
            if scales := cascade.curvature_scales_voxels:
                return CurvatureUNet(plan, channels, scales)
            return CompactUNet(plan, channels, 2)

        is_dense = cascade.screening.network == "dense"
        self.screening: nn.Module = build_unet() if is_dense else ScreeningResNet(channels)
        self.localisation = build_unet()
        self.register_buffer("cutoff", torch.tensor(torch.nan))

    def forward(self, vois: torch.Tensor) -> list[torch.Tensor]:
        return [self.screening(vois), self.localisation(vois)]
