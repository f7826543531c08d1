"""Layers and utilities that the planned networks share."""

import copy

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

# The odds of each label against the background in an untrained network. Starting near the true
# class imbalance saves the steps spent learning it.
INITIAL_FOREGROUND_ODDS = 0.02


def make_convolution(
    in_channels: int,
    out_channels: int,
    kernel: tuple[int, ...],
    stride: tuple[int, ...] = (1, 1, 1),
) -> nn.Conv3d:
    """Return a convolution with size-preserving padding and no bias, since a norm follows."""
    padding = tuple((side - 1) // 2 for side in kernel)
    return nn.Conv3d(in_channels, out_channels, kernel, stride, padding, bias=False)  # type: ignore[arg-type]


def make_upsampling(
    in_channels: int, out_channels: int, stride: tuple[int, ...]
) -> nn.ConvTranspose3d:
    """Return a transposed convolution whose kernel equals `stride`."""
    return nn.ConvTranspose3d(in_channels, out_channels, stride, stride)  # type: ignore[arg-type]


def init_background_bias(head: nn.Conv3d | nn.ConvTranspose3d) -> None:
    """Set the bias of `head` so that each label starts at `INITIAL_FOREGROUND_ODDS`."""
    assert head.bias is not None
    with torch.no_grad():
        head.bias.fill_(INITIAL_FOREGROUND_ODDS).log_()
        head.bias[0] = 0


def copy_for_inference(network: nn.Module) -> nn.Module:
    """Return a copy in evaluation mode, with batch norms folded into preceding convolutions."""
    network = copy.deepcopy(network).eval().requires_grad_(False)
    for sequence in [module for module in network.modules() if type(module) is nn.Sequential]:
        for index in range(len(sequence) - 1):
            layer, norm = sequence[index], sequence[index + 1]
            if type(layer) is nn.Conv3d and type(norm) is nn.BatchNorm3d:
                sequence[index], sequence[index + 1] = fuse_conv_bn_eval(layer, norm), nn.Identity()
    return network
