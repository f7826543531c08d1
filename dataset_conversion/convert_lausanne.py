"""Create a raw dataset from the Lausanne TOF-MRA aneurysm cohort (OpenNeuro ds003949, BIDS).

Each session is a case, and a subject's sessions stay together. A session's lesion files are merged;
a session without any is a healthy control, or is skipped if its subject is a patient (sub-482).
Up to sub-449 the masks are spheres around the aneurysms, so they overestimate lesion size. The
`masks` column of cases.csv gives each case's mask type.
"""

from pathlib import Path

import numpy as np
from options import define_converter, write_dataset

from cvunet.cli.common import Arguments
from cvunet.core.console import log
from cvunet.core.errors import CVUNetError, raise_errors
from cvunet.datasets.dataset import Case
from cvunet.io.images import Scan, read_label_map
from cvunet.io.tables import read_table

MAX_SPHERE_SUBJECT_INDEX = 449
# Hard-coded, because a partial download may lack participants.tsv.
UNLABELED_PATIENT = "sub-482"


def get_mask_directory(scan: Path) -> Path:
    root = scan.parents[3]
    return root / "derivatives" / "manual_masks" / scan.parent.relative_to(root)


def list_lesion_files(scan: Path) -> list[Path]:
    return sorted(get_mask_directory(scan).glob("sub-*_desc-Lesion_*_mask.nii.gz"))


def read_merged_lesions(case: Case, scan: Scan) -> np.ndarray:
    """Return the union of the lesion masks of `case`, on the grid of `scan`."""
    merged = np.zeros(scan.grid.shape, np.uint8)
    for path in list_lesion_files(case.images[0]):
        merged |= read_label_map(path).align_to(scan.grid, str(path), scan.name).array > 0
    return merged


def find_patients(download: Path, scans: list[Path]) -> set[str]:
    """Return the subjects that have an aneurysm, by participants.tsv or by a lesion file."""
    table = download / "participants.tsv"
    rows = read_table(table, "participant_id") if table.is_file() else []
    listed = {row["participant_id"] for row in rows if "patient" in map(str.lower, row.values())}
    labeled = {scan.parents[2].name for scan in scans if list_lesion_files(scan)}
    return {UNLABELED_PATIENT, *listed, *labeled}


def create_case(scan: Path) -> Case:
    """Create the case of `scan`, with its subject, diagnosis and mask type as metadata."""
    subject = scan.parents[2].name
    has_spheres = int(subject.removeprefix("sub-")) <= MAX_SPHERE_SUBJECT_INDEX
    kind = "empty" if not list_lesion_files(scan) else "spheres" if has_spheres else "voxelwise"
    metadata = {"patient": subject, "disease": "control" if kind == "empty" else "aneurysm"}
    return Case(scan.name.removesuffix("_angio.nii.gz"), (scan,), None, {**metadata, "masks": kind})


@define_converter("Lausanne", __doc__, "ds003949")
def main(arguments: Arguments) -> None:
    scans = sorted(arguments.download.glob("sub-[0-9]*/ses-*/anat/sub-*_angio.nii.gz"))
    if not scans:
        raise CVUNetError(f"{arguments.download} has no sub-N/ses-D/anat/*_angio.nii.gz.")
    # Controls have this directory too, so a partial download cannot mislabel patients as controls.
    missing = [path for path in map(get_mask_directory, scans) if not path.is_dir()]
    raise_errors("The download", [f"{path} is missing. Download it." for path in missing])
    patients = find_patients(arguments.download, scans)
    cases = []
    for case in map(create_case, scans):
        if case.patient in patients and case.metadata["masks"] == "empty":
            log.warning("%s is excluded: it is a patient's scan and has no lesion mask.", case.name)
        else:
            cases.append(case)
    labels = {"label_names": {"aneurysm": 1}, "label_roles": {"aneurysm": "lesion"}}
    write_dataset(arguments, cases, read_case_label=read_merged_lesions, **labels)


if __name__ == "__main__":
    raise SystemExit(main())
