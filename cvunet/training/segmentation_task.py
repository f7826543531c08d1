"""Segmentation as a training task: patches, their loss, and whole-volume validation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from cvunet.core.geometry import Volume
from cvunet.core.storage import remove_path
from cvunet.dataloading.patch_sampling import PatchSampler
from cvunet.datasets.cache import CachedCase
from cvunet.datasets.case_files import get_mask_path
from cvunet.evaluation.metrics import average_defined_scores, compute_mean_dice
from cvunet.inference.segmenter import Segmenter
from cvunet.inference.validation_directory import VALIDATION_DIRECTORY, record_cases
from cvunet.io.images import read_grid, write_volume
from cvunet.io.label_maps import read_labels
from cvunet.training.losses import compute_segmentation_loss
from cvunet.training.run import RunContext


class SegmentationTask:
    """Implements the loop's `TrainingTask` and `Validation`. Validation is sharded by rank."""

    def __init__(
        self,
        run: RunContext,
        network: nn.Module,
        training_cases: Sequence[CachedCase],
        validation_cases: Sequence[CachedCase],
    ) -> None:
        self.network, self._run, self._validation_cases = network, run, validation_cases
        self._configuration, self._labels = run.description.configuration, run.description.labels
        seed = run.state.seed
        self.get_sample = PatchSampler(training_cases, self._configuration, self._labels, seed)
        self._local_cases = validation_cases[run.distributed.rank :: run.distributed.size]
        self._pending_directory = run.directory / f".{VALIDATION_DIRECTORY}"

    def compute_loss(self, output: Any, *targets: torch.Tensor) -> torch.Tensor:
        (classes, centerlines), settings = targets, self._configuration.loss
        has_ignored = self._labels.ignore_value is not None
        return compute_segmentation_loss(
            output, classes, centerlines, settings, self._run.distributed, has_ignored=has_ignored
        )

    def estimate_validation_samples(self) -> float:
        """Return the window voxels of this rank's validation cases, in units of one patch."""
        if not self._local_cases:
            return 0.0
        images = (case.load_preprocessed() for case in self._local_cases)
        voxel_count = sum(map(self._make_segmenter().count_window_voxels, images))
        return voxel_count / math.prod(self._configuration.patch_size)

    def validate(self) -> float | None:
        """Write the validation masks, and return their mean Dice on the scans' original grids."""
        segmenter = self._make_segmenter()
        local_scores = [self._score_case(segmenter, cached) for cached in self._local_cases]
        shards = self._run.distributed.all_gather(local_scores)
        return average_defined_scores(score for shard in shards for score in shard)

    def finalize_validation(self, keep: bool) -> None:
        """Replace the validation directory with the pending masks if `keep`, else delete them."""
        if keep:
            record_cases(self._pending_directory, (each.case for each in self._validation_cases))
            remove_path(self._run.directory / VALIDATION_DIRECTORY)
            self._pending_directory.rename(self._run.directory / VALIDATION_DIRECTORY)
        remove_path(self._pending_directory)

    def _make_segmenter(self) -> Segmenter:
        trainer = self._run.description.make_trainer()
        return Segmenter([self.network], trainer, self._labels, self._run.device_context)

    def _score_case(self, segmenter: Segmenter, cached: CachedCase) -> float | None:
        case, image = cached.case, cached.load_preprocessed()
        assert case.label is not None
        mask = Volume(self._labels.to_values(segmenter.predict_classes(image)), image.source_grid)
        mask = mask.align_to(read_grid(case.images[0]))
        mask_path = get_mask_path(self._pending_directory, case.name)
        write_volume(mask_path, mask, geometry_from=case.images[0])
        reference = read_labels(case.label, self._labels, mask.grid)
        return compute_mean_dice(reference.array, mask.array, self._labels)
