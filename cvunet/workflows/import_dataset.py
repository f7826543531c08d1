"""Import of directories of scans and labels as a raw dataset."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from cvunet.core.console import format_count, log
from cvunet.core.errors import CVUNetError, raise_errors
from cvunet.core.geometry import Volume
from cvunet.core.labels import LabelSet, RoleDeclarations, find_min_integer_type, list_label_values
from cvunet.core.parallel import map_cases
from cvunet.core.storage import PathLike
from cvunet.datasets import case_table
from cvunet.datasets.case_files import find_label_files, group_channels, normalize_case_name
from cvunet.datasets.dataset import Case, apply_case_table, assign_subjects, get_case_paths
from cvunet.datasets.dataset_json import write_description
from cvunet.datasets.dataset_writing import resolve_new_dataset, stage_dataset
from cvunet.datasets.pairing import pair_cases
from cvunet.datasets.scan_search import list_scans, require_scans
from cvunet.datasets.splits import SPLIT_SEED, select_holdout_cases
from cvunet.io.images import Scan, read_scan, write_volume
from cvunet.io.label_maps import infer_label_set
from cvunet.io.tables import write_table
from cvunet.preprocessing.intensity import is_ct_channel

# More distinct values than this suggest an interpolated mask.
MAX_UNNAMED_LABELS = 64


def import_dataset(
    name: PathLike,
    images: PathLike,
    labels: PathLike,
    *,
    channel_names: Sequence[str] | None = None,
    label_names: Mapping[str, int] | None = None,
    label_roles: RoleDeclarations | None = None,
    metadata: PathLike | None = None,
    test_share: float = 0.0,
    seed: int = SPLIT_SEED,
    binarize: bool = False,
    skip_unlabelled: bool = False,
    series: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
) -> Path:
    """Check scans and labels, and copy them into a new raw dataset as NIfTI.

    The inputs are not modified, and a failed import leaves no files.

    Args:
        name: A dataset name in `cvunet_raw`, or a path.
        images: The directory of scans: image files or DICOM directories.
        labels: The directory of label files, which are paired with the scans by name.
        channel_names: One name per channel. By default "CTA" or "MRA", from the intensities.
        label_names: Label values by name. By default, from segment names or the values found.
        label_roles: Roles and sides by label name, such as `{"sac": "lesion"}`.
        metadata: A case table (CSV or Excel) with a `case` column.
        test_share: The fraction of cases to hold out for testing, by subject.
        seed: The seed of the test split.
        binarize: Map every label value above 0 to 1.
        skip_unlabelled: Skip scans without a label instead of raising an error.
        series: The DICOM series to read from each study, by number or description.
        overwrite: Replace an existing dataset of that name.
        workers: The number of threads, or None for the default.

    Returns:
        The dataset's directory.

    Raises:
        CVUNetError: If the dataset exists and cannot be replaced, or an input is unpaired,
            unreadable or inconsistent.
    """
    inputs = filter(None, (images, labels, metadata))
    directory = resolve_new_dataset(name, overwrite=overwrite, inputs=inputs)
    cases = pair_scans_with_labels(Path(images), Path(labels), skip_unlabelled=skip_unlabelled)
    import_cases(
        directory,
        apply_case_table(cases, Path(metadata) if metadata else None),
        channel_names=channel_names,
        label_names=label_names,
        label_roles=label_roles,
        test_share=test_share,
        seed=seed,
        binarize=binarize,
        workers=workers,
        read_case_scan=lambda case: read_scan(case.images, series),
    )
    return directory


def import_cases(
    directory: Path,
    cases: Sequence[Case],
    *,
    channel_names: Sequence[str] | None = None,
    label_names: Mapping[str, int] | None = None,
    label_roles: RoleDeclarations | None = None,
    test_share: float = 0.0,
    seed: int = SPLIT_SEED,
    binarize: bool = False,
    workers: int | None = None,
    test_cases: Collection[str] | None = None,
    read_case_scan: Callable[[Case], Scan] = lambda case: read_scan(case.images),
    read_case_label: Callable[[Case, Scan], np.ndarray | None] | None = None,
) -> None:
    """Write `cases` as a raw dataset in `directory`. See `import_dataset` for the shared options.

    `test_cases` names the test cases and overrides `test_share`. `read_case_scan` and
    `read_case_label` replace the default readers. The latter returns a label map on the scan's
    grid, or None for an unlabeled test case.
    """
    channel_count = len(channel_names or cases[0].images)
    name_counts = Counter(normalize_case_name(case.name) for case in cases)
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise CVUNetError(f"Several scans have the case names {duplicates[:10]}. Rename them.")
    if not (label_names or binarize or read_case_label):
        label_names = _infer_label_names(cases)
    declared_labels = LabelSet.from_names(label_names, roles=label_roles) if label_names else None
    has_metadata = any(case.metadata or case.subject_keys for case in cases)
    cases = assign_subjects(cases)
    subject_count = len({case.patient for case in cases})
    if test_cases is None:
        patients = {case.name: case.patient for case in cases if not case.excluded}
        test_cases = _read_test_cases(cases, test_share)
        test_cases = test_cases or select_holdout_cases(patients, test_share, seed)
        if test_share and not test_cases:
            log.warning("No case is held out for testing, because all belong to one subject.")

    parts = {case.name: "Ts" if case.name in test_cases else "Tr" for case in cases}

    def import_case(case: Case) -> tuple[list[int], list[bool]]:
        scan = read_case_scan(case)
        if (count := len(scan.channels)) != channel_count:
            raise CVUNetError(f"{scan.name} has {count} channel(s), expected {channel_count}.")
        label_map = read_case_label(case, scan) if read_case_label else None
        if case.label and not read_case_label:
            label_map = case.read_aligned_label(scan, None if binarize else declared_labels)
        if binarize and label_map is not None:
            label_map = (label_map > 0).view(np.uint8)
        return _copy_case(case, scan, label_map, staging, parts[case.name])

    with stage_dataset(directory, parts, channel_count) as staging:
        values, is_ct = zip(*map_cases(import_case, cases, "Importing", workers), strict=True)
        label_set = _resolve_label_set(values, declared_labels, label_roles)
        modalities = ["CTA" if fraction > 0.5 else "MRA" for fraction in np.mean(is_ct, axis=0)]
        write_description(staging, channel_names or modalities, label_set)
        if has_metadata or subject_count < len(cases):
            rows = [{"case": case.name, **case.metadata} for case in cases]
            write_table(staging / case_table.FILE_NAME, rows)
    log.info(
        "%s for training and %d for testing, of %s; channels %s; labels %s: %s",
        format_count(len(cases) - len(test_cases), "case"),
        len(test_cases),
        format_count(subject_count, "subject"),
        ", ".join(channel_names or modalities),
        ", ".join(f"{label.name}={label.values[0]}" for label in label_set.foreground),
        directory,
    )


def pair_scans_with_labels(
    images: Path, labels: Path, *, skip_unlabelled: bool = False
) -> list[Case]:
    """Return a case per labeled scan. Raise `CVUNetError` for unpaired or ambiguous files."""
    if images.resolve() == labels.resolve():
        raise CVUNetError(f"`images` and `labels` are both {images}. Use two directories.")
    scans, errors = group_channels(require_scans(images, list_scans(images))), list[object]()
    pairs, missing, unmatched = pair_cases(scans, find_label_files(labels), errors)
    errors += [f"The label {path.name} has no scan. Rename or remove it." for path in unmatched]
    errors += [
        f"The scan {scans[case][0].name} has no label. Add one, or pass --skip-unlabelled."
        for case in missing
        if not skip_unlabelled
    ]
    raise_errors("The pairing of scans and labels", errors)
    if missing:
        log.info("Skipped %s without a label.", format_count(len(missing), "scan"))
    return [Case(case, tuple(scans[case]), pairs[case]) for case in sorted(pairs)]


def _read_test_cases(cases: Sequence[Case], test_share: float) -> list[str]:
    """Return the cases whose `split` or `set` cell in the case table is "test"."""
    test_cases, training_cases = list[Case](), list[Case]()
    for case in (case for case in cases if not case.excluded):
        split = case.metadata.get("split") or case.metadata.get("set", "")
        (test_cases if split.casefold().startswith("test") else training_cases).append(case)
    if test_cases and test_share:
        raise CVUNetError("The case table assigns test cases. Omit --test-share, or that column.")
    subjects = {case.patient for case in test_cases}
    if leaks := [case.name for case in training_cases if case.patient in subjects]:
        raise CVUNetError(
            f"The case table assigns {leaks[:5]} to training, and other cases of the same subject "
            "to testing. Put all cases of a subject on one side."
        )
    return [case.name for case in test_cases]


def _copy_case(
    case: Case, scan: Scan, label_map: np.ndarray | None, directory: Path, part: str
) -> tuple[list[int], list[bool]]:
    """Write one case. Return its label values, and for each channel whether it is CT."""
    for warning in scan.warnings:
        log.warning("%s: %s", case.name, warning)
    if scan.dicom:
        log.info("%s: %s", case.name, scan.dicom.title)
    image_paths, label_path = get_case_paths(directory, part, case.name, len(scan.channels))
    # NIfTI files are rewritten too, because header text and extensions may identify the patient.
    for channel, target in zip(scan.channels, image_paths, strict=True):
        volume = Volume(channel, scan.grid).align_to(scan.stored_grid)
        write_volume(target, volume, geometry_from=case.images[0])
    values = []
    if label_map is not None:
        values = list_label_values(label_map)
        dtype = find_min_integer_type(min(values, default=0), max(values, default=0))
        label = Volume(label_map.astype(dtype), scan.grid).align_to(scan.stored_grid)
        write_volume(label_path, label, geometry_from=image_paths[0])
    return values, [is_ct_channel("", channel) for channel in scan.channels]


def _infer_label_names(cases: Sequence[Case]) -> dict[str, int]:
    """Return values by segment name, which is empty unless the labels are segment files."""
    if not (labels := infer_label_set(case.label for case in cases if case.label)):
        return {}
    ignored = {} if labels.ignore_value is None else {"ignore": labels.ignore_value}
    return dict(zip(labels.names, labels.values, strict=True)) | ignored


def _resolve_label_set(
    case_values: Sequence[list[int]], labels: LabelSet | None, roles: RoleDeclarations | None
) -> LabelSet:
    """Check that `labels` names all of `case_values`, or generate names if it is None."""
    values = sorted(set().union(*case_values))
    if labels:
        known_values = {*labels.expand_values(labels.values), labels.ignore_value}
        if unnamed := [value for value in values if value not in known_values]:
            raise CVUNetError(f"The label values {unnamed[:10]} have no name in --label-names.")
        return labels
    if not values:
        raise CVUNetError("Every label map in --labels contains only 0. Pass nonempty masks.")
    if len(values) > MAX_UNNAMED_LABELS or (len(values) > 1 and max(map(len, case_values)) == 1):
        raise CVUNetError(
            f"The labels contain {len(values)} values, {values[:10]}, which may all mean "
            "'vessel'. If so, pass --binarize; if not, name them with --label-names."
        )
    names = {"vessel" if len(values) == 1 else f"label_{value}": value for value in values}
    return LabelSet.from_names(names, roles=roles)
