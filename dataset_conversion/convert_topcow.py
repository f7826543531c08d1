"""Create a raw dataset from TopCoW 2024's circle of Willis labels, from its MRA or its CTA.

The download has imagesTr/topcow_mr_NNN_0000.nii.gz and cow_seg_labelsTr/topcow_mr_NNN.nii.gz, and
the same for ct. Both modalities get the same test patients. 3rd-A2 has the value 15 in the download
and 13 in the dataset, because nnU-Net requires consecutive values.
"""

import numpy as np
from options import TEST_FRACTION, create_conversion_parser, write_dataset

from cvunet.cli.common import Arguments, Parser, define_command
from cvunet.core.errors import CVUNetError
from cvunet.datasets.case_files import group_channels, list_image_files
from cvunet.datasets.dataset import Case
from cvunet.datasets.splits import select_holdout_cases
from cvunet.io.images import Scan

LABELS = {
    **{"BA": 1, "R-PCA": 2, "L-PCA": 3, "R-ICA": 4, "R-MCA": 5, "L-ICA": 6, "L-MCA": 7},
    **{"R-Pcom": 8, "L-Pcom": 9, "Acom": 10, "R-ACA": 11, "L-ACA": 12, "3rd-A2": 13},
}
THIRD_A2_ORIGINAL_VALUE = 15
CHANNELS = {"mr": "TOF-MRA", "ct": "CTA"}


def create_parser() -> Parser:
    parser = create_conversion_parser("TopCoW", __doc__, "TopCoW2024 --modality ct")
    parser.add_argument("--modality", choices=CHANNELS, default="mr", help="default: mr")
    parser.add_argument(
        "--original-values", action="store_true", help="keep 3rd-A2 at 15, for TopCoW's own tools"
    )
    return parser


def read_consecutive_labels(case: Case, scan: Scan) -> np.ndarray:
    """Read the label map of `case`, with 3rd-A2 remapped from 15 to 13."""
    label_map = case.read_aligned_label(scan)
    return np.where(label_map == THIRD_A2_ORIGINAL_VALUE, LABELS["3rd-A2"], label_map)


@define_command(create_parser)
def main(arguments: Arguments) -> None:
    prefix, labels = f"topcow_{arguments.modality}_", arguments.download / "cow_seg_labelsTr"
    scans = group_channels(list_image_files(arguments.download / "imagesTr"))
    cases = [
        Case(name, tuple(paths), labels / f"{name}.nii.gz", {"patient": name.removeprefix(prefix)})
        for name, paths in scans.items()
        if name.startswith(prefix)
    ]
    if not cases:
        raise CVUNetError(f"{arguments.download} has no imagesTr/{prefix}NNN_0000.nii.gz.")
    subjects = {case.patient: case.patient for case in cases}
    test_subjects = select_holdout_cases(subjects, TEST_FRACTION, arguments.seed)
    original_values = {"3rd-A2": THIRD_A2_ORIGINAL_VALUE} if arguments.original_values else {}
    write_dataset(
        arguments,
        cases,
        channel_names=[CHANNELS[arguments.modality]],
        label_names=LABELS | original_values,
        read_case_label=None if original_values else read_consecutive_labels,
        test_cases={case.name for case in cases if case.patient in test_subjects},
    )


if __name__ == "__main__":
    raise SystemExit(main())
