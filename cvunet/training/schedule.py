"""The budget of a run, in steps or in time, and the learning rate schedule."""

import time
from collections.abc import Callable

from cvunet.core.plans import Schedule
from cvunet.runtime.distributed import DistributedContext
from cvunet.training.state import RunState

# Under a time limit, intermediate validations may use this fraction of the elapsed time.
MAX_VALIDATION_FRACTION = 0.15
# The minimum fraction of a time limit for training, regardless of the final validation's cost.
MIN_TRAINING_FRACTION = 0.5
FINALIZATION_SECONDS = 3.0
# A forward pass costs about a third of a step; writing and scoring the masks adds to that.
VALIDATION_COST_PER_VOXEL = 0.45


def compute_learning_rate_factor(progress: float, schedule: Schedule) -> float:
    """Return the learning rate multiplier at `progress` in [0, 1]: linear warm-up, then decay."""
    if progress < schedule.warmup_share:
        return max(progress / schedule.warmup_share, 0.01)
    if schedule.decay == "none":
        return 1.0
    return max(1 - progress, 0.0) / (1 - schedule.warmup_share)


class TrainingBudget:
    """Tracks progress toward `state.epochs` or `state.minutes`.

    The clock is synchronized at every step, so all ranks make the same decisions.
    `validation_steps` is the size of one validation in training batches.
    """

    def __init__(
        self,
        state: RunState,
        steps_per_epoch: int,
        validation_steps: float,
        distributed: DistributedContext,
        start_time: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._state, self._distributed, self._clock = state, distributed, clock
        self._validation_steps = validation_steps
        self._origin = start_time - state.seconds
        self._first_step_time = 0.0 if state.step else None
        self._step_times: list[float] = []
        self.total_steps = state.epochs * steps_per_epoch if state.epochs else None
        self.update_clock()

    def update_clock(self) -> float:
        """Store the elapsed time in the state, and return the seconds since the last update."""
        previous, now = self._state.seconds, self._clock() - self._origin
        self._state.seconds = self._distributed.all_reduce_max(now)
        return self._state.seconds - previous

    def count_step(self) -> None:
        """Increment the state's step and record its duration."""
        if self._first_step_time is None:
            self._first_step_time = self._state.seconds
        self._state.step += 1
        self._step_times = [*self._step_times[-19:], self.update_clock()]

    @property
    def step_seconds(self) -> float:
        """The lower median of recent step durations, which excludes slow autotuning steps."""
        times = sorted(self._step_times)
        return times[(len(times) - 1) // 2] if times else 0.0

    @property
    def validation_seconds(self) -> float:
        """The estimated duration of the next validation."""
        if self._state.validation_seconds:
            return 1.15 * self._state.validation_seconds[-1]
        return VALIDATION_COST_PER_VOXEL * self._validation_steps * self.step_seconds

    @property
    def progress(self) -> float:
        """The fraction of the budget that is used at the midpoint of the next step."""
        if self.total_steps:
            return (self._state.step + 0.5) / self.total_steps
        start = self._state.seconds if self._first_step_time is None else self._first_step_time
        elapsed = self._state.seconds + self.step_seconds / 2 - start
        return min(elapsed / max(self._deadline - start, 1e-9), 1.0)

    @property
    def is_finished(self) -> bool:
        if self.total_steps:
            return self._state.step >= self.total_steps
        return self._state.step > 0 and self._state.seconds + self.step_seconds > self._deadline

    @property
    def remaining_seconds(self) -> float:
        if self.total_steps:
            step_count = self.total_steps - self._state.step
            return step_count * self.step_seconds + self.validation_seconds
        return max(self._deadline - self._state.seconds, 0) + self.validation_seconds

    @property
    def has_time_for_validation(self) -> bool:
        if self.total_steps:
            return True
        total_seconds = sum(self._state.validation_seconds) + self.validation_seconds
        fits_deadline = self._state.seconds + 2 * self.validation_seconds < self._deadline
        return fits_deadline and total_seconds <= MAX_VALIDATION_FRACTION * self._state.seconds

    @property
    def _deadline(self) -> float:
        limit = 60 * (self._state.minutes or 0)
        reserved = self.validation_seconds + FINALIZATION_SECONDS
        return max(limit - reserved, MIN_TRAINING_FRACTION * limit)
