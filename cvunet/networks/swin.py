"""MONAI's SwinUNETR, optimized for inference with the same weights and output.

MONAI builds an attention mask per shifted window on every call, which takes hundreds of megabytes.
Only eight masks are distinct: a window is either the last along an axis or not.
"""

from itertools import product
from typing import Any

import torch
from monai.networks.nets import swin_unetr
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from cvunet.core.geometry import ceil_divide
from cvunet.networks.residual import InstanceNorm

# These blocks cause 90% of the mixed-precision error, enough to move vessel boundaries.
FULL_RESOLUTION_BLOCKS = "encoder1", "decoder1", "out"

# Per group of windows with the same attention mask: the window indices and that mask.
WindowGroups = list[tuple[torch.Tensor, torch.Tensor]]


class _GroupedMaskStage(swin_unetr.BasicLayer):
    """A Swin stage that computes only the distinct attention masks."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        tokens = features.movedim(1, -1)
        window, shift = swin_unetr.get_window_size(
            tokens.shape[1:4], self.window_size, self.shift_size
        )
        counts = list(map(ceil_divide, tokens.shape[1:4], window))
        sides = [min(count, 2) * step for count, step in zip(counts, window, strict=True)]
        masks = swin_unetr.compute_mask(sides, window, shift, tokens.device)
        indices = torch.arange(len(tokens) * counts[0] * counts[1] * counts[2], device=masks.device)
        selections = product(*([slice(-1), slice(-1, None)][count == 1 :] for count in counts))
        groups = [
            (indices.view(-1, *counts)[:, *selection].flatten(), mask)
            for selection, mask in zip(selections, masks, strict=True)
        ]
        for block in self.blocks:
            tokens = block(tokens, groups)
        return self.downsample(tokens).movedim(-1, 1)


class _GroupedMaskAttention(swin_unetr.WindowAttention):
    """Window attention that applies one mask per group of windows."""

    def forward(self, tokens: torch.Tensor, mask: WindowGroups | None) -> torch.Tensor:
        count = tokens.shape[1]
        projected = self.qkv(tokens).unflatten(2, (3, self.num_heads, -1))
        bias = self.relative_position_bias_table.T[:, self.relative_position_index[:count, :count]]
        attended = torch.empty_like(projected[:, :, 0])
        all_windows: Any = slice(None), 0
        for windows, window_mask in mask or [all_windows]:
            query, key, value = projected[windows].permute(2, 0, 3, 1, 4)
            biases = (bias + window_mask)[None].to(query.dtype)
            output = scaled_dot_product_attention(query, key, value, biases)
            attended[windows] = output.transpose(1, 2)
        return self.proj(attended.flatten(2))


class _Float32Block(nn.Module):
    """A wrapper that runs `block` in float32, with autocast disabled."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast(inputs[0].device.type, enabled=False):
            return self.block(*(tensor.float() for tensor in inputs))


def optimize_for_inference(network: nn.Module) -> nn.Module:
    """Replace the modules of `network` in place, and return it in the channels-last layout.

    Instance norms are replaced too, because torch's would undo that layout.
    """
    for name in FULL_RESOLUTION_BLOCKS:
        setattr(network, name, _Float32Block(getattr(network, name)))
    for module in list(network.modules()):
        if type(module) is swin_unetr.BasicLayer:
            module.__class__ = _GroupedMaskStage
        elif type(module) is swin_unetr.WindowAttention:
            module.__class__ = _GroupedMaskAttention
        for name, child in module.named_children():
            if type(child) is nn.InstanceNorm3d and not child.affine:
                setattr(module, name, InstanceNorm(child.num_features))
    return network.to(memory_format=torch.channels_last_3d)
