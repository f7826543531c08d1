"""Segmentation of a preprocessed image into classes or probabilities on the scan's grid."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from cvunet.core.console import create_progress_bar
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Box, Grid, Volume, get_box_shape, make_box, make_spatial_index
from cvunet.core.labels import LabelSet, compute_argmax_class
from cvunet.inference.engine import Engine, EngineOutput, ModelWeights, PredictionOptions
from cvunet.inference.ensembling import average_probabilities
from cvunet.inference.model_directory import ModelDirectory
from cvunet.inference.tiling import BlendedWindows, Block, HaloTiles
from cvunet.inference.windows import WindowFunction, add_mirroring, average_functions
from cvunet.networks.compact import CompactUNet
from cvunet.networks.trainers import Trainer
from cvunet.preprocessing.pipeline import PreprocessedImage
from cvunet.preprocessing.resampling import resample
from cvunet.runtime.devices import DeviceContext

TILE_BYTES, MIN_TILE_BYTES = 640e6, 10e6
# Small windows run faster in batches of about this many voxels.
BATCH_VOXELS = 2**19
PROGRESS_DELAY_SECONDS = 5
PROGRESS_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"


class Segmenter:
    """The networks of one model, one per fold, as an ensemble.

    `function` maps a batch of windows to their mean foreground probabilities.
    """

    def __init__(
        self,
        networks: Sequence[nn.Module],
        trainer: Trainer,
        labels: LabelSet,
        device_context: DeviceContext,
        *,
        mirror: bool = False,
        window_step: float | None = None,
    ) -> None:
        self._configuration, self._device_context = trainer.configuration, device_context
        self._class_count, self._tile_bytes = labels.class_count, TILE_BYTES
        self._window_step = window_step or trainer.configuration.window_step
        self._networks = [
            device_context.prepare_for_prediction(network, trainer.channels_last)
            for network in map(trainer.copy_for_prediction, networks)
        ]
        functions = [partial(self._run_network, network) for network in self._networks]
        self.function: WindowFunction = average_functions(functions)
        if mirror:
            permutation = [index - 1 for index in labels.compute_mirror_permutation()[1:]]
            axes = trainer.configuration.augmentation.mirror_axes
            self.function = add_mirroring(self.function, axes, permutation)

    def predict_classes(self, prepared: PreprocessedImage) -> np.ndarray:
        """Return class indices on the scan's canonical grid, without a probability volume."""
        classes = np.zeros(prepared.source_grid.shape, np.uint8)
        for box, foreground in self._iterate_blocks_with_retry(prepared):
            classes[box] = compute_argmax_class(foreground)
        return classes

    def predict_foreground(self, prepared: PreprocessedImage) -> np.ndarray:
        """Return one probability volume per foreground class, on the scan's canonical grid."""
        foreground = np.zeros((self._class_count - 1, *prepared.source_grid.shape), np.float32)
        for box, values in self._iterate_blocks_with_retry(prepared):
            foreground[make_spatial_index(box)] = values
        return foreground

    def count_window_voxels(self, prepared: PreprocessedImage) -> int:
        """Return the total voxel count of the windows that a prediction processes."""
        shape, tiling = prepared.image.grid.shape, self._make_tiling(prepared)
        windows = tiling.list_windows(shape, prepared.find_foreground_part)
        return sum(math.prod(get_box_shape(window)) for window in windows)

    def _run_network(self, network: nn.Module, batch: torch.Tensor, **boxes: Box) -> torch.Tensor:
        """Return the probabilities of the foreground classes. The remainder is background."""
        with self._device_context.autocast():
            logits = network(batch.to(self._device_context.device).float(), **boxes)
        logits = logits[0] if isinstance(logits, list | tuple) else logits
        if self._class_count == 2:
            probabilities = logits[:, 1:].float().sub_(logits[:, :1]).sigmoid_()
        else:
            planar = logits.to(torch.float32, memory_format=torch.contiguous_format)
            probabilities = planar.softmax(dim=1)[:, 1:]
        if not probabilities.sum().isfinite():
            raise CVUNetError(
                "The network's output is not finite: its weights are damaged, or the scan's "
                "intensities are far from those it was trained on."
            )
        return probabilities

    def _make_tiling(self, prepared: PreprocessedImage) -> HaloTiles | BlendedWindows:
        network, patch_size = self._networks[0], self._configuration.patch_size
        margin = int(prepared.is_resampled)
        if not isinstance(network, CompactUNet):
            batch_size = max(BATCH_VOXELS // math.prod(patch_size), 1)
            return BlendedWindows(patch_size, self._window_step, batch_size, margin)
        first, stride = network.plan.stages[0], network.plan.total_stride
        values_per_voxel = 3.3 * first.features / math.prod(first.stride) + 2 * self._class_count
        max_voxels = int(self._tile_bytes / (4 * values_per_voxel))
        return HaloTiles(stride, network.compute_halo(margin), max_voxels, margin)

    def _iterate_blocks_with_retry(self, prepared: PreprocessedImage) -> Iterator[Block]:
        """Yield blocks, restarting with smaller tiles after an out-of-memory error.

        Blocks yielded after a restart replace the earlier ones.
        """
        while True:
            try:
                return (yield from self._iterate_blocks(prepared))
            except torch.OutOfMemoryError:
                self._tile_bytes /= 2
                is_tiled = isinstance(self._networks[0], CompactUNet)
                if not is_tiled or self._tile_bytes < MIN_TILE_BYTES:
                    self._tile_bytes = TILE_BYTES
                    raise

    def _iterate_blocks(self, prepared: PreprocessedImage) -> Iterator[Block]:
        """Yield boxes of the scan's canonical grid with their foreground probabilities."""
        image, source, tiling = prepared.image, prepared.source_grid, self._make_tiling(prepared)
        total = self.count_window_voxels(prepared)
        with create_progress_bar(
            None, "Windows", total=total, delay=PROGRESS_DELAY_SECONDS, bar_format=PROGRESS_FORMAT
        ) as progress:

            def run_batch(batch: torch.Tensor, **boxes: Box) -> torch.Tensor:
                result = self.function(batch, **boxes)
                progress.update(batch[:, 0].numel())
                return result

            blocks = tiling.iterate_blocks(run_batch, image.array, prepared.find_foreground_part)
            for box, values in blocks:
                block = Volume(values, image.grid.crop(box))
                if not prepared.is_resampled:
                    yield source.find_covering_box(block.grid), values
                elif target := _find_interpolation_box(box, image.grid, source):
                    yield target, resample(block, source.crop(target), "linear").array


def _find_interpolation_box(box: Box, grid: Grid, source: Grid) -> Box | None:
    """Return the box of `source` voxels that can be interpolated from `box` on `grid`, or None.

    Where `box` touches a face of `grid`, the result extends to the edge of the field of view.
    """
    indices = []
    for axis, side in enumerate(box):
        low = side.start - (0.5 if side.start == 0 else 0)
        high = side.stop - (0.5 if side.stop == grid.shape[axis] else 1)
        positions = grid.map_axis_coordinates(axis, source)
        indices.append(np.flatnonzero((positions >= low) & (positions <= high)))
    if not all(row.size for row in indices):
        return None
    return make_box([int(row[0]) for row in indices], [int(row[-1]) + 1 for row in indices])


def load_segmenter(
    model: ModelDirectory, weights: Iterable[Path], device_context: DeviceContext, **options: Any
) -> Segmenter:
    """Load the checkpoint files `weights` of `model`. `options` are passed to `Segmenter`."""
    networks, trainer = [*map(model.load_network, weights)], model.description.make_trainer()
    return Segmenter(networks, trainer, model.description.labels, device_context, **options)


class SegmentationEngine(Engine):
    """One segmenter per model. Their probabilities are averaged on the scan's grid."""

    def __init__(
        self, models: ModelWeights, device: str | None, options: PredictionOptions
    ) -> None:
        super().__init__(models, device, options)
        settings = {"mirror": options["tta"], "window_step": options["step_size"]}
        self._segmenters = [
            load_segmenter(model, weights.values(), self.device_context, **settings)
            for model, weights in models
        ]

    def run(
        self, images: Sequence[PreprocessedImage], centers: np.ndarray | None, probabilities: bool
    ) -> EngineOutput:
        if len(images) == 1 and not probabilities:
            return EngineOutput(self._segmenters[0].predict_classes(images[0]))
        mean = average_probabilities(map(Segmenter.predict_foreground, self._segmenters, images))
        return EngineOutput(compute_argmax_class(mean), mean if probabilities else None)
