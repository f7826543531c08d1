"""Locking and initializing a fold directory without damaging earlier training results."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.core.storage import remove_partial_files, remove_path
from cvunet.inference import model_directory
from cvunet.inference.model_directory import ModelDescription, get_checkpoint_path
from cvunet.training.state import (
    PREVIOUS_CHECKPOINT,
    RunState,
    find_resumable_checkpoint,
    read_state,
)

# Nonzero, because another fold's process may hold the lock briefly in `_is_in_use`.
LOCK_TIMEOUT_SECONDS = 1.0


def lock_fold(directory: Path, timeout: float = LOCK_TIMEOUT_SECONDS) -> AbstractContextManager:
    """Acquire the lock of a fold `directory`, and return a context manager that releases it."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(directory.with_name(f".{directory.name}.lock")).acquire(timeout=timeout)
    except Timeout:
        raise CVUNetError(f"Another process is training {directory}. Wait, or use -o.") from None


def _is_in_use(directory: Path) -> bool:
    """Return whether the fold `directory` has a checkpoint or is being trained."""
    names = (*model_directory.CHECKPOINTS, PREVIOUS_CHECKPOINT)
    if any(get_checkpoint_path(directory, name).is_file() for name in names):
        return True
    try:
        with lock_fold(directory, timeout=0):
            return False
    except CVUNetError:
        return True


def initialize_fold(directory: Path, description: ModelDescription, *, keep_weights: bool) -> None:
    """Write `description` and clear the fold `directory`, or prepare it for resuming.

    All folds of a model have one description, so it is replaced only if no fold depends on it.
    """
    model, path = directory.parent, directory.with_name(model_directory.DESCRIPTION_FILE)
    with FileLock(model / ".model.lock"):
        if not path.is_file() and any(model.glob("fold_*/*")):
            raise CVUNetError(f"{model} contains folds that are not cvunet's. Choose another -o.")
        others = (other for other in sorted(model.glob("fold_*")) if other != directory)
        dependents = [directory] * keep_weights + list(filter(_is_in_use, others))
        if not path.is_file() or not dependents:
            remove_path(directory)
            description.save(path)
        elif changed := _list_changed_settings(ModelDescription.load(path), description):
            raise CVUNetError(
                f"{', '.join(fold.name for fold in dependents)} in {model} was trained with other "
                f"settings ({', '.join(changed)}). Restore those plans, choose another -o, or "
                "delete that directory."
            )
        remove_path(get_checkpoint_path(directory, "final") if keep_weights else directory)
        directory.mkdir(exist_ok=True)
    remove_partial_files(model, [directory.name])
    for stage_directory in [directory, *filter(Path.is_dir, directory.iterdir())]:
        remove_partial_files(stage_directory)
        latest = get_checkpoint_path(stage_directory, "latest")
        if latest.is_file() and find_resumable_checkpoint(stage_directory) != latest:
            log.warning("%s is damaged; training resumes from the checkpoint before it.", latest)
            remove_path(latest)


def _list_changed_settings(stored: ModelDescription, requested: ModelDescription) -> list[str]:
    def get_settings(description: ModelDescription) -> dict[str, Any]:
        settings = description.model_dump(include={"trainer", "channels", "labels", "vessel_model"})
        return settings | description.configuration.model_dump(exclude={"reasons"})

    stored_settings = get_settings(stored)
    return [key for key, value in get_settings(requested).items() if stored_settings[key] != value]


def read_last_state(directory: Path) -> RunState | None:
    """Return the state of the most recent checkpoint in `directory`, or None if it has none."""
    final, *others = (get_checkpoint_path(directory, name) for name in ("final", "latest", "best"))
    # A damaged latest checkpoint without a backup is read too, so that its error is raised.
    paths = [final] if final.is_file() else [find_resumable_checkpoint(directory), *others]
    return next((read_state(path) for path in paths if path and path.is_file()), None)
