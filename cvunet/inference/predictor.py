"""The prediction of a single scan."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume
from cvunet.core.paths import BUNDLED_MODEL
from cvunet.core.plans import Fold, PostprocessingStep
from cvunet.core.storage import PathLike, compute_digest, compute_file_digest
from cvunet.datasets.provenance import compute_voxel_digest
from cvunet.inference.bright_blood import check_bright_blood, check_vessel_tree
from cvunet.inference.domain_shift import (
    ChannelStatistics,
    check_hounsfield_scale,
    detect_domain_shift,
)
from cvunet.inference.engine import Engine, PredictionOptions
from cvunet.inference.model_directory import ModelDirectory
from cvunet.io.findings import DetectionResult, Finding
from cvunet.io.images import ImageSource, read_scan
from cvunet.morphology.postprocessing import apply_postprocessing
from cvunet.preprocessing.pipeline import PreprocessedImage, preprocess_restored_channels
from cvunet.preprocessing.restoration import restore_channels

if TYPE_CHECKING:
    import SimpleITK as sitk

    from cvunet.io.dicom.stack import Stack

_load_lock = threading.Lock()


@dataclass(frozen=True)
class Prediction:
    """The result for one scan.

    Attributes:
        label_map: The label values, on the input's grid.
        warnings: Reasons to check the result, such as a scan unlike the training scans.
        probabilities: If requested, classes × z × y × x on the mask's axes, background first.
        detection: An aneurysm model's findings, cutoff and candidates below the cutoff.
    """

    label_map: Volume
    warnings: list[str]
    probabilities: NDArray[np.float32] | None = None
    detection: DetectionResult | None = None

    @property
    def findings(self) -> list[Finding]:
        """An aneurysm model's findings by descending score. Empty for a segmentation model."""
        return list(self.detection.findings) if self.detection else []

    @cached_property
    def mask(self) -> "sitk.Image":
        """`label_map` as a SimpleITK image."""
        from cvunet.io.itk import to_image

        return to_image(self.label_map)


@dataclass(frozen=True)
class PreparedScan:
    """A scan that was read, checked and preprocessed.

    Attributes:
        inputs: The network input of each model.
        stored_grid: The grid in the file's own axis order.
        candidates: An aneurysm model's VOI centers, as indices into `inputs[0].image`.
        requires_tree_check: Whether the scan is rejected unless its mask contains a vessel tree.
    """

    name: str
    inputs: list[PreprocessedImage]
    stored_grid: Grid
    warnings: list[str]
    candidates: np.ndarray | None
    dicom: "Stack | None"
    requires_tree_check: bool
    scan_digest: str


class Predictor:
    """A model, or an ensemble of models, loaded once for any number of scans.

    >>> prediction = Predictor("model").predict("scan.nii.gz")  # doctest: +SKIP
    >>> SimpleITK.WriteImage(prediction.mask, "mask.nii.gz")  # doctest: +SKIP
    """

    def __init__(
        self,
        model_folder: PathLike | Sequence[PathLike] | None = None,
        *,
        folds: Sequence[Fold] | None = None,
        checkpoint: str | None = None,
        device: str | None = None,
        float32: bool = False,
        tta: bool = False,
        step_size: float | None = None,
        postprocessing: Sequence[PostprocessingStep] | None = None,
        cutoff: float | None = None,
        lazy: bool = False,
    ) -> None:
        """Open the models and check the options.

        Args:
            model_folder: A model directory, or several whose probabilities are averaged. None is
                the bundled model for bright-blood MRA.
            folds: The folds to average. None is every finished fold.
            checkpoint: "best", "final" or "latest". None is "best" if it exists, else "final".
            device: "cpu", "cuda", "cuda:N" or "mps". None selects one.
            float32: Disable mixed precision.
            tta: Average over mirrored inputs.
            step_size: The distance between windows as a fraction of the patch size, in (0, 1].
                None is the planned value.
            postprocessing: Steps that replace the planned ones.
            cutoff: The minimum score of a finding. None is the aneurysm model's own.
            lazy: Load the networks on first use, so that a scan can be read meanwhile.

        Raises:
            CVUNetError: If a model or fold is missing or damaged, the models differ in labels or
                channels, or an option is out of range or does not apply to the model.
        """
        if step_size is not None and not 0 < step_size <= 1:
            raise CVUNetError(f"step_size must be in (0, 1], got {step_size}.")
        model_folder = BUNDLED_MODEL if model_folder is None else model_folder
        paths = [model_folder] if isinstance(model_folder, str | os.PathLike) else model_folder
        self.models = [ModelDirectory.open(path) for path in paths]
        first = self.models[0].description
        self.task, self.labels, self.channels = first.task, first.labels, first.channels
        planned = get_planned_postprocessing(self.models)
        self.postprocessing = planned if postprocessing is None else tuple(postprocessing)
        self.options = PredictionOptions(
            float32=float32, tta=tta, step_size=step_size, cutoff=cutoff
        )
        for model in self.models:
            self._check_model(model)
        self._weights = [(model, model.find_weights(folds, checkpoint)) for model in self.models]
        contents = [
            [model.description.model_dump(mode="json"), [*map(compute_file_digest, files.values())]]
            for model, files in self._weights
        ]
        self.model_digest = compute_digest(contents)
        self._device = device
        self._engine: Engine | None = None
        # For an unknown device type, load immediately so that the error is raised here.
        if not lazy or (device or "cpu").lower().partition(":")[0] not in ("cpu", "cuda", "mps"):
            self.load()

    def _check_model(self, model: ModelDirectory) -> None:
        """Reject an incompatible model, and warn of options that cannot affect its result."""
        description, configuration = model.description, model.description.configuration
        task, option = description.task, description.task.unsupported_option
        if task.has_findings and (len(self.models) > 1 or self.postprocessing):
            raise CVUNetError(f"{model} is a detector: it is used alone, without postprocessing.")
        if (value := self.options[option]) is not None:
            raise CVUNetError(f"{option}={value} does not apply to a {task.name} model. Omit it.")
        if (description.labels, description.channels) != (self.labels, self.channels):
            raise CVUNetError(
                f"{model.path} has other labels or channels than {self.models[0].path}, so they "
                "cannot be averaged."
            )
        network = description.trainer, configuration.network.kind
        if self.options["step_size"] and network == ("CVUNetTrainer", "compact"):
            log.warning(
                "step_size=%g has no effect on a compact network: its tiles already equal one "
                "pass over the whole scan.",
                self.options["step_size"],
            )
        # A detector's TTA flips all axes, regardless of the flips used in training.
        is_mirrored = configuration.augmentation.mirror_axes or task.has_findings
        if self.options["tta"] and not is_mirrored:
            log.warning("tta has no effect on a model that was trained without mirroring.")

    def load(self) -> Engine:
        """Load the networks unless they are loaded. Thread-safe, and needed only with `lazy`.

        Returns:
            The networks on their device.

        Raises:
            CVUNetError: If the device is unavailable or a checkpoint is damaged.
        """
        with _load_lock:
            if not self._engine:
                engine_class = resolve_name(self.task.engine_path)
                self._engine = engine_class(self._weights, self._device, self.options)
        return self._engine

    def predict(
        self,
        image: ImageSource | Sequence[ImageSource],
        *,
        probabilities: bool = False,
        series: str | int | None = None,
    ) -> Prediction:
        """Predict one scan. Equivalent to `prepare` followed by `segment`.

        Args:
            image: A file, a DICOM directory or a SimpleITK image, or one of them per channel.
            probabilities: Also return the class probabilities.
            series: The series to read, if a DICOM directory has several.

        Returns:
            The mask on the input's grid, with findings and warnings.

        Raises:
            CVUNetError: If the scan is unreadable or unsuitable for the model, or the device runs
                out of memory.
        """
        return self.segment(self.prepare(image, series), probabilities=probabilities)

    def prepare(
        self, image: ImageSource | Sequence[ImageSource], series: str | int | None = None
    ) -> PreparedScan:
        """Read, check and preprocess one scan. This may run in another thread than `segment`.

        Args:
            image: A file, a DICOM directory or a SimpleITK image, or one of them per channel.
            series: The series to read, if a DICOM directory has several.

        Returns:
            The argument of `segment`. Its `inputs` hold each model's network input.

        Raises:
            CVUNetError: If the scan is unreadable or unsuitable for the model.
        """
        sources = list(image) if isinstance(image, list | tuple) else [image]
        if len(sources) != len(self.channels):
            has_path = sources and isinstance(sources[0], str | os.PathLike)
            raise CVUNetError(
                f"{f'{sources[0]}: ' if has_path else ''}{len(sources)} channel(s) given, but the "
                f"model needs {len(self.channels)} ({', '.join(self.channels)}). Name a case's "
                "files CASE_0000, CASE_0001, …"
            )
        scan = read_scan(sources, None if series is None else str(series))
        scan_digest = compute_voxel_digest(scan.channels[0])
        settings = [model.description.configuration.preprocessing for model in self.models]
        restored = {
            normalizations: restore_channels(scan.channels, scan.grid.spacing_mm, normalizations)
            for normalizations in {setting.normalization for setting in settings}
        }
        restored_scan = replace(scan, channels=tuple(restored[settings[0].normalization]))
        fingerprint = self.models[0].description.fingerprint
        check_hounsfield_scale(restored_scan, fingerprint, settings[0])
        statistics = [
            ChannelStatistics.from_scan(restored_scan, index, trained)
            for index, trained in enumerate(fingerprint.channels)
        ]
        is_restricted = any(model.description.bright_blood_only for model in self.models)
        is_ambiguous = is_restricted and check_bright_blood(statistics[0], scan.name)
        warnings = [*scan.warnings, *detect_domain_shift(restored_scan, statistics, fingerprint)]
        preprocessed = {
            setting: preprocess_restored_channels(
                restored[setting.normalization], scan.grid, setting
            )
            for setting in set(settings)
        }
        inputs = [preprocessed[setting] for setting in settings]
        # Only a detector calls `load` here, so a segmentation model can load during reading.
        centers = self.load().find_candidates(scan, inputs[0]) if self.task.has_findings else None
        grid, dicom = scan.stored_grid, scan.dicom
        return PreparedScan(
            scan.name, inputs, grid, warnings, centers, dicom, is_ambiguous, scan_digest
        )

    def segment(self, scan: PreparedScan, *, probabilities: bool = False) -> Prediction:
        """Run the networks and the postprocessing.

        Args:
            scan: The result of `prepare`.
            probabilities: Also return the class probabilities.

        Returns:
            The mask on the input's grid, with findings and warnings.

        Raises:
            CVUNetError: If the device runs out of memory, the network's output is not finite, or
                a required vessel tree is missing from the mask.
        """
        engine, grid = self.load(), scan.inputs[0].source_grid
        with engine.report_out_of_memory():
            output = engine.run(scan.inputs, scan.candidates, probabilities)
        all_classes = None
        if output.foreground is not None:
            background = np.maximum(1 - output.foreground.sum(axis=0, keepdims=True), 0)
            stacked = Volume(np.concatenate([background, output.foreground]), grid)
            all_classes = stacked.align_to(scan.stored_grid).array
        values = apply_postprocessing(self.labels.to_values(output.classes), self.postprocessing)
        label_map, warnings = Volume(values, grid), [*scan.warnings, *output.warnings]
        # An empty mask is a valid result of a detector: a negative examination.
        if not output.detection:
            if scan.requires_tree_check:
                check_vessel_tree(label_map, scan.name)
            if not values.any():
                warnings.append("No foreground was predicted: the mask is empty.")
        label_map = label_map.align_to(scan.stored_grid)
        return Prediction(label_map, warnings, all_classes, output.detection)


def get_planned_postprocessing(models: Sequence[ModelDirectory]) -> tuple[PostprocessingStep, ...]:
    """Return the planned postprocessing steps if all `models` share them, else no steps."""
    planned = {model.description.configuration.postprocessing for model in models}
    return planned.pop() if len(planned) == 1 else ()
