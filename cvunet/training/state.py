"""The state of a training run, and the checkpoints that store it."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import nn

from cvunet.core.errors import CVUNetError
from cvunet.core.storage import check_format_version
from cvunet.inference.model_directory import get_checkpoint_path
from cvunet.runtime import checkpoints
from cvunet.runtime.checkpoints import read_tensors, write_tensors

OPTIMIZER_PREFIX = "optimizer."
PREVIOUS_CHECKPOINT = "previous"


class EpochRecord(BaseModel):
    """One row of log.csv."""

    epoch: int
    step: int
    seconds: float
    learning_rate: float
    loss: float
    validation_dice: float | None
    data_wait_share: float


class RunState(BaseModel):
    """The resumable state of a run, whose budget is either `epochs` or `minutes`."""

    format_version: int = 1
    seed: int
    epochs: int | None
    minutes: float | None
    batch_size: int
    data_digest: str
    pretrained_digest: str | None = None
    step: int = 0
    seconds: float = 0.0
    epoch_losses: list[float] = []
    validation_seconds: list[float] = []
    best_score: float | None = None
    history: list[EpochRecord] = []
    learning_rate: float = 0.0
    loss_scaler: dict[str, float | int] = {}

    @property
    def budget(self) -> str:
        """The budget as a command-line option."""
        return f"--minutes {self.minutes:g}" if self.minutes else f"--epochs {self.epochs}"


def save_checkpoint(
    path: Path, state: RunState, network: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> None:
    """Write a checkpoint to `path`. A replaced `latest` checkpoint is kept as `previous`."""
    tensors = checkpoints.export_network_tensors(network)
    for name, parameter in network.named_parameters():
        moments = optimizer.state.get(parameter, {}) if optimizer else {}
        tensors |= {f"{OPTIMIZER_PREFIX}{name}.{key}": value for key, value in moments.items()}
    is_latest = path == get_checkpoint_path(path.parent, "latest")
    backup_path = get_checkpoint_path(path.parent, PREVIOUS_CHECKPOINT) if is_latest else None
    write_tensors(path, tensors, {"state": state.model_dump_json()}, backup_path=backup_path)


def read_state(path: Path) -> RunState:
    """Return the run state of the checkpoint `path`."""
    try:
        content = json.loads(read_tensors(path)[1]["state"])
    except (KeyError, ValueError):
        raise CVUNetError(f"{path} is damaged: it has no training state.") from None
    max_version = RunState.model_fields["format_version"].default
    check_format_version(path, content.get("format_version"), max_version)
    return RunState.model_validate(content)


def find_resumable_checkpoint(directory: Path) -> Path | None:
    """Return the first intact checkpoint of `latest` and `previous`, or None."""
    for path in (get_checkpoint_path(directory, name) for name in ("latest", PREVIOUS_CHECKPOINT)):
        with suppress(CVUNetError):
            if "state" in read_tensors(path)[1]:
                return path
    return None


def restore_checkpoint(path: Path, network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Load the weights and the optimizer state of the checkpoint `path`."""
    tensors, _ = read_tensors(path)
    network.load_state_dict(checkpoints.extract_network_weights(tensors))
    for key, value in tensors.items():
        if key.startswith(OPTIMIZER_PREFIX):
            name, _, moment = key.removeprefix(OPTIMIZER_PREFIX).rpartition(".")
            parameter = network.get_parameter(name)
            is_fused_counter = moment == "step" and optimizer.defaults.get("fused", False)
            optimizer.state[parameter][moment] = _copy_state(value, parameter, is_fused_counter)


def _copy_state(value: torch.Tensor, parameter: torch.Tensor, is_fused: bool) -> torch.Tensor:
    if value.shape == parameter.shape:
        # Fused kernels index raw memory, so a moment must have the strides of its parameter.
        return torch.empty_like(parameter).copy_(value)
    # Step counters stay on the CPU to avoid a synchronization, unless a fused kernel updates them.
    return value.to(parameter.device if value.ndim or is_fused else "cpu", copy=True)
