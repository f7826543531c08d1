"""The two model tasks, segmentation and detection, and their lookup by configuration."""

from dataclasses import dataclass
from typing import Literal

from cvunet.core.plans import Configuration


@dataclass(frozen=True)
class Task:
    """The properties that differ between segmentation and detection.

    Attributes:
        default_trainer: The trainer that is used if none is named.
        engine_path: The `Engine` subclass as "module:name". Importing it imports torch.
        unsupported_option: The argument of `Predictor` that must be None.
        has_findings: Whether a prediction has findings, which cannot be averaged or postprocessed.
        is_staged: Whether training has several stages, so that only a finished fold can predict.
    """

    name: str
    default_trainer: str
    engine_path: str
    unsupported_option: Literal["cutoff", "step_size"]
    has_findings: bool = False
    is_staged: bool = False


SEGMENTATION = Task(
    "segmentation", "CVUNetTrainer", "cvunet.inference.segmenter:SegmentationEngine", "cutoff"
)
DETECTION = Task(
    "detection",
    "AneurysmCascadeTrainer",
    "cvunet.inference.detection.engine:DetectionEngine",
    "step_size",  # VOIs are centered on the vessel skeleton
    has_findings=True,
    is_staged=True,
)


def get_task(configuration: Configuration) -> Task:
    """Return the task that `configuration` plans. For a model, use `ModelDescription.task`."""
    return DETECTION if configuration.cascade else SEGMENTATION
