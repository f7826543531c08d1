"""3×3×3 convolutions with under half of the multiplications, for float32 prediction on a CPU.

Winograd's minimal filtering (Lavin and Gray 2016) is applied along z only. A tile of 8 input
planes is transformed into 8 planes, each gets one 2D convolution, and the inverse transform yields
6 output planes. Direct convolution requires 18 2D convolutions for those.
"""

from itertools import cycle
from typing import Any

import torch
from torch import nn

from cvunet.core.geometry import ceil_divide

INTERPOLATION_POINTS = (1, -1, 0, 2, -2, 0.5, -0.5)
INPUT_DEPTH = len(INTERPOLATION_POINTS) + 1
OUTPUT_DEPTH = INPUT_DEPTH - 2
# The transform of a single tile uses only one core.
TILES_PER_CHUNK = 2
# Below these sizes, the overhead of the transforms and calls exceeds the saving.
MIN_PLANE_PIXELS, MIN_FEATURES = 1000, 16


def _make_vandermonde_matrix(column_count: int) -> torch.Tensor:
    """Return one row per interpolation point, and a last row for the point at infinity."""
    points = torch.tensor(INTERPOLATION_POINTS, dtype=torch.float64)[:, None]
    return torch.vstack([points ** torch.arange(column_count), torch.eye(column_count)[-1:]])


_INPUT_TRANSFORM = _make_vandermonde_matrix(INPUT_DEPTH).inverse().T.float()
_OUTPUT_TRANSFORM = _make_vandermonde_matrix(OUTPUT_DEPTH).T.float()
_KERNEL_TRANSFORM = _make_vandermonde_matrix(3).float()


class CpuConvolution(nn.Conv3d):
    """A `Conv3d` that uses Winograd where it is faster, else oneDNN. Weights and hooks are kept."""

    def _conv_forward(
        self, features: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if torch.is_autocast_enabled("cpu"):
            # bfloat16 has too little precision for the transforms.
            return super()._conv_forward(features, weight, bias)
        batch_size, _, depth, height, width = features.shape
        if height * width < MIN_PLANE_PIXELS or depth < OUTPUT_DEPTH or not _is_supported(self):
            # For one small window, torch would select a much slower kernel than oneDNN's.
            settings: Any = self.padding, self.stride, self.dilation, self.groups
            return torch.mkldnn_convolution(features, weight, bias, *settings)
        kernels = torch.einsum("mz,oizyx->moyxi", _KERNEL_TRANSFORM, weight)
        kernels = kernels.contiguous().movedim(-1, 2)
        # The first point, 1, has weight 1 in every output plane, so its convolution adds the bias.
        biases = [bias, *[None] * (INPUT_DEPTH - 1)]
        result = features.new_empty(batch_size, depth, height, width, self.out_channels)
        for source, target in zip(features.movedim(1, -1).contiguous(), result, strict=True):
            for start in range(0, depth, TILES_PER_CHUNK * OUTPUT_DEPTH):
                chunk = target[start : start + TILES_PER_CHUNK * OUTPUT_DEPTH].flatten(1)
                tile_count = ceil_divide(len(chunk), OUTPUT_DEPTH)
                stop = start + tile_count * OUTPUT_DEPTH
                tiles = _slice_with_padding(source.flatten(1), start - 1, stop + 1)
                tiles = tiles.unfold(0, INPUT_DEPTH, OUTPUT_DEPTH).mT
                planes = _INPUT_TRANSFORM.expand(tile_count, -1, -1).bmm(tiles)
                planes = planes.view(tile_count * INPUT_DEPTH, 1, height, width, -1).movedim(-1, 2)
                filtered = torch.cat([*map(_convolve_plane, planes, cycle(kernels), cycle(biases))])
                filtered = filtered.view(tile_count, INPUT_DEPTH, -1)
                transform = _OUTPUT_TRANSFORM.expand(tile_count, -1, -1)
                if len(chunk) % OUTPUT_DEPTH:
                    chunk.copy_(torch.bmm(transform, filtered).flatten(0, 1)[: len(chunk)])
                else:
                    torch.bmm(transform, filtered, out=chunk.view(tile_count, OUTPUT_DEPTH, -1))
        return result.movedim(-1, 1)


def _slice_with_padding(source: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """Return rows `start` to `stop` of `source`, with zeros for rows that are out of range."""
    rows, padding = source[max(start, 0) : stop], (max(-start, 0), max(stop - len(source), 0))
    return nn.functional.pad(rows, (0, 0, *padding)) if any(padding) else rows


def _convolve_plane(plane: torch.Tensor, kernel: torch.Tensor, bias: Any) -> torch.Tensor:
    return nn.functional.conv2d(plane, kernel, bias, padding=1).movedim(1, -1).reshape(1, -1)


def enable_winograd(network: nn.Module) -> nn.Module:
    """Convert every zero-padded `Conv3d` of `network` to `CpuConvolution`, in place."""
    if torch.backends.mkldnn.is_available():
        for layer in network.modules():
            is_zero_padded = type(layer) is nn.Conv3d and layer.padding_mode == "zeros"
            if is_zero_padded and not isinstance(layer.padding, str):
                layer.__class__ = CpuConvolution
    return network


def _is_supported(layer: nn.Conv3d) -> bool:
    is_dense = layer.stride == layer.dilation == layer.padding == (1, 1, 1) and layer.groups == 1
    has_enough_features = min(layer.in_channels, layer.out_channels) >= MIN_FEATURES
    return is_dense and has_enough_features and layer.kernel_size == (3, 3, 3)
