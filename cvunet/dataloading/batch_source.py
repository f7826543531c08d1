"""Training batches by step index: sharded by rank, prefetched, and moved to the device."""

from collections.abc import Callable, Iterator
from itertools import count, islice

import numpy as np
import torch

from cvunet.core.parallel import count_usable_cores, map_with_prefetch
from cvunet.runtime.devices import DeviceContext
from cvunet.runtime.distributed import SINGLE_PROCESS, DistributedContext

MAX_WORKER_COUNT = 12


class BatchSource:
    """Builds the batch of step `s` from the samples `s * batch_size` to `(s + 1) * batch_size - 1`.

    `get_sample` must be a pure function of the sample index. Batches then depend on neither
    `worker_count` nor the steps requested before, so a resumed run receives the same data. Each
    rank takes every `distributed.size`-th sample; the loss supports shards of unequal size.
    """

    def __init__(
        self,
        get_sample: Callable[[int], tuple[np.ndarray, ...]],
        batch_size: int,
        device_context: DeviceContext,
        distributed: DistributedContext = SINGLE_PROCESS,
        worker_count: int | None = None,
    ) -> None:
        self._get_sample, self._batch_size = get_sample, batch_size
        self._device = device_context.device
        self._shard_offsets = range(distributed.rank, batch_size, distributed.size)
        if worker_count is None:
            # On a CPU, loader threads would compete with the network for cores.
            worker_count = 0 if device_context.is_cpu else _choose_worker_count(distributed.size)
        self._worker_count = worker_count
        self._samples: Iterator[list[torch.Tensor]] = iter(())
        self._next_step: int | None = None

    def get_batch(self, step: int) -> list[torch.Tensor]:
        """Return this rank's shard of the batch of `step`, and prefetch the samples after it."""
        if step != self._next_step:
            starts = count(step * self._batch_size, self._batch_size)
            indices = (start + offset for start in starts for offset in self._shard_offsets)
            self._samples = map_with_prefetch(self._load_sample, indices, self._worker_count)
        self._next_step = None  # An exception leaves the iterator unusable.
        batch = [
            torch.stack([tensor.to(self._device, non_blocking=True) for tensor in tensors])
            for tensors in zip(*islice(self._samples, len(self._shard_offsets)), strict=True)
        ]
        self._next_step = step + 1
        return batch

    def close(self) -> None:
        """Stop the prefetch threads. A later `get_batch` starts them again."""
        self._samples, self._next_step = iter(()), None

    def _load_sample(self, index: int) -> list[torch.Tensor]:
        tensors = [torch.from_numpy(np.ascontiguousarray(each)) for each in self._get_sample(index)]
        return [each.pin_memory() for each in tensors] if self._device.type == "cuda" else tensors


def _choose_worker_count(rank_count: int) -> int:
    local_rank_count = min(rank_count, max(torch.cuda.device_count(), 1))
    return int(np.clip(count_usable_cores() // local_rank_count - 1, 1, MAX_WORKER_COUNT))
