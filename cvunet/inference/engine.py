"""The interface between `Predictor` and the networks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np

from cvunet.core.console import log
from cvunet.inference.model_directory import ModelDirectory
from cvunet.io.findings import DetectionResult
from cvunet.preprocessing.pipeline import PreprocessedImage

if TYPE_CHECKING:
    from cvunet.io.images import Scan

# Each model, with its checkpoint files by fold.
ModelWeights = Sequence[tuple[ModelDirectory, Mapping[str, Path]]]


class PredictionOptions(TypedDict):
    """The arguments of `Predictor` that affect a result. Manifests store them under these keys."""

    float32: bool
    tta: bool
    step_size: float | None
    cutoff: float | None


class EngineOutput(NamedTuple):
    """Class indices and, if requested, foreground probabilities, on the scan's canonical grid."""

    classes: np.ndarray
    foreground: np.ndarray | None = None
    detection: DetectionResult | None = None
    warnings: Sequence[str] = ()


class Engine(ABC):
    """The networks of a predictor, on their device. Subclasses load them in `__init__`."""

    def __init__(
        self, models: ModelWeights, device: str | None, options: PredictionOptions
    ) -> None:
        from cvunet.runtime.devices import DeviceContext  # imports torch

        self.device_context = DeviceContext.select(device, float32=options["float32"])
        for model, weights in models:
            log.info("Model %s, fold %s, on %s", model, " + ".join(weights), self.device_context)

    def report_out_of_memory(self) -> AbstractContextManager[None]:
        """Return a context that converts an out-of-memory error to `CVUNetError`."""
        remedy = "The minimum batch size does not fit. Predict with -device cpu."
        return self.device_context.report_out_of_memory(remedy)

    def find_candidates(self, scan: "Scan", image: PreprocessedImage) -> np.ndarray | None:
        """Return the VOI centers to search, or None if the whole image is processed."""
        return None

    @abstractmethod
    def run(
        self, images: Sequence[PreprocessedImage], centers: np.ndarray | None, probabilities: bool
    ) -> EngineOutput:
        """Predict one scan from `images`, one per model, and the result of `find_candidates`."""
