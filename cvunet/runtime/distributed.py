"""The process group that trains one network. A single process is a group of size 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from cvunet.core.errors import CVUNetError
from cvunet.runtime.devices import DeviceContext
from cvunet.runtime.launch import FILE_STORE_VARIABLE

# Long, because ranks wait for each other in validation. A rank's exit fails its peers immediately.
PROCESS_GROUP_TIMEOUT = timedelta(hours=24)


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and its collectives.

    `control_group` uses gloo, so exchanging Python values does not synchronize a GPU.
    """

    rank: int = 0
    size: int = 1
    control_group: Any = None

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def barrier(self) -> None:
        """Block until every rank has called this method."""
        if self.size > 1:
            dist.barrier(group=self.control_group)

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return the `value` of every rank, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control_group)
        return values

    def all_reduce_max(self, value: float) -> float:
        """Return the maximum of `value` over all ranks."""
        if self.size == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.control_group)
        return tensor.item()

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum `tensor` over all ranks. The gradient is scaled so that DDP's mean becomes a sum."""
        if self.size == 1:
            return tensor
        total = tensor.detach().clone()
        dist.all_reduce(total)
        return total + self.size * (tensor - tensor.detach())

    def wrap_network(self, network: nn.Module, device_context: DeviceContext) -> nn.Module:
        """Wrap `network` in DDP if there are several ranks.

        `static_graph` lets DDP skip parameters that no output depends on, as UNETR has.
        """
        if self.size == 1:
            return network
        for parameter in network.parameters():
            if parameter.requires_grad and 1 in parameter.shape:
                parameter.register_hook(partial(_match_strides, parameter))
        device_ids = [device_context.device] if device_context.is_cuda else None
        return DistributedDataParallel(network, device_ids, static_graph=True)

    def broadcast_buffers(self, network: nn.Module) -> None:
        """Copy rank 0's buffers to all ranks, whose batch-norm statistics otherwise differ."""
        if self.size > 1:
            for buffer in network.buffers():
                dist.broadcast(buffer, src=0)


SINGLE_PROCESS = DistributedContext()


def _match_strides(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Give `gradient` the strides of `parameter`. DDP warns even if only a size-1 axis differs."""
    return gradient.new_empty_strided(parameter.shape, parameter.stride()).copy_(gradient)


@contextmanager
def init_distributed(device_context: DeviceContext) -> Iterator[DistributedContext]:
    """Join the process group that the launcher's environment variables describe, if any."""
    if device_context.is_cuda:
        torch.cuda.set_device(device_context.device)
    if (size := int(os.environ.get("WORLD_SIZE", 1))) == 1:
        yield SINGLE_PROCESS
        return
    backend = "nccl" if device_context.is_cuda and dist.is_nccl_available() else "gloo"
    rank, path = int(os.environ["RANK"]), os.environ.get(FILE_STORE_VARIABLE)
    store = dist.FileStore(path, size) if path else None
    dist.init_process_group(backend, None, PROCESS_GROUP_TIMEOUT, size, rank, store)
    control_group = dist.new_group(backend="gloo", timeout=PROCESS_GROUP_TIMEOUT)
    try:
        yield DistributedContext(rank, size, control_group)
    except RuntimeError as error:
        # gloo reports a closed connection as a plain RuntimeError, so only the text identifies it.
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise CVUNetError(f"Rank {rank} lost a peer connection; see that rank's error.") from error
    # Skipped after an exception: NCCL would deadlock with ranks that are inside a collective.
    dist.destroy_process_group()
