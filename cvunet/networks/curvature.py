"""A compact U-Net that also receives the curvature of the scan's isosurfaces.

In any orientation, a tube has one nonzero principal curvature, a sac has two, and its neck is a
saddle. From few examples, a network takes far longer to learn these features itself.
"""

import operator
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import nn

from cvunet.core.plans import NetworkPlan
from cvunet.networks.compact import CompactUNet

# These scale each measure to about the standard deviation of the normalized scan.
MEASURE_GAINS = (0.5, 2.0, 2.0, 4.0, 8.0, 4.0)
RAW_GAIN = 0.2


@lru_cache(maxsize=256)
def _compute_derivative_matrices(side: int, sigma: float, stride: int) -> np.ndarray:
    """Return matrices of scale-normalized Gaussian derivatives of order 0 to 2, per cell."""
    offsets = np.arange(-(radius := round(3 * sigma)), radius + 1)
    smooth = np.exp(-0.5 * (offsets / sigma) ** 2)
    smooth /= smooth.sum()
    first, second = offsets * smooth, (offsets**2 - smooth @ offsets**2) * smooth
    first, second = sigma * first / (first @ offsets), 2 * sigma**2 * second / (second @ offsets**2)
    rows = np.arange(side)[:, None]
    matrices = np.zeros((3, side, side), np.float32)
    for matrix, kernel in zip(matrices, (smooth, first, second), strict=True):
        np.add.at(matrix, (rows, np.clip(rows + offsets, 0, side - 1)), kernel)
    return matrices.reshape(3, -1, stride, side).mean(axis=2)


def compute_surface_measures(
    image: torch.Tensor, sigma: float, stride: Sequence[int]
) -> torch.Tensor:
    """Return six rotation-invariant measures of `image` (batch × z × y × x) at scale `sigma`.

    They are the smoothed intensity, the gradient magnitude, its derivative along the gradient, both
    principal curvatures times the gradient magnitude, and the magnitude of its tangential
    derivative. There is one output per cell of `stride` voxels.
    """
    along_z, along_y, along_x = (
        torch.from_numpy(_compute_derivative_matrices(side, sigma, step)).to(image.device)
        for side, step in zip(image.shape[1:], stride, strict=True)
    )
    x_derivatives = [image @ matrix.T for matrix in along_x]
    yx_derivatives = {(y, x): along_y[y] @ x_derivatives[x] for y in range(3) for x in range(3 - y)}

    def compute_derivative(orders: tuple[int, int, int]) -> torch.Tensor:
        planes = yx_derivatives[orders[1:]]
        return (along_z[orders[0]] @ planes.flatten(2)).unflatten(2, planes.shape[2:])

    dz, dy, dx = map(compute_derivative, [(1, 0, 0), (0, 1, 0), (0, 0, 1)])
    zz, yy, xx = map(compute_derivative, [(2, 0, 0), (0, 2, 0), (0, 0, 2)])
    zy, zx, yx = map(compute_derivative, [(1, 1, 0), (1, 0, 1), (0, 1, 1)])
    gradient = (dz * dz + dy * dy + dx * dx + 1e-6).sqrt()
    z, y, x = dz / gradient, dy / gradient, dx / gradient
    hz, hy, hx = zz * z + zy * y + zx * x, zy * z + yy * y + yx * x, zx * z + yx * y + xx * x
    normal = hz * z + hy * y + hx * x
    tangential = (hz * hz + hy * hy + hx * hx - normal * normal).clamp_min(0)
    # The Hessian within the surface is 2 × 2; its trace and norm give its eigenvalues.
    mean = (zz + yy + xx - normal) / 2
    norm = zz * zz + yy * yy + xx * xx + 2 * (zy * zy + zx * zx + yx * yx)
    deviation = ((norm - normal * normal) / 2 - tangential - mean * mean).clamp_min(0).sqrt()
    smoothed = compute_derivative((0, 0, 0))
    measures = smoothed, gradient, normal, mean - deviation, mean + deviation, tangential.sqrt()
    return torch.stack(list(map(operator.mul, MEASURE_GAINS, measures)), dim=-1)


class _CurvatureStem(nn.Module):
    """The sum of the convolution `raw` and a linear map of the surface measures at `scales`."""

    def __init__(self, raw: nn.Conv3d, scales: Sequence[float]) -> None:
        super().__init__()
        self.raw, self.scales = raw, scales
        self.mix = nn.Linear(len(MEASURE_GAINS) * len(scales), raw.out_channels, bias=False)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        channel, stride = image[:, 0], self.raw.stride
        measures = [compute_surface_measures(channel, sigma, stride) for sigma in self.scales]
        return self.mix(torch.cat(measures, dim=-1)).movedim(-1, 1) + self.raw(RAW_GAIN * image)


class CurvatureUNet(CompactUNet):
    """A two-class `CompactUNet` whose stem includes surface measures of the first channel."""

    def __init__(self, plan: NetworkPlan, channels: int, scales: Sequence[float]) -> None:
        super().__init__(plan, channels, 2)
        raw = self.stem[0]
        assert isinstance(raw, nn.Conv3d)
        self.stem[0] = _CurvatureStem(raw, scales)

    def compute_halo(self, margin: int = 0) -> np.ndarray:
        """Return a halo of one total stride plus `margin`, smaller than the receptive field.

        This approximates the context around a lesion in a training VOI.
        """
        return self.plan.total_stride + margin
