"""fold_N/validation: the masks or findings of a fold's held-out cases, without postprocessing."""

from collections.abc import Iterable
from pathlib import Path

from cvunet.core.plans import Fold
from cvunet.core.storage import read_json
from cvunet.datasets.case_files import get_mask_path
from cvunet.datasets.dataset import Case
from cvunet.datasets.manifest import PREDICTION_KIND, Manifest, claim_outputs
from cvunet.inference.model_directory import get_fold_directory
from cvunet.io.findings import get_findings_path

VALIDATION_DIRECTORY = "validation"
# The files of version 0.4.0, which had no manifest.
_LEGACY_CASES_FILE = "cases.json"
_LEGACY_SUFFIXES = (".nii.gz", ".npz", ".warnings.txt", ".findings.json", ".mrk.json", ".html")
_LEGACY_REPORTS = {
    "evaluation": ("metrics.csv", "summary.json"),
    "detection evaluation": ("patients.csv", "lesions.csv", "summary.json", "report.html"),
}


def get_validation_directory(model: Path, fold: Fold) -> Path:
    return get_fold_directory(model, fold) / VALIDATION_DIRECTORY


def record_cases(directory: Path, cases: Iterable[Case]) -> None:
    """Record the held-out cases, and the masks or findings that training just wrote for them."""
    digests = {case.name: case.digest for case in cases}
    adopt_legacy_files(directory)
    with claim_outputs(directory, PREDICTION_KIND, ()) as outputs:
        for case in digests:
            paths = get_mask_path(directory, case), get_findings_path(directory, case)
            outputs.record_files([path.name for path in paths], case)
        outputs.record_validation_cases(digests)


def read_recorded_cases(directory: Path) -> dict[str, str]:
    """Return the digest that each held-out case had when its mask was written."""
    if (digests := Manifest(directory).validation_cases) is not None:
        return digests
    legacy_path = directory / _LEGACY_CASES_FILE
    return read_json(legacy_path) if legacy_path.is_file() else {}


def adopt_legacy_files(directory: Path) -> None:
    """Create the missing manifest of a version 0.4.0 validation directory."""
    manifest = Manifest(directory)
    if manifest.validation_cases is not None or not (digests := read_recorded_cases(directory)):
        return
    for kind, names in _LEGACY_REPORTS.items():
        if (directory / names[0]).is_file():
            with claim_outputs(directory, kind, ()) as outputs:
                outputs.record_files(names)
    with claim_outputs(directory, PREDICTION_KIND, ()) as outputs:
        for case in digests:
            outputs.record_files([case + suffix for suffix in _LEGACY_SUFFIXES], case)
        outputs.record_validation_cases(digests)
