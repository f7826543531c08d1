"""A model directory: one JSON description, and tensors for each fold. Loading it runs no code.

torch takes seconds to import, so it is imported when a network is built.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError, make_unknown_name_error
from cvunet.core.fingerprint import Fingerprint
from cvunet.core.labels import LabelSet
from cvunet.core.paths import BUNDLED_MODEL, resolve_model_path
from cvunet.core.plans import Configuration, Fold
from cvunet.core.storage import PathLike, VersionedModel
from cvunet.inference.tasks import Task, get_task

if TYPE_CHECKING:
    from torch import nn

    from cvunet.networks.trainers import Trainer

DESCRIPTION_FILE = "model.json"
CHECKPOINTS = ("best", "final", "latest")


class ModelDescription(VersionedModel):
    """The content of model.json.

    Attributes:
        vessel_model: The digest of the weights that supply a cascade's candidates.
        bright_blood_only: Whether a scan of another contrast is an error instead of a warning.
    """

    dataset: str
    trainer: str
    plans_name: str
    configuration_name: str
    channels: tuple[str, ...]
    labels: LabelSet
    configuration: Configuration
    fingerprint: Fingerprint
    vessel_model: str | None = None
    bright_blood_only: bool = False

    @property
    def task(self) -> Task:
        return get_task(self.configuration)

    @property
    def lesion_values(self) -> tuple[int, ...]:
        """The label values that a detector finds. Empty for a segmentation model."""
        return self.configuration.cascade.labels if self.configuration.cascade else ()

    def make_trainer(self) -> "Trainer":
        from cvunet.networks.trainers import find_trainer

        trainer = find_trainer(self.trainer)
        return trainer(self.configuration, len(self.channels), self.labels.class_count)


@dataclass(frozen=True)
class ModelDirectory:
    """A model's description, and access to the checkpoints of its folds."""

    path: Path
    description: ModelDescription

    @classmethod
    def open(cls, location: PathLike) -> Self:
        """Read the description in `location`, a directory or the name of a bundled model."""
        path = resolve_model_path(location)
        if not (path / DESCRIPTION_FILE).is_file():
            raise CVUNetError(
                f"{path} is not a cvunet model directory: it has no {DESCRIPTION_FILE}. Give the "
                "directory that cvunet_train wrote, which contains fold_0 or fold_all."
            )
        return cls(path, ModelDescription.load(path / DESCRIPTION_FILE))

    def __str__(self) -> str:
        is_bundled = self.path == BUNDLED_MODEL
        return "bundled (bright-blood MRA; trained on phantoms)" if is_bundled else str(self.path)

    def list_folds(self, checkpoint: str = "final") -> list[str]:
        """Return the folds that have `checkpoint`. A fold is finished once it has "final"."""
        pattern = get_checkpoint_path(get_fold_directory(Path(), "*"), checkpoint).as_posix()
        return sorted(file.parent.name.removeprefix("fold_") for file in self.path.glob(pattern))

    def find_weights(
        self, folds: Sequence[Fold] | None = None, checkpoint: str | None = None
    ) -> dict[str, Path]:
        """Return checkpoint files by fold. The default is the best one of every finished fold.

        Raises:
            CVUNetError: If one of `folds`, or every fold, lacks `checkpoint`.
        """
        if checkpoint:
            checkpoint = Path(checkpoint).stem.removeprefix("checkpoint_")
            if checkpoint not in CHECKPOINTS:
                raise make_unknown_name_error("checkpoint", checkpoint, CHECKPOINTS)
        available, hint = self.list_folds(checkpoint or "final"), ""
        if unfinished := sorted(set(self.list_folds("latest")) - set(available)):
            hint = f" Fold {', '.join(unfinished)} is unfinished: continue it with cvunet_train --c"
            hint += "." if self.description.task.is_staged else ", or use it with -chk latest."
        requested = list(dict.fromkeys(map(str, folds))) if folds else available
        missing = ", ".join(fold for fold in requested if fold not in available)
        if missing or not requested:
            raise CVUNetError(
                f"{self.path} has no {checkpoint or 'finished'} weights"
                f"{f' for fold {missing}' if missing else ''}. Available folds: "
                f"{', '.join(available) or 'none'}.{hint}"
            )
        if unfinished and not folds:
            log.warning("Using only fold %s.%s", ", ".join(requested), hint)
        defaults = dict.fromkeys(self.list_folds("best"), "best")
        return {
            fold: get_checkpoint_path(
                get_fold_directory(self.path, fold), checkpoint or defaults.get(fold, "final")
            )
            for fold in requested
        }

    def load_network(self, weights: Path) -> "nn.Module":
        """Build the network and load the file `weights`, leaving torch's RNG state unchanged."""
        import torch

        from cvunet.runtime.checkpoints import extract_network_weights, read_tensors

        with torch.random.fork_rng(devices=[]):
            network = self.description.make_trainer().build_network()
        try:
            network.load_state_dict(extract_network_weights(read_tensors(weights)[0]))
        except RuntimeError as error:
            raise CVUNetError(
                f"{weights} does not match the network in {DESCRIPTION_FILE}. Copy the whole model "
                "directory again."
            ) from error
        return network


def get_fold_directory(model: Path, fold: Fold) -> Path:
    return model / f"fold_{fold}"


def get_checkpoint_path(fold_directory: Path, checkpoint: str) -> Path:
    return fold_directory / f"checkpoint_{checkpoint}.safetensors"
