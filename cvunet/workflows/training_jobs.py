"""The resolved inputs of `train`, with one job class per task."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from cvunet.core.errors import CVUNetError
from cvunet.core.plans import Fold, Plans
from cvunet.core.storage import PathLike, compute_digest
from cvunet.datasets.cache import ensure_cache
from cvunet.datasets.dataset import DatasetName
from cvunet.datasets.folds import get_fold_cases, split_cutoff_cases
from cvunet.datasets.workspace import Workspace, get_plans_name
from cvunet.inference.detection.vessel_model import VesselModel
from cvunet.inference.model_directory import ModelDescription
from cvunet.inference.tasks import DETECTION, SEGMENTATION, get_task
from cvunet.networks.trainers import AneurysmCascadeTrainer, find_trainer
from cvunet.planning.fingerprinting import extract_fingerprint
from cvunet.runtime.devices import DeviceContext
from cvunet.training.cascade.candidate_source import prepare_candidates
from cvunet.training.cascade.stages import CascadeTraining
from cvunet.training.fitting import fit_configuration
from cvunet.training.loop import LoopSettings, TrainingLoop
from cvunet.training.run import RunContext
from cvunet.training.segmentation_task import SegmentationTask
from cvunet.workflows.cascade_report import write_cascade_report


@dataclass
class TrainingJob:
    """One segmentation fold. Call `load_cases` before `describe_model` and `train_network`."""

    workspace: Workspace
    plans: Plans
    plans_name: str
    configuration_name: str
    trainer_name: str
    fold: Fold
    vessel_model: VesselModel | None = None

    def __post_init__(self) -> None:
        configuration = self.plans.get_configuration(self.configuration_name)
        channel_count, class_count = len(self.plans.channels), self.plans.labels.class_count
        self._trainer = find_trainer(self.trainer_name)(configuration, channel_count, class_count)
        self.training_cases, self.validation_cases = get_fold_cases(self.workspace, self.fold)

    def load_vessel_model(self, location: PathLike, device_context: DeviceContext) -> None:
        """Load the model that provides candidates. Raise `CVUNetError` if the task has none."""
        name = self.configuration_name
        raise CVUNetError(f"`vessel_model` requires a cascade configuration, got '{name}'.")

    def load_cases(self, workers: int | None) -> None:
        """Fingerprint the dataset and preprocess the fold's cases, unless they are cached."""
        self._fingerprint = extract_fingerprint(self.workspace, workers)
        self._cases = self._preprocess_cases(workers)

    def _preprocess_cases(self, workers: int | None) -> list[Any]:
        """Return the training cases followed by the validation cases, as the task needs them."""
        cases = self.training_cases + self.validation_cases
        preprocessing = self._trainer.configuration.preprocessing
        return ensure_cache(self.workspace, cases, preprocessing, workers)

    def describe_model(self) -> ModelDescription:
        """Return the content of `model.json`, with the configuration fitted to the trainer."""
        return ModelDescription(
            dataset=self.workspace.dataset.name,
            trainer=self.trainer_name,
            plans_name=self.plans_name,
            configuration_name=self.configuration_name,
            channels=self.plans.channels,
            labels=self.plans.labels,
            configuration=fit_configuration(self._trainer),
            fingerprint=self._fingerprint,
            vessel_model=self.vessel_model and self.vessel_model.digest,
        )

    def compute_data_digest(self) -> str:
        """Return a digest of the cases' contents and of their split."""
        splits = self.training_cases, self.validation_cases
        return compute_digest([[case.digest for case in cases] for cases in splits])

    def train_network(self, run: RunContext, network: Any, settings: LoopSettings) -> None:
        """Train and validate `network`, and write its checkpoints to `run.directory`."""
        count = len(self.training_cases)
        task = SegmentationTask(run, network, self._cases[:count], self._cases[count:])
        context = run.state, run.directory, run.device_context, run.distributed
        TrainingLoop(task, settings, *context, validation=task).run(run.start_time)


class DetectionJob(TrainingJob):
    """One fold of the aneurysm cascade. Fold `all` holds out cases to choose the cutoff."""

    def load_vessel_model(self, location: PathLike, device_context: DeviceContext) -> None:
        self.vessel_model = VesselModel(location, len(self.plans.channels), device_context)

    def _preprocess_cases(self, workers: int | None) -> list[Any]:
        if self.fold == "all" and (cascade := self._trainer.configuration.cascade):
            self.training_cases, self.validation_cases = split_cutoff_cases(self.workspace, cascade)
        cases, labels = super()._preprocess_cases(workers), self.plans.labels
        return prepare_candidates(cases, self._trainer, labels, self.vessel_model, workers)

    def train_network(self, run: RunContext, network: Any, settings: LoopSettings) -> None:
        count = len(self.training_cases)
        write_report = partial(write_cascade_report, run, self._cases[count:])
        CascadeTraining(run, network, self._cases[:count], self._cases[count:]).run(write_report)


def resolve_job(
    dataset: DatasetName, plans: str, configuration: str, trainer: str | None, fold: Fold
) -> TrainingJob:
    """Look up the names given to `train`, and return the job of the configuration's task."""
    workspace = Workspace.open(dataset)
    planned = workspace.load_plans(plans)
    task = get_task(planned.get_configuration(configuration))
    trainer = trainer or task.default_trainer
    if (task is DETECTION) != issubclass(find_trainer(trainer), AneurysmCascadeTrainer):
        raise CVUNetError(f"{trainer} cannot train {configuration}; use {task.default_trainer}.")
    job_class = {SEGMENTATION: TrainingJob, DETECTION: DetectionJob}[task]
    names = get_plans_name(plans), configuration, trainer
    return job_class(workspace, planned, *names, fold)
