"""The context shared by the tasks and stages of one fold's training."""

from dataclasses import dataclass
from pathlib import Path

from cvunet.inference.model_directory import ModelDescription
from cvunet.runtime.devices import DeviceContext
from cvunet.runtime.distributed import DistributedContext
from cvunet.training.state import RunState


@dataclass(frozen=True)
class RunContext:
    """The run of one fold `directory`. `start_time` is its start on the monotonic clock."""

    description: ModelDescription
    state: RunState
    directory: Path
    device_context: DeviceContext
    distributed: DistributedContext
    workers: int | None
    start_time: float
