"""Greedy selection of postprocessing steps on out-of-fold predictions."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from cvunet.core.console import log
from cvunet.core.geometry import find_bounding_box, grow_box
from cvunet.core.labels import LabelSet, clear_ignored_voxels
from cvunet.core.parallel import map_cases
from cvunet.core.plans import PostprocessingStep
from cvunet.evaluation.metrics import compute_dice
from cvunet.morphology.postprocessing import apply_postprocessing, describe_steps

# The steps in order of application. At most one size per step and label is selected.
CANDIDATE_SIZES = {
    "smooth": (3,),
    "fill_holes": (500,),
    "split": (1,),
    "join": (3, 10),
    "remove_small": (5, 15, 50),
}
MIN_DICE_GAIN = 0.0005

MaskPair = tuple[np.ndarray, np.ndarray]
PairReader = Callable[[str], MaskPair]


def choose_steps(
    cases: Sequence[str], read_pair: PairReader, labels: LabelSet, workers: int | None = None
) -> list[PostprocessingStep]:
    """Select, per label, the steps that raise the mean Dice and improve more cases than worsen.

    `read_pair` returns a case's reference and its out-of-fold prediction.
    """
    selected: list[PostprocessingStep] = []
    for name, sizes in CANDIDATE_SIZES.items():
        pairs = product(labels.values[1:], sizes)
        candidates = [PostprocessingStep(name=name, size=size, label=key) for key, size in pairs]

        def compute_gains(case: str, steps: list[PostprocessingStep] = candidates) -> list[float]:
            reference, prediction = _crop_to_foreground(*read_pair(case))
            prediction = apply_postprocessing(prediction, selected)
            return [_compute_dice_gain(reference, prediction, step, labels) for step in steps]

        gains = np.array(map_cases(compute_gains, cases, f"Testing {name}", workers))
        mean_gains = gains.mean(axis=0)
        is_improvement = (mean_gains >= MIN_DICE_GAIN) & (np.sign(gains).sum(axis=0) > 0)
        for label_indices in np.arange(len(candidates)).reshape(-1, len(sizes)):
            if indices := [index for index in label_indices if is_improvement[index]]:
                best_index = max(indices, key=mean_gains.__getitem__)
                selected.append(candidates[best_index])
                log.info("%s: Dice %+.4f", describe_steps(selected[-1:]), mean_gains[best_index])
    return selected


def _compute_dice_gain(
    reference: np.ndarray, prediction: np.ndarray, step: PostprocessingStep, labels: LabelSet
) -> float:
    """Return the change in mean Dice over the regions that contain `step.label`."""
    regions = [region for region in labels.scored_regions if step.label in region.values]

    def compute_score(mask: np.ndarray) -> float:
        maps = clear_ignored_voxels(reference, mask, labels.ignore_value)
        scores = [compute_dice(*map(region.compute_mask, maps)) for region in regions]
        return float(np.mean([1.0 if each is None else each for each in scores]))

    return compute_score(apply_postprocessing(prediction, [step])) - compute_score(prediction)


def _crop_to_foreground(reference: np.ndarray, prediction: np.ndarray) -> MaskPair:
    box = find_bounding_box((reference != 0) | (prediction != 0))
    crop = grow_box(box, 3, reference.shape) if box else ...
    return reference[crop], prediction[crop]
