"""The rules that decide whether a fold starts from step 0, resumes, or is finished."""

from dataclasses import dataclass
from pathlib import Path

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.core.paths import resolve_model_path
from cvunet.core.storage import PathLike, compute_file_digest
from cvunet.inference.model_directory import ModelDescription, get_checkpoint_path
from cvunet.training.loop import LoopSettings
from cvunet.training.pretrained import find_pretrained
from cvunet.training.run_directory import read_last_state
from cvunet.training.state import RunState, find_resumable_checkpoint, read_state

_RESTART_ADVICE = "Restart with --overwrite, or choose another -o."


@dataclass(frozen=True)
class RunOptions:
    """The arguments of `train` that determine the initial state of a run, validated."""

    epochs: int | None
    minutes: float | None
    seed: int | None
    resume: bool
    overwrite: bool
    pretrained_weights: PathLike | None

    def __post_init__(self) -> None:
        if self.epochs is not None and self.minutes is not None:
            raise CVUNetError("Specify `epochs` or `minutes`, not both.")
        for name, value in ("epochs", self.epochs), ("minutes", self.minutes):
            if value is not None and not 0 < value < float("inf"):
                raise CVUNetError(f"`{name}` must be finite and above 0, got {value}.")
        if (self.seed or 0) < 0:
            raise CVUNetError(f"`seed` must be at least 0, got {self.seed}.")
        if self.resume and self.overwrite:
            raise CVUNetError("Specify `resume` (--c) or `overwrite`, not both.")


def make_existing_model_error(directory: Path) -> CVUNetError:
    """Return the error for a fold `directory` that requires `resume` or `overwrite`."""
    return CVUNetError(f"{directory} contains a trained model. Use --c, --overwrite or another -o.")


def resolve_start(
    directory: Path,
    options: RunOptions,
    description: ModelDescription,
    settings: LoopSettings,
    data_digest: str,
) -> tuple[RunState | None, Path | None, bool]:
    """Decide how the run in the fold `directory` starts.

    Returns:
        The state to train from (None if the fold is finished), the pretrained weights to load, and
        whether the state comes from a checkpoint.
    """
    stored = None if options.overwrite else read_last_state(directory)
    default_seed, weights = 0, None
    if stored and options.resume:
        default_seed = stored.seed
    elif source := options.pretrained_weights:
        fold = directory.name.removeprefix("fold_")
        weights = find_pretrained(resolve_model_path(source), description, fold)
    requested = RunState(
        seed=default_seed if options.seed is None else options.seed,
        epochs=None if options.minutes else options.epochs or settings.schedule.epochs,
        minutes=options.minutes,
        batch_size=settings.batch_size,
        data_digest=data_digest,
        pretrained_digest=compute_file_digest(weights) if weights else None,
    )
    if stored:
        is_staged = description.task.is_staged
        return _resume_state(directory, stored, requested, options, is_staged), weights, True
    if options.resume:
        log.warning("%s has no checkpoint to resume; training starts from step 0.", directory)
    return requested, weights, False


def _resume_state(
    directory: Path, stored: RunState, requested: RunState, options: RunOptions, is_staged: bool
) -> RunState | None:
    """Return the state to resume from, or None if the fold in `directory` is finished.

    Raise `CVUNetError` if `requested` is incompatible with `stored`. Without `options.resume`, the
    seed, the budget and the pretrained weights must all be unchanged. If the task `is_staged`, its
    budget cannot change at all.
    """
    keys = {"seed", "epochs", "minutes", "pretrained_digest"}
    if not options.resume and stored.model_dump(include=keys) != requested.model_dump(include=keys):
        raise make_existing_model_error(directory)
    if stored.data_digest != requested.data_digest:
        raise CVUNetError(f"The cases of {directory} have changed. {_RESTART_ADVICE}")
    if stored.seed != requested.seed:
        raise CVUNetError(f"{directory} requires --seed {stored.seed}, got {requested.seed}.")
    has_new_budget = (options.epochs or options.minutes) and stored.budget != requested.budget
    if has_new_budget and is_staged:
        raise CVUNetError(
            f"{directory} was started with {stored.budget}, which is already divided among its "
            f"stages. {_RESTART_ADVICE}"
        )
    if get_checkpoint_path(directory, "final").is_file() and not has_new_budget:
        return None
    if not (checkpoint := find_resumable_checkpoint(directory)):
        raise CVUNetError(f"{directory} has no latest checkpoint to resume. {_RESTART_ADVICE}")
    state = read_state(checkpoint)
    if state.batch_size != requested.batch_size:
        raise CVUNetError(
            f"{directory} was started with a batch of {state.batch_size}, but this process count "
            f"gives {requested.batch_size}. Resume with the original number of processes."
        )
    if has_new_budget:
        log.info("The budget has changed; the learning rate now follows the new schedule.")
        state.epochs, state.minutes = requested.epochs, requested.minutes
    return state
