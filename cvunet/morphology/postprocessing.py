"""Postprocessing steps applied to a label map, one label at a time."""

from collections.abc import Sequence

import numpy as np

from cvunet.core.geometry import find_bounding_box, grow_box
from cvunet.core.labels import list_label_values
from cvunet.core.plans import PostprocessingStep

DEFAULT_SIZES = {"smooth": 3, "fill_holes": 500, "split": 1, "remove_small": 50, "join": 10}


def apply_postprocessing(label_map: np.ndarray, steps: Sequence[PostprocessingStep]) -> np.ndarray:
    """Apply `steps` in order. A label may grow into the background, never into another label."""
    if not steps:
        return label_map
    from cvunet.morphology.operations import STEP_FUNCTIONS  # slow to import

    result = label_map.copy()
    for value in list_label_values(label_map):
        for step in steps:
            if step.label in (None, value) and (box := find_bounding_box(result == value)):
                size = step.size or DEFAULT_SIZES[step.name]
                region = result[grow_box(box, size if step.name == "smooth" else 1, result.shape)]
                before = region == value
                after = STEP_FUNCTIONS[step.name](before, size)
                region[before & ~after] = 0
                region[after & (region == 0)] = value
    return result


def describe_steps(steps: Sequence[PostprocessingStep]) -> str:
    """Format `steps` for a log message, for example "join 10, remove_small 50 (label 1)"."""
    descriptions = []
    for step in steps:
        suffix = "" if step.label is None else f" (label {step.label})"
        descriptions.append(f"{step.name} {step.size or DEFAULT_SIZES[step.name]}{suffix}")
    return ", ".join(descriptions) or "none"
