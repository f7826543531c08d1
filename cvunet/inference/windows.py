"""Batched evaluation of a function over boxes of a volume, and wrappers for such functions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations

import numpy as np
import torch

from cvunet.core.geometry import LEFT_RIGHT_AXIS, Box, crop_with_padding, flip_box

# Maps batch × channels × window to one result per batch item. For tiles it also takes `part`, the
# box of the window to return.
WindowFunction = Callable[..., torch.Tensor]


def run_windows(
    function: WindowFunction, image: np.ndarray, windows: Sequence[Box], batch_size: int = 1
) -> Iterator[torch.Tensor]:
    """Yield the result of each window in order. Windows are zero-padded outside `image`.

    `batch_size` is halved whenever the device runs out of memory.
    """
    start = 0
    while boxes := windows[start : start + batch_size]:
        batch = [torch.from_numpy(crop_with_padding(image, box)) for box in boxes]
        try:
            with torch.inference_mode():
                results = function(torch.stack(batch))
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            batch_size = len(batch) // 2
        else:
            start += len(batch)
            yield from results


def average_functions(functions: Sequence[WindowFunction]) -> WindowFunction:
    """Return a function that computes the mean of the results of `functions`."""

    def compute_mean(batch: torch.Tensor, **boxes: Box) -> torch.Tensor:
        total = functions[0](batch, **boxes)
        for function in functions[1:]:
            total += function(batch, **boxes)
        return total.div_(len(functions))

    return functions[0] if len(functions) == 1 else compute_mean


def add_mirroring(
    function: WindowFunction, axes: Sequence[int], permutation: Sequence[int]
) -> WindowFunction:
    """Average `function` over all flips of `axes`. A left–right flip permutes its outputs."""

    def run_flipped(flips: tuple[int, ...], batch: torch.Tensor, **boxes: Box) -> torch.Tensor:
        dimensions = [axis + 2 for axis in flips]
        boxes = {key: flip_box(box, flips, batch.shape[2:]) for key, box in boxes.items()}
        result = function(batch.flip(dimensions), **boxes).flip(dimensions)
        return result[:, list(permutation)] if LEFT_RIGHT_AXIS in flips else result

    subsets = [subset for count in range(len(axes)) for subset in combinations(axes, count + 1)]
    return average_functions([function, *(partial(run_flipped, flips) for flips in subsets)])
