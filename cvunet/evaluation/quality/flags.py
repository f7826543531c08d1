"""Quality flags that compare a case with the other cases of its dataset."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cvunet.evaluation.quality.case_inspection import InspectedCase

# The modified z-score of Iglewicz and Hoaglin (1993).
MAX_Z_SCORE, MAD_TO_SD = 3.5, 1.4826
MIN_PEER_COUNT = 3
DUPLICATE_CORRELATION = 0.99
# In SDs of the surrounding tissue. Below this, intensity does not separate label from background.
MIN_VISIBLE_CONTRAST = 1.0


@dataclass(frozen=True)
class Measure:
    """A measure's title, and its flag texts for `high` and `low` outliers (None: no flag).

    An outlier must also differ from the median by a factor of more than `min_ratio`.
    """

    title: str
    high: str | None = "Unusually high"
    low: str | None = "Unusually low"
    min_ratio: float = 1.25


MEASURES = {
    "matrix": Measure("In-plane matrix"),
    "slices": Measure("Slices"),
    "in_plane_spacing_mm": Measure("In-plane spacing (mm)"),
    "slice_spacing_mm": Measure("Slice spacing (mm)"),
    "tissue_intensity": Measure("Tissue intensity", min_ratio=3),
    "contrast": Measure("Vessel contrast (SD)", high=None, low=None),
    "vessel_volume_ml": Measure("Vessel volume (ml)", min_ratio=2),
    "calibre_mm": Measure("Mean diameter (mm)"),
    "forks": Measure("Bifurcations", min_ratio=2.5),
    "components": Measure("Components", low=None, min_ratio=3),
    "noise": Measure("Noise", high="Noisy", low=None, min_ratio=1.4),
    "sharpness": Measure("Sharpness", high=None, low="Blurred", min_ratio=1.1),
    "ghosting": Measure("Ghosting", high="Ghosting artifacts", low=None, min_ratio=1.6),
    "motion": Measure("Motion", high="Motion artifacts", low=None, min_ratio=1.6),
}


def flag_cases(cases: Sequence[InspectedCase]) -> None:
    """Flag outliers, misaligned labels, duplicates and train/test leakage in `cases`."""
    for key, measure in MEASURES.items():
        _flag_outliers(cases, key, measure)
    _flag_misaligned_labels(cases)
    _flag_duplicates([case for case in cases if case.signature is not None])
    training_patients = {
        case.patient for case in cases if case.part == "training" and not case.excluded
    }
    for case in cases:
        if case.part == "test" and case.patient in training_patients:
            case.flags.append("The same patient is among the training cases.")


def _flag_outliers(cases: Sequence[InspectedCase], key: str, measure: Measure) -> None:
    """Flag by leave-one-out z-score, so that an outlier cannot mask itself in a small dataset."""
    measured = [case for case in cases if case.measures.get(key) is not None]
    values = np.array([case.measures[key] for case in measured], float)
    if len(values) <= MIN_PEER_COUNT:
        return
    for index, (case, value) in enumerate(zip(measured, values, strict=True)):
        others = np.delete(values, index)
        median = np.median(others)
        robust_sd = MAD_TO_SD * np.median(np.abs(others - median))
        smaller, larger = sorted([abs(value), abs(median)])
        flag = measure.high if value > median else measure.low
        is_outlier = abs(value - median) > MAX_Z_SCORE * robust_sd
        if flag and is_outlier and larger > measure.min_ratio * smaller:
            title = measure.title.lower()
            case.flags.append(f"{flag}: {title} is {value:.4g}; the median is {median:.4g}.")


def _flag_misaligned_labels(cases: Sequence[InspectedCase]) -> None:
    contrasts = [(case, case.measures.get("contrast")) for case in cases]
    measured = [(case, contrast) for case, contrast in contrasts if contrast is not None]
    median = float(np.median([contrast for _, contrast in measured] or [0]))
    for case, contrast in measured:
        if abs(median) < MIN_VISIBLE_CONTRAST:
            if case.is_thin and abs(contrast) < MIN_VISIBLE_CONTRAST / 2:
                case.flags.append(f"Possibly misaligned label: its contrast is {contrast:.2g}.")
        elif contrast / median < 0.4:
            case.flags.append(f"Misaligned label: contrast {contrast:.2g}, median {median:.2g}.")
        elif shift := case.better_shift_voxels:
            case.flags.append(f"Misaligned label: a shift of {shift} voxel(s) raises its contrast.")


def _flag_duplicates(cases: Sequence[InspectedCase]) -> None:
    if not cases:
        return
    signatures = np.array([case.signature for case in cases])
    for first, second in np.argwhere(signatures @ signatures.T > DUPLICATE_CORRELATION).tolist():
        if first != second:
            duplicate = cases[second]
            cases[first].flags.append(f"A duplicate of the {duplicate.part} scan {duplicate.name}.")
