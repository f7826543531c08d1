"""Create a raw dataset from COSTA, the multicenter TOF-MRA vessel set, with its own test split.

A center's directory may be the parent or a child of imagesTr, labelsTr, imagesTs and labelsTs. The
center is stored in cases.csv, and prefixed to case names that occur in several centers.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from options import define_converter, write_dataset

from cvunet.cli.common import Arguments
from cvunet.core.errors import CVUNetError, collect_errors, raise_errors
from cvunet.datasets.case_files import list_image_files
from cvunet.datasets.dataset import Case
from cvunet.workflows.import_dataset import pair_scans_with_labels


def find_part_cases(download: Path, part: str, errors: list[object]) -> list[Case]:
    """Return the cases of all centers for `part`, which is "Tr" or "Ts"."""
    cases = []
    for pattern in (f"images{part}", f"[!.]*/images{part}", f"images{part}/[!.]*"):
        for images in sorted(filter(Path.is_dir, download.glob(pattern))):
            components = images.relative_to(download).parts
            labels = download / "/".join(components).replace(f"images{part}", f"labels{part}")
            center = "".join(name for name in components if name != f"images{part}") or "COSTA"
            with collect_errors(errors):
                paired = pair_scans_with_labels(images, labels) if list_image_files(images) else []
                cases += [replace(case, metadata={"centre": center}) for case in paired]
    return cases


@define_converter("COSTA", __doc__, "COSTA-Dataset-v1", has_test_set=True)
def main(arguments: Arguments) -> None:
    errors: list[object] = []
    training, test = (find_part_cases(arguments.download, part, errors) for part in ("Tr", "Ts"))
    raise_errors(str(arguments.download), errors)
    if not training:
        raise CVUNetError(f"{arguments.download} has no scans in imagesTr or CENTER/imagesTr.")
    name_counts = Counter(case.name for case in training + test)
    cases = training + test
    for index, case in enumerate(cases):
        if name_counts[case.name] > 1:
            cases[index] = replace(case, name=f"{case.metadata['centre']}_{case.name}")
    test_cases = {case.name for case in cases[len(training) :]}
    write_dataset(arguments, cases, binarize=True, test_cases=test_cases)


if __name__ == "__main__":
    raise SystemExit(main())
