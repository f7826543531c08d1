"""A raw dataset in nnU-Net v2's layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from cvunet.core.errors import CVUNetError, collect_errors, raise_errors
from cvunet.core.labels import LabelSet
from cvunet.core.parallel import map_cases
from cvunet.core.paths import find_raw_dataset
from cvunet.core.storage import PathLike, compute_digest
from cvunet.datasets import case_files, case_table
from cvunet.datasets.case_files import get_label_stem, get_stem, normalize_case_name
from cvunet.datasets.dataset_json import read_description
from cvunet.datasets.pairing import pair_cases
from cvunet.datasets.scan_search import list_scans, read_subject_key
from cvunet.datasets.subjects import SubjectKey, get_name_keys, group_by_keys, select_dicom_keys
from cvunet.io.images import Scan, compute_image_digest, get_extension, read_scan
from cvunet.io.label_maps import read_labels
from cvunet.io.tables import find_table

DatasetName = PathLike | int


@dataclass(frozen=True)
class Case:
    """One scan with its label.

    Attributes:
        name: The case name.
        images: One file or DICOM directory per channel.
        label: The label file, if any.
        metadata: Attributes, `exclude` and `patient`. Safe to output after `assign_subjects`.
        subject_keys: Identifiers of the subject, which must never be output.
    """

    name: str
    images: tuple[Path, ...]
    label: Path | None
    metadata: Mapping[str, str] = field(default_factory=dict)
    subject_keys: frozenset[SubjectKey] = field(default=frozenset(), repr=False)

    @property
    def patient(self) -> str:
        """Return the subject's pseudonym, which `assign_subjects` sets."""
        return self.metadata.get("patient", self.name)

    @property
    def excluded(self) -> bool:
        return self.metadata.get("exclude") == "yes"

    @cached_property
    def digest(self) -> str:
        """Return a digest of the image and label files' content."""
        return compute_digest(*map(compute_image_digest, filter(None, [*self.images, self.label])))

    def read(self, labels: LabelSet) -> tuple[Scan, np.ndarray]:
        """Return the scan and its class map, on one canonical grid."""
        scan = read_scan(self.images)
        return scan, labels.to_classes(self.read_aligned_label(scan, labels), self.label)

    def read_aligned_label(self, scan: Scan, labels: LabelSet | None = None) -> np.ndarray:
        """Return the label map on the grid of `scan`. `labels` maps segment names to values."""
        if self.label is None:
            raise CVUNetError(f"Case '{self.name}' has no label file. Add one.")
        return read_labels(self.label, labels, scan.grid, scan.name).array


@dataclass(frozen=True)
class RawDataset:
    """A dataset's description and cases. `training` and `test` omit the excluded cases."""

    directory: Path
    channels: tuple[str, ...]
    labels: LabelSet
    listed_training: tuple[Case, ...]
    listed_test: tuple[Case, ...]

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def training(self) -> list[Case]:
        return [case for case in self.listed_training if not case.excluded]

    @property
    def test(self) -> list[Case]:
        return [case for case in self.listed_test if not case.excluded]


def open_dataset(dataset: DatasetName, *, check_contents: bool = False) -> RawDataset:
    """Find `dataset` by name, number or path, and check its layout.

    No voxels are read, unless `check_contents` is set and the layout has errors. The errors in the
    files are then reported with them.
    """
    directory = find_raw_dataset(dataset)
    description = read_description(directory / "dataset.json")
    errors: list[object] = []
    if description.path_map is None:
        training = find_part_cases(directory, "Tr", description.file_ending, errors)
    else:
        training = [Case(name, *files) for name, files in description.path_map.items()]
        errors += [
            f"{path.name}, which dataset.json names for '{case.name}', does not exist."
            for case in training
            for path in (*case.images, case.label)
            if path and not path.exists()
        ]
    cases = training + find_part_cases(directory, "Ts", description.file_ending, errors)
    errors += [
        f"{case.images[0]}: case '{case.name}' has {len(case.images)} channel file(s), but "
        f"dataset.json lists {len(description.channels)}. Name them {case.name}_0000, "
        f"{case.name}_0001, …; convert_decathlon.py splits 4D files."
        for case in cases
        if len(case.images) != len(description.channels)
    ]
    with collect_errors(errors):
        cases = assign_subjects(apply_case_table(cases, find_table(directory, "cases")))
    parts = tuple(cases[: len(training)]), tuple(cases[len(training) :])
    raw_dataset = RawDataset(directory, description.channels, description.labels, *parts)

    def check_case(case: Case) -> None:
        if case.label and all(path.exists() for path in (*case.images, case.label)):
            case.read(description.labels)

    if errors and check_contents:
        with collect_errors(errors):
            map_cases(check_case, raw_dataset.training, "Checking")
    raise_errors(str(directory), errors)
    if not raw_dataset.training:
        raise CVUNetError(f"{directory} has no training cases in imagesTr, or all are excluded.")
    return raw_dataset


def apply_case_table(cases: Sequence[Case], path: Path | None) -> list[Case]:
    """Return `cases` with metadata and subject keys from the table at `path`, if there is one."""
    records = case_table.read_case_table(path, {case.name for case in cases}) if path else {}
    fields = {name: record._asdict() for name, record in records.items()}
    return [replace(case, **fields.get(case.name, {})) for case in cases]


def assign_subjects(cases: Sequence[Case]) -> list[Case]:
    """Group `cases` by table, name and DICOM header, and set each one's `patient` to a pseudonym.

    The pseudonym is the name of the subject's first case. Unlike a digest, it cannot be inverted.
    """
    keys: dict[str, set[SubjectKey]] = {}
    for case in sorted(cases, key=lambda case: case.name):
        keys[case.name] = {*case.subject_keys, *get_name_keys(case.name)}
        if "patient" in case.metadata:
            keys[case.name] |= case_table.get_patient_keys(case.patient)
    patient_ids = {
        case.name: None if get_extension(case.images[0]) else read_subject_key(case.images[0])
        for case in cases
    }
    dicom_keys = select_dicom_keys(patient_ids, identified={name for name in keys if keys[name]})
    for name, case_keys in keys.items():
        case_keys |= dicom_keys[name]
        if not any(kind == "patient" for kind, _ in case_keys):
            case_keys.add(("case", normalize_case_name(name)))
    subjects = group_by_keys(keys)
    return [
        replace(
            case,
            metadata={**case.metadata, "patient": subjects[case.name]},
            subject_keys=frozenset(keys[case.name]),
        )
        for case in cases
    ]


def find_parent_dataset(label: Path) -> Path | None:
    """Return the directory of the raw dataset that contains the file `label`, or None."""
    directory = label.absolute().parent
    return directory.parent if case_files.is_case_directory(directory, "labels") else None


def find_dataset_labels(label: Path) -> LabelSet | None:
    """Return the label set of the raw dataset that contains the file `label`, or None."""
    dataset = find_parent_dataset(label)
    return read_description(dataset / "dataset.json").labels if dataset else None


def get_case_paths(
    directory: Path, part: str, case: str, channel_count: int = 1
) -> tuple[list[Path], Path]:
    """Return the image paths and the label path of `case`. `part` is "Tr" or "Ts"."""
    stem = directory / f"images{part}" / case
    images = [Path(f"{stem}_{index:04}.nii.gz") for index in range(channel_count)]
    return images, directory / f"labels{part}" / f"{case}.nii.gz"


def find_part_cases(directory: Path, part: str, extension: str, errors: list[object]) -> list[Case]:
    """Return the cases in the image and label directories of `part`, which is "Tr" or "Ts".

    `extension` is the dataset's `file_ending`. Unpaired files are appended to `errors`.
    """
    image_directory, label_directory = directory / f"images{part}", directory / f"labels{part}"
    scans = list_scans(image_directory) if image_directory.is_dir() else []
    has_labels = label_directory.is_dir() and (scans or part == "Tr")
    masks = case_files.list_label_files(label_directory) if has_labels else []
    images = case_files.group_channels(_prefer_extension(extension, scans), errors)
    labels = case_files.index_by_stem(_prefer_extension(extension, masks), errors)
    pairs, missing, unmatched = pair_cases(images, labels, errors)
    if extension in map(get_extension, scans):
        # As in nnU-Net, an unpaired file in another format is not a case.
        unmatched = [path for path in unmatched if get_extension(path) == extension]
        missing = [case for case in missing if get_extension(images[case][0]) == extension]
    errors += [
        f"{images[case][0]} has no label. Add {label_directory / case}.nii.gz."
        for case in missing
        if part == "Tr"
    ]
    errors += [
        f"{path} has no image. Add {image_directory / get_label_stem(path)}_0000.nii.gz."
        for path in unmatched
    ]
    return [Case(case, tuple(images[case]), pairs.get(case)) for case in sorted([*pairs, *missing])]


def _prefer_extension(extension: str, files: list[Path]) -> list[Path]:
    """Omit each file that has the stem of a file with `extension`, but another extension."""
    preferred = {path for path in files if get_extension(path) == extension}
    stems = set(map(get_stem, preferred))
    return [path for path in files if path in preferred or get_stem(path) not in stems]
