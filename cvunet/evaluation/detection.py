"""Match findings files to reference masks, and tabulate the outcomes per patient and lesion."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.core.labels import LabelSet
from cvunet.datasets import lesion_table
from cvunet.datasets.case_files import get_mask_path
from cvunet.datasets.manifest import Manifest
from cvunet.evaluation import matching
from cvunet.evaluation.inputs import pair_predictions
from cvunet.evaluation.matching import CaseOutcome, HitRule, LabelRoles, LesionOutcome
from cvunet.io.findings import SUFFIX, DetectionResult, get_findings_path
from cvunet.io.images import read_grid
from cvunet.io.label_maps import is_segment_file, read_labels
from cvunet.io.tables import Row
from cvunet.morphology.lesions import Lesion

# The maximum distance between a position in the location table and its lesion's surface.
LOCATION_TOLERANCE_MM = 3.0
# A reference with more components is a vessel mask or a scan, not an aneurysm mask.
MAX_LESION_COUNT = 100
_MEASURED_COLUMNS = ("diameter_mm", "found", "score")
LESION_COLUMNS = ("case", *lesion_table.POSITION_COLUMNS, "location", *_MEASURED_COLUMNS)


def pair_findings(
    references: Mapping[str, Path], directory: Path, predicted_only: bool
) -> dict[str, Path]:
    """Return each case's findings file. Raise `CVUNetError` if one is missing or stale."""

    def describe_missing_file(case: str) -> str:
        return f"{get_findings_path(directory, case)} is missing, which is not a negative result"

    paths = sorted(directory.glob(f"[!.]*{SUFFIX}"))
    files = {path.name.removesuffix(SUFFIX): path for path in paths}
    pairs = pair_predictions(references, files, predicted_only, describe_missing_file)
    if missing := [case for case in references if case not in pairs]:
        log.warning("Skipped cases that have no findings file: %s.", ", ".join(missing[:10]))
    manifest = Manifest(directory)
    for path in pairs.values():
        manifest.get_provenance(path.name)
    return pairs


def match_files(
    reference: Path, findings: Path, label_set: LabelSet | None, roles: LabelRoles, rule: HitRule
) -> CaseOutcome:
    """Match the `findings` file to the lesions in the `reference` file.

    Raise `CVUNetError` if the reference is not an aneurysm mask, or a finding lies outside it.
    """
    result, mask = DetectionResult.load(findings), _read_reference(reference, findings, label_set)
    if len(lesions := roles.find_lesions(mask)) > MAX_LESION_COUNT:
        raise CVUNetError(
            f"{reference} has {len(lesions)} components, but an aneurysm mask has at most "
            f"{MAX_LESION_COUNT}. If it has several labels, select the aneurysm labels with -l."
        )
    is_inside = (
        mask.grid.contains_point(np.array(each.center_lps_mm), 1) for each in result.findings
    )
    if not all(is_inside) and not is_segment_file(reference):
        raise CVUNetError(
            f"{findings} has a finding outside {reference}. Check that both belong to one case, "
            "and that centers are in LPS millimeters."
        )
    result = matching.drop_unlabeled_findings(result, mask, roles.unlabeled)
    return matching.match_case(result, lesions, rule, roles.find_treated_lesions(mask))


def _read_reference(reference: Path, findings: Path, label_set: LabelSet | None) -> Volume:
    """Read `reference` onto the predicted mask's grid, which defines the findings' world space.

    A reference that does not fit that grid, such as a resampled one, keeps its own grid.
    """
    mask = get_mask_path(findings.parent, findings.name.removesuffix(SUFFIX))
    with suppress(CVUNetError):
        if mask.is_file():
            return read_labels(reference, label_set, read_grid(mask))
    return read_labels(reference, label_set)


def assign_locations(outcomes: Mapping[str, CaseOutcome], table: Path) -> dict[LesionOutcome, str]:
    """Return each lesion's location, if `table` has it. Rows of treated aneurysms are skipped."""
    names: dict[LesionOutcome, str] = {}
    for case, locations in lesion_table.read_locations(table, outcomes).items():
        for location in locations:
            match = _find_lesion(outcomes[case], location.position_lps_mm)
            if isinstance(match, Lesion):
                continue
            if match is None or names.setdefault(match, location.name) != location.name:
                raise CVUNetError(
                    f"{table.name}, line {location.line}: the row does not identify one of the "
                    f"{len(outcomes[case].lesions)} aneurysm(s) of {case}. Use one row per "
                    f"aneurysm, with its center in {', '.join(lesion_table.POSITION_COLUMNS)}."
                )
    return names


def _find_lesion(case: CaseOutcome, position: np.ndarray | None) -> LesionOutcome | Lesion | None:
    """Return the untreated or treated lesion at `position`, or the only one if that is None."""
    candidates: list[LesionOutcome | Lesion] = [*case.lesions, *case.treated]
    if position is None or not candidates:
        return candidates[0] if candidates and len(case.lesions) <= 1 else None
    distances = np.linalg.norm([each.center_lps_mm - position for each in candidates], axis=1)
    gaps = distances - [each.diameter_mm / 2 for each in candidates]
    return candidates[gaps.argmin()] if gaps.min() <= LOCATION_TOLERANCE_MM else None


def make_patient_row(name: str, case: CaseOutcome) -> Row:
    """Return the row of patients.csv for the case `name`."""
    counts = {"aneurysms": len(case.lesions), "found": sum(each.found for each in case.lesions)}
    return {
        "case": name,
        "outcome": case.verdict,
        **counts,
        "false_positives": case.false_positives,
    }


def make_lesion_row(name: str, lesion: LesionOutcome, location: str) -> Row:
    """Return the row of lesions.csv for a lesion of the case `name`."""
    values = round(lesion.diameter_mm, 2), int(lesion.found), lesion.score
    position = lesion_table.make_location_row(lesion.center_lps_mm, location)
    return {"case": name, **position, **dict(zip(_MEASURED_COLUMNS, values, strict=True))}
