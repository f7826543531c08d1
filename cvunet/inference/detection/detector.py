"""The detector protocol and the cascade, used for prediction and for choosing the cutoff."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from cvunet.core.geometry import Grid, Volume, get_box_start, grow_box, make_box
from cvunet.core.labels import ANEURYSM_LABELS
from cvunet.inference.detection.localization import extract_candidates, predict_probability
from cvunet.inference.detection.screening import screen_centers
from cvunet.inference.segmenter import Segmenter
from cvunet.io.findings import DetectionResult, SearchRegion
from cvunet.morphology.lesions import Lesion
from cvunet.morphology.masks import find_points
from cvunet.networks.cascade import CascadeNetwork
from cvunet.networks.trainers import Trainer
from cvunet.preprocessing.pipeline import PreprocessedImage
from cvunet.preprocessing.resampling import resample
from cvunet.runtime.devices import DeviceContext


class Detector(Protocol):
    """Finds lesions near candidate positions."""

    def detect(
        self,
        prepared: PreprocessedImage,
        centers: np.ndarray,
        mask_out: np.ndarray | None = None,
        probability_out: np.ndarray | None = None,
    ) -> DetectionResult:
        """Return the findings in the VOIs at `centers`, which index `prepared.image`.

        `mask_out` and `probability_out` are optional zeroed arrays on `prepared.source_grid`.
        They receive the voxels of the findings and the lesion probability.
        """


class CascadeDetector:
    """Screening followed by localization. `networks`, one per fold, are averaged in each stage.

    Candidates with a score of at least `cutoff` are findings. `tta` mirrors both stages.
    """

    def __init__(
        self,
        networks: Sequence[CascadeNetwork],
        trainer: Trainer,
        device_context: DeviceContext,
        cutoff: float = 0,
        tta: bool = False,
    ) -> None:
        self._configuration = configuration = trainer.configuration
        assert configuration.cascade
        self._cascade, self._cutoff = configuration.cascade, cutoff
        self._voi_size = np.array(configuration.patch_size)
        if tta:
            # An aneurysm label has no side, so every flip is valid, even if training used none.
            flips = configuration.augmentation.copy_with(mirror_axes=(0, 1, 2))
            trainer = replace(trainer, configuration=configuration.copy_with(augmentation=flips))
        arguments = trainer, ANEURYSM_LABELS, device_context
        self.screener = Segmenter([fold.screening for fold in networks], *arguments, mirror=tta)
        mirror = tta or self._cascade.mirror_at_prediction
        localizers = [fold.localisation for fold in networks]
        self._localizer = Segmenter(localizers, *arguments, mirror=mirror)

    def detect(
        self,
        prepared: PreprocessedImage,
        centers: np.ndarray,
        mask_out: np.ndarray | None = None,
        probability_out: np.ndarray | None = None,
    ) -> DetectionResult:
        """See `Detector.detect`. Findings are measured on the scan's grid, not the planned one."""
        image, grid, size = prepared.image, prepared.source_grid, self._voi_size
        centers = screen_centers(self.screener, image, centers, size, self._cascade.screening)
        probability = predict_probability(self._localizer.function, image, centers, size)
        findings = []
        for candidate in extract_candidates(probability):
            lesion = _resample_lesion(candidate.lesion, grid)
            findings.append(replace(candidate, lesion=lesion).to_finding(self._cascade.box_mm))
            if mask_out is not None and candidate.score >= self._cutoff:
                mask_out[tuple(lesion.points.T)] = 1
        if probability_out is not None:
            box = grid.find_covering_box(image.grid)
            probability_out[box] = resample(probability, grid.crop(box), "linear").array
        has_crop = self._configuration.preprocessing.crop_voxels
        is_partial = has_crop and not np.allclose(image.grid.extent_mm, grid.extent_mm)
        region = SearchRegion.from_grid(image.grid) if is_partial else None
        return DetectionResult.from_candidates(findings, self._cutoff, region)


def _resample_lesion(lesion: Lesion, grid: Grid) -> Lesion:
    """Return `lesion` on `grid`, with at least one voxel."""
    points, planned = lesion.points, lesion.grid
    box = grow_box(make_box(points.min(axis=0), points.max(axis=0) + 1), 2, planned.shape)
    mask = Volume(np.zeros(planned.crop(box).shape, np.float32), planned.crop(box))
    mask.array[tuple((points - get_box_start(box)).T)] = 1
    target = grid.find_covering_box(mask.grid)
    fraction = resample(mask, grid.crop(target), "linear").array
    if not fraction.any():
        nearest = np.rint(grid.to_indices(lesion.center_lps_mm)).astype(int)
        return Lesion(np.clip(nearest, 0, np.array(grid.shape) - 1)[None], grid)
    return Lesion(find_points(fraction >= min(0.5, fraction.max())) + get_box_start(target), grid)
