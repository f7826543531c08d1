"""The training loop of every trainer. A task supplies the network, the samples and the loss."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from cvunet.core.console import create_progress_bar, format_count, format_duration, log
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import ceil_divide
from cvunet.core.interrupts import Interrupt, defer_signals, raise_on_signal
from cvunet.core.plans import Optimizer, Schedule
from cvunet.dataloading.batch_source import BatchSource
from cvunet.inference.model_directory import get_checkpoint_path
from cvunet.networks.trainers import Trainer
from cvunet.runtime.devices import DeviceContext
from cvunet.runtime.distributed import DistributedContext
from cvunet.training import state as checkpoints
from cvunet.training.optimizers import make_optimizer
from cvunet.training.progress_files import draw_progress, write_log
from cvunet.training.schedule import TrainingBudget, compute_learning_rate_factor
from cvunet.training.state import EpochRecord, RunState

MAX_GRADIENT_NORM = 12.0
# Reading a loss synchronizes the GPU, so GPU losses are read once in this many steps.
GPU_LOSS_READ_INTERVAL = 25
CHECKPOINT_INTERVAL_SECONDS = 300
PLOT_INTERVAL_SECONDS = 120


class TrainingTask(Protocol):
    """A network with its training samples and loss."""

    network: nn.Module

    def get_sample(self, index: int) -> tuple[np.ndarray, ...]:
        """Return the network input of sample `index`, followed by its targets."""

    def compute_loss(self, output: Any, *targets: torch.Tensor) -> torch.Tensor: ...


class Validation(Protocol):
    """Scores the task's network at the end of an epoch."""

    def estimate_validation_samples(self) -> float:
        """Return this rank's validation workload in training samples, or 0 if it has no cases."""

    def validate(self) -> float | None:
        """Return the score (higher is better), or None if no case can be scored."""

    def finalize_validation(self, keep: bool) -> None:
        """Keep or delete the files of the last validation. Only rank 0 calls this."""


@dataclass(frozen=True)
class LoopSettings:
    """The settings of the plans, with the trainer's defaults filled in."""

    schedule: Schedule
    optimizer: Optimizer
    learning_rate: float
    steps_per_epoch: int
    batch_size: int
    worker_count: int | None = None

    @classmethod
    def from_trainer(
        cls, trainer: Trainer, case_count: int, distributed: DistributedContext, workers: int | None
    ) -> Self:
        """Resolve the settings. The batch size is raised to one sample per rank if necessary."""
        schedule = trainer.configuration.schedule
        batch_size = max(trainer.configuration.batch_size, distributed.size)
        optimizer = schedule.optimizer or trainer.optimizer
        learning_rate = schedule.learning_rate or trainer.learning_rate
        steps_per_epoch = schedule.steps_per_epoch or ceil_divide(case_count, batch_size)
        return cls(schedule, optimizer, learning_rate, steps_per_epoch, batch_size, workers)


class TrainingLoop:
    """Trains `task` from `state`, which it updates, and writes checkpoints to `directory`."""

    def __init__(
        self,
        task: TrainingTask,
        settings: LoopSettings,
        state: RunState,
        directory: Path,
        device_context: DeviceContext,
        distributed: DistributedContext,
        validation: Validation | None = None,
    ) -> None:
        self._task, self._settings, self._state, self._directory = task, settings, state, directory
        self._device, self._distributed, self._validation = device_context, distributed, validation
        self._parameters = [each for each in task.network.parameters() if each.requires_grad]
        weight_decay = settings.schedule.weight_decay
        self._optimizer = make_optimizer(settings.optimizer, self._parameters, weight_decay)
        is_float16 = device_context.dtype == torch.float16
        self._scaler = torch.GradScaler(device_context.device.type, enabled=is_float16)
        if state.step:
            path = checkpoints.find_resumable_checkpoint(directory)
            assert path
            checkpoints.restore_checkpoint(path, task.network, self._optimizer)
        if state.loss_scaler:
            self._scaler.load_state_dict(state.loss_scaler)
        self._pending_losses: list[torch.Tensor] = []
        self._last_save_time = self._last_plot_time = self._epoch_start_time = state.seconds
        self._signals: list[int] = []
        self._data_wait_seconds = 0.0
        local_samples = validation.estimate_validation_samples() if validation else 0
        self._validation_samples = distributed.all_reduce_max(local_samples)

    def run(self, start_time: float) -> None:
        """Train until the budget is used. `start_time` is the run's start in monotonic time."""
        settings, state = self._settings, self._state
        device, distributed = self._device, self._distributed
        batch_size, steps_per_epoch = settings.batch_size, settings.steps_per_epoch
        validation_steps = self._validation_samples / ceil_divide(batch_size, distributed.size)
        network = distributed.wrap_network(self._task.network.train(), device)
        forward, get_sample = device.compile_network(network), self._task.get_sample
        batches = BatchSource(get_sample, batch_size, device, distributed, settings.worker_count)
        budget = TrainingBudget(state, steps_per_epoch, validation_steps, distributed, start_time)
        estimate_step = state.step + (1 if device.is_cpu else 20)
        bar_format = "{desc}: {percentage:3.0f}%|{bar}| {unit}"
        bar = create_progress_bar(None, "Training", total=1.0, unit="", bar_format=bar_format)
        is_finished = budget.is_finished
        with bar, closing(batches), defer_signals() as self._signals:
            # The run may have been interrupted between an epoch's last step and its validation.
            if state.epoch_losses and (state.step % steps_per_epoch == 0 or is_finished):
                self._end_epoch(budget, is_finished)
            while not is_finished:
                request_time = time.monotonic()
                batch = batches.get_batch(state.step)
                self._data_wait_seconds += time.monotonic() - request_time
                with device.enable_cudnn_benchmark():
                    self._take_step(forward, batch, budget.progress)
                budget.count_step()
                is_finished = budget.is_finished
                self._stop_on_signal()
                if state.step == estimate_step:
                    self._log_time_estimate(budget)
                if state.step % steps_per_epoch == 0 or is_finished:
                    self._end_epoch(budget, is_finished)
                elif state.seconds - self._last_save_time > CHECKPOINT_INTERVAL_SECONDS:
                    self._save_latest_checkpoint()
                self._update_progress_bar(bar, budget, is_finished)
        if distributed.is_main_process:
            write_log(self._directory, state.history)
            draw_progress(self._directory, state.history)
        self._save_checkpoint("final")

    def _stop_on_signal(self) -> None:
        """Save a checkpoint and raise `Interrupt` on all ranks if any rank received a signal.

        Call this between steps.
        """
        if signal_number := int(self._distributed.all_reduce_max(max(self._signals, default=0))):
            self._save_latest_checkpoint()
            self._distributed.barrier()
            interrupt = Interrupt(signal_number)
            interrupt.add_note(f"Step {self._state.step} is saved; run the same command to resume.")
            raise interrupt

    def _take_step(self, forward: Callable, batch: list[torch.Tensor], progress: float) -> None:
        factor = compute_learning_rate_factor(progress, self._settings.schedule)
        self._state.learning_rate = self._settings.learning_rate * factor
        self._optimizer.param_groups[0]["lr"] = self._state.learning_rate
        # Seeding every step makes dropout reproducible across a resume.
        seed_torch(self._device, self._state.seed, self._state.step, self._distributed.rank)
        with self._device.autocast():
            output = forward(batch[0])
        loss = self._task.compute_loss(output, *batch[1:])
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self._pending_losses.append(loss.detach())
        if self._device.is_cpu or len(self._pending_losses) >= GPU_LOSS_READ_INTERVAL:
            self._read_losses()

    def _read_losses(self) -> None:
        losses = torch.stack(self._pending_losses).tolist() if self._pending_losses else []
        self._pending_losses.clear()
        if not all(map(math.isfinite, losses)):
            raise self._make_divergence_error("The loss")
        self._state.epoch_losses += losses

    def _make_divergence_error(self, subject: str) -> CVUNetError:
        """Distinguish non-finite inputs from diverged weights by reloading the recent batches."""
        device, step, get_sample = self._device, self._state.step, self._task.get_sample
        # Load the full batches, so that every rank reports the same cause.
        batches = BatchSource(get_sample, self._settings.batch_size, device, worker_count=0)
        steps = range(step if device.is_cpu else max(step - GPU_LOSS_READ_INTERVAL, 0), step + 1)
        cause = "a patch contains NaN or infinity. Delete the dataset's cache directory and rerun"
        if all(batches.get_batch(each)[0].isfinite().all() for each in steps):
            cause = (
                "the inputs are finite, so the weights diverged at a learning rate of "
                f"{self._state.learning_rate:.3g} on {device}. Lower learning_rate in the plans, "
                "or use --float32"
            )
        return CVUNetError(
            f"{subject} is not finite at step {step + 1}: {cause}. No checkpoint was overwritten."
        )

    def _end_epoch(self, budget: TrainingBudget, is_finished: bool) -> None:
        """Validate if that is due, record the epoch and save the latest checkpoint."""
        state = self._state
        self._check_finite()
        epoch = ceil_divide(state.step, self._settings.steps_per_epoch)
        wait_fraction = self._data_wait_seconds / max(state.seconds - self._epoch_start_time, 1e-9)
        is_scheduled = epoch % self._settings.schedule.validate_every_epochs == 0
        is_due = is_finished or (is_scheduled and budget.has_time_for_validation)
        score = self._run_validation(budget) if is_due and self._validation_samples else None
        record = EpochRecord(
            epoch=epoch,
            step=state.step,
            seconds=round(state.seconds, 1),
            learning_rate=state.learning_rate,
            loss=float(np.mean(state.epoch_losses)),
            validation_dice=score,
            data_wait_share=round(wait_fraction, 3),
        )
        state.history.append(record)
        state.epoch_losses = []
        self._save_latest_checkpoint()
        if self._distributed.is_main_process:
            write_log(self._directory, state.history)
            if state.seconds - self._last_plot_time > PLOT_INTERVAL_SECONDS and not is_finished:
                draw_progress(self._directory, state.history)
                self._last_plot_time = state.seconds
        budget.update_clock()
        self._data_wait_seconds, self._epoch_start_time = 0.0, state.seconds

    def _check_finite(self) -> None:
        """Raise `CVUNetError` if a pending loss or a weight is NaN or infinite."""
        self._read_losses()
        if not nn.utils.get_total_norm(self._parameters).isfinite():
            raise self._make_divergence_error("A weight")

    def _run_validation(self, budget: TrainingBudget) -> float | None:
        """Return the validation score, and save the best checkpoint if the score has improved."""
        state, step = self._state, self._state.step
        assert self._validation
        self._distributed.broadcast_buffers(self._task.network)
        # Validation may exceed a job scheduler's kill timeout, so a signal aborts it immediately.
        self._save_latest_checkpoint()
        self._stop_on_signal()
        with raise_on_signal():
            score = self._validation.validate()
        # Until a score is above 0, the latest weights count as the best.
        is_best = not state.best_score or (score or 0) > state.best_score
        if self._distributed.is_main_process:
            self._validation.finalize_validation(keep=is_best)
        if is_best:
            state.best_score = score
            self._save_checkpoint("best")
        state.validation_seconds.append(budget.update_clock())
        if score is None:
            log.warning("Step %d: Dice is undefined, because no validation case has a label.", step)
        else:
            log.info("Step %d: validation Dice %.4f%s", step, score, " (best)" * is_best)
        return score

    def _save_latest_checkpoint(self) -> None:
        self._check_finite()
        self._last_save_time = self._state.seconds
        self._state.loss_scaler = self._scaler.state_dict()
        self._save_checkpoint("latest", self._optimizer)

    def _save_checkpoint(self, name: str, optimizer: torch.optim.Optimizer | None = None) -> None:
        if self._distributed.is_main_process:
            path = get_checkpoint_path(self._directory, name)
            checkpoints.save_checkpoint(path, self._state, self._task.network, optimizer)

    def _log_time_estimate(self, budget: TrainingBudget) -> None:
        prefix = "training will end in"
        if budget.total_steps:
            step_count = budget.total_steps - self._state.step
            prefix = f"{format_count(step_count, 'more step')} will take up to"
        step_time, remaining = map(format_duration, (budget.step_seconds, budget.remaining_seconds))
        log.info("A step took %s: %s %s.", step_time, prefix, remaining)

    def _update_progress_bar(self, bar: tqdm, budget: TrainingBudget, is_finished: bool) -> None:
        state = self._state
        losses = state.epoch_losses[-20:] or [record.loss for record in state.history[-1:]]
        remaining = tqdm.format_interval(0 if is_finished else budget.remaining_seconds)
        bar.unit = f"{remaining} left, step {state.step}"
        bar.unit += f", loss {np.mean(losses):.3f}" if losses else ""
        bar.update(max((1.0 if is_finished else min(budget.progress, 1.0)) - bar.n, 0))


def seed_torch(device_context: DeviceContext, *keys: int) -> None:
    """Seed torch's CPU and device generators with a hash of `keys`."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if not device_context.is_cpu:
        torch.get_device_module(device_context.device).manual_seed(seed)
