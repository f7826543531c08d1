"""Checksummed safetensors files, which store tensors and text and cannot execute code."""

import os
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from cvunet.core.errors import CVUNetError
from cvunet.core.storage import compute_digest, write_atomically

NETWORK_PREFIX = "network."
_CHECKSUM_KEY = "cvunet_crc32"


def export_network_tensors(network: nn.Module) -> dict[str, torch.Tensor]:
    """Return the `state_dict` of `network` with checkpoint keys."""
    return {NETWORK_PREFIX + name: tensor for name, tensor in network.state_dict().items()}


def extract_network_weights(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the network's `state_dict` from the `tensors` of a checkpoint."""
    names = (name for name in tensors if name.startswith(NETWORK_PREFIX))
    return {name.removeprefix(NETWORK_PREFIX): tensors[name] for name in names}


def write_tensors(
    path: Path,
    tensors: dict[str, torch.Tensor],
    metadata: dict[str, str] | None = None,
    *,
    backup_path: Path | None = None,
) -> None:
    """Write `tensors` and `metadata` to `path` atomically, with a checksum.

    `backup_path` receives the replaced file, or a copy of the new one if `path` did not exist.
    """
    metadata = metadata or {}
    cpu_tensors = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    content = save(
        cpu_tensors, {**metadata, _CHECKSUM_KEY: _compute_checksum(cpu_tensors, metadata)}
    )
    for target in [backup_path, path] if backup_path and not path.is_file() else [path]:
        with write_atomically(target) as partial_path:
            with partial_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if backup_path and path.is_file():
                path.replace(backup_path)


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return the tensors and metadata of `path`, and verify its checksum if cvunet wrote one."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            metadata = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise CVUNetError(
            f"{path} is damaged or is not a safetensors file ({error}). Copy it again; pickled "
            "objects are never loaded."
        ) from error
    stored_checksum = metadata.pop(_CHECKSUM_KEY, None)
    if stored_checksum and stored_checksum != _compute_checksum(tensors, metadata):
        raise CVUNetError(f"{path} is damaged: its checksum does not match. Copy it again.")
    return tensors, metadata


def _compute_checksum(tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> str:
    checksum = zlib.crc32(compute_digest(sorted(tensors), metadata).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
