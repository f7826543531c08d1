"""The optimizers that a schedule can name: AdamW, RMSProp, Muon and SOAP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cvunet.core.plans import Optimizer

MOMENTUM = 0.9
# The first and last layers have fewer features than this, and train better with AdamW than Muon.
MIN_FEATURES = 16
# From Jordan et al. 2024: five iterations bring nearly every singular value to about 1.
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
# The root mean square of a typical AdamW update, so that Muon can use the same learning rate.
ADAMW_UPDATE_RMS = 0.2
BETA2, COVARIANCE_DECAY, BASIS_UPDATE_INTERVAL = 0.99, 0.95, 10


class LayerOptimizer(torch.optim.AdamW):
    """Applies `compute_update` to the weights that `is_supported` accepts, and AdamW to others."""

    def __init__(self, parameters: Sequence[nn.Parameter], weight_decay: float) -> None:
        super().__init__(parameters, weight_decay=weight_decay, fused=True)
        # Unlike fused AdamW, this optimizer relies on GradScaler to skip a step that overflows.
        self._step_supports_amp_scaling = False

    def is_supported(self, weight: Tensor) -> bool:
        """Return whether `compute_update` applies to `weight`."""
        return weight.ndim >= 2

    def compute_update(self, gradient: Tensor, momentum: Tensor, state: dict) -> Tensor:
        """Return the update of one weight per unit of learning rate; `state` is checkpointed."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        for weight in group["params"]:
            if weight.grad is None or not self.is_supported(weight):
                continue
            state = self.state[weight]
            momentum = state.setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 1 - MOMENTUM)
            update = self.compute_update(weight.grad, momentum, state)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"])
            weight.grad = None
        return super().step(closure)


class Muon(LayerOptimizer):
    """Updates hidden layers with their orthogonalized momentum (Jordan et al. 2024).

    `torch.optim.Muon` does not support convolutions, and requires fast bfloat16.
    """

    def is_supported(self, weight: Tensor) -> bool:
        return super().is_supported(weight) and min(weight.shape[:2]) >= MIN_FEATURES

    def compute_update(self, gradient: Tensor, momentum: Tensor, state: dict) -> Tensor:
        update = orthogonalize_matrix(gradient.lerp(momentum, MOMENTUM).flatten(1))
        return ADAMW_UPDATE_RMS * max(update.shape) ** 0.5 * update


class Soap(LayerOptimizer):
    """Adam in the eigenbasis of the gradient covariance on each weight axis (Vyas et al. 2024).

    The axes are output features, input features and kernel. Neighboring voxels are highly
    correlated, so under plain Adam a first layer's response to mean intensity oscillates and
    dominates its response to fine detail.
    """

    def compute_update(self, gradient: Tensor, momentum: Tensor, state: dict) -> Tensor:
        steps = int(state.setdefault("steps", torch.zeros((), dtype=torch.int64)).add_(1))
        gradient = gradient.reshape(*gradient.shape[:2], -1)
        for axis, length in enumerate(gradient.shape):
            rows = gradient.movedim(axis, 0).flatten(1)
            covariance = state.setdefault(f"covariance_{axis}", rows.new_zeros(length, length))
            covariance.addmm_(rows, rows.T, beta=COVARIANCE_DECAY)
            if steps < BASIS_UPDATE_INTERVAL or steps % BASIS_UPDATE_INTERVAL == 0:
                state[f"basis_{axis}"] = _compute_eigenbasis(covariance)
        bases = [state[f"basis_{axis}"] for axis in range(gradient.ndim)]
        second_moment = state.setdefault("power", gradient.new_zeros(gradient.shape))
        second_moment.lerp_(_rotate_tensor(gradient, bases).square(), 1 - BETA2)
        mean = _rotate_tensor(momentum.reshape(gradient.shape), bases) / (1 - MOMENTUM**steps)
        rms = (second_moment / (1 - BETA2**steps)).sqrt() + self.defaults["eps"]
        # The clamp is required after a basis update, when `rms` still refers to the old basis.
        return _rotate_tensor((mean / rms).clamp(-1, 1), [basis.T for basis in bases])


def _compute_eigenbasis(covariance: Tensor) -> Tensor:
    """Return eigenvectors as columns, by ascending eigenvalue. `TrainingLoop` reports NaNs."""
    # Small matrices are faster on the CPU, and MPS does not implement eigh.
    finite = covariance.cpu().double().nan_to_num(0, 0, 0)
    return torch.empty_like(covariance).copy_(torch.linalg.eigh(finite).eigenvectors)


def _rotate_tensor(tensor: Tensor, bases: Sequence[Tensor]) -> Tensor:
    """Multiply each axis by its basis. Each product cycles the axes, restoring their order."""
    for basis in bases:
        tensor = torch.tensordot(tensor, basis, ([0], [0]))
    return tensor


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Approximate the nearest semi-orthogonal matrix by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, factor, matrix, beta=linear)
    return matrix


def make_optimizer(
    name: Optimizer, parameters: Sequence[nn.Parameter], weight_decay: float
) -> torch.optim.Optimizer:
    """Create the optimizer `name`. The training loop sets its learning rate at every step."""
    if name == "muon":
        return Muon(parameters, weight_decay)
    if name == "soap":
        return Soap(parameters, weight_decay)
    if name == "rmsprop":
        # TensorFlow's default decay and epsilon: the `paper` cascade was trained with it.
        return torch.optim.RMSprop(parameters, alpha=0.9, eps=1e-7, weight_decay=weight_decay)
    return torch.optim.AdamW(parameters, weight_decay=weight_decay, fused=True)
