"""The engine of the detection task: a trained cascade and its source of candidates."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from cvunet.core.console import format_size_xyz
from cvunet.core.errors import CVUNetError
from cvunet.inference.detection.detector import CascadeDetector, Detector
from cvunet.inference.detection.vessel_model import VESSEL_MODEL_DIRECTORY, VesselModel
from cvunet.inference.engine import Engine, EngineOutput, ModelWeights, PredictionOptions
from cvunet.io.images import Scan
from cvunet.morphology.lesions import sample_voi_centers
from cvunet.networks.cascade import CascadeNetwork
from cvunet.preprocessing.pipeline import PreprocessedImage
from cvunet.vessels.arteries import extract_artery_skeleton


class DetectionEngine(Engine):
    """The detector of a single model. Its default cutoff is the mean over the folds."""

    def __init__(
        self, models: ModelWeights, device: str | None, options: PredictionOptions
    ) -> None:
        super().__init__(models, device, options)
        ((model, weights),) = models
        description, cascade = model.description, model.description.configuration.cascade
        assert cascade
        self._labels, self._cascade = description.labels, cascade
        networks = [cast(CascadeNetwork, model.load_network(path)) for path in weights.values()]
        trained_cutoff = float(np.mean([network.cutoff.item() for network in networks]))
        if np.isnan(trained_cutoff):
            raise CVUNetError(f"{model.path} is unfinished. Continue it with cvunet_train --c.")
        cutoff = round(trained_cutoff, 6) if options["cutoff"] is None else options["cutoff"]
        self.detector: Detector = CascadeDetector(
            networks, description.make_trainer(), self.device_context, cutoff, options["tta"]
        )
        self._vessel_model = None
        if description.vessel_model:
            path = model.path / VESSEL_MODEL_DIRECTORY
            self._vessel_model = VesselModel(path, len(description.channels), self.device_context)

    def find_candidates(self, scan: Scan, image: PreprocessedImage) -> np.ndarray:
        """Return VOI centers on the arteries' skeleton. Raise `CVUNetError` if it is empty."""
        if self._vessel_model:
            with self.report_out_of_memory():
                skeleton = self._vessel_model.predict_skeleton(scan, image.image.grid)
        else:
            skeleton = extract_artery_skeleton(image.image)
        if not len(skeleton):
            raise CVUNetError(
                f"No vessel tree was found in {scan.name}, so it cannot be searched for aneurysms. "
                "Check that it is an angiogram of the brain like those the model was trained on."
            )
        return sample_voi_centers(skeleton, self._cascade.most_candidates)

    def run(
        self, images: Sequence[PreprocessedImage], centers: np.ndarray | None, probabilities: bool
    ) -> EngineOutput:
        assert centers is not None
        image, grid = images[0], images[0].source_grid
        class_index = self._labels.values.index(self._cascade.labels[0])
        mask, foreground, probability = np.zeros(grid.shape, bool), None, None
        if probabilities:
            foreground = np.zeros((len(self._labels.foreground), *grid.shape), np.float32)
            probability = foreground[class_index - 1]
        result, warnings = self.detector.detect(image, centers, mask, probability), []
        if result.searched:
            warnings.append(
                f"This model searches a fixed crop: {format_size_xyz(image.image.grid.extent_mm)} "
                f"mm of the scan's {format_size_xyz(grid.extent_mm)} mm. An aneurysm outside it "
                "cannot be found."
            )
        return EngineOutput(mask * np.uint8(class_index), foreground, result, warnings)
