"""A trained vessel model as the source of a cascade's candidates."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from cvunet.core import storage
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, is_inside
from cvunet.core.plans import Fold
from cvunet.inference.model_directory import DESCRIPTION_FILE, ModelDirectory
from cvunet.inference.segmenter import load_segmenter
from cvunet.inference.tasks import SEGMENTATION
from cvunet.io.images import Scan
from cvunet.morphology.masks import trace_tree
from cvunet.preprocessing.pipeline import preprocess_scan
from cvunet.runtime.devices import DeviceContext

VESSEL_MODEL_DIRECTORY = "vessel_model"


class VesselModel:
    """A segmentation model whose mask is skeletonized. `digest` identifies its weights."""

    def __init__(
        self, location: storage.PathLike, channel_count: int, device_context: DeviceContext
    ) -> None:
        self.model, self._device_context = ModelDirectory.open(location), device_context
        task, channels = self.model.description.task, self.model.description.channels
        if task is not SEGMENTATION or len(channels) != channel_count:
            raise CVUNetError(
                f"vessel_model must be a model that segments vessels from {channel_count} "
                f"channel(s), got {location}: a {task.name} model with {len(channels)}."
            )
        self._weights = list(self.model.find_weights().values())
        self.digest = storage.compute_digest(*map(storage.compute_file_digest, self._weights))

    def predict_skeleton(
        self, scan: Scan, grid: Grid, folds: Sequence[Fold] | None = None
    ) -> np.ndarray:
        """Return the skeleton of the mask that `folds` predict, in voxel indices of `grid`."""
        settings = self.model.description.configuration.preprocessing
        weights = self.model.find_weights(folds).values()
        segmenter = load_segmenter(self.model, weights, self._device_context)
        classes = segmenter.predict_classes(preprocess_scan(scan.channels, scan.grid, settings))
        skeleton = trace_tree(classes > 0, scan.grid)
        skeleton[:, :3] = np.rint(grid.map_indices_from(scan.grid, skeleton[:, :3]))
        return skeleton[is_inside(skeleton[:, :3], grid.shape)]

    def copy_weights(self, model: Path) -> None:
        """Copy the weights in use into the cascade's directory `model`, so that it is portable."""
        target = model / VESSEL_MODEL_DIRECTORY
        with FileLock(model / ".model.lock"), storage.write_atomically(target) as temporary:
            for weights in self._weights:
                (fold := temporary / weights.parent.name).mkdir(parents=True)
                shutil.copyfile(weights, fold / weights.name.replace("best", "final"))
            shutil.copyfile(self.model.path / DESCRIPTION_FILE, temporary / DESCRIPTION_FILE)
            storage.remove_path(target)
