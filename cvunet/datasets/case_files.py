"""Listing of image and label files, and their case names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError, raise_errors
from cvunet.io import nifti
from cvunet.io.dicom.files import SUFFIXES, is_segmentation
from cvunet.io.images import EXTENSIONS, UNSUPPORTED_EXTENSIONS, get_extension

MANIFEST_NAME = ".cvunet-manifest.json"
MAX_LISTED_ITEMS = 10
CASE_DIRECTORIES = ("imagesTr", "labelsTr", "imagesTs", "labelsTs")
_CHANNEL_SUFFIX = re.compile(r"(.+)_(\d{4})")


def format_list(items: Sequence[str], separator: str = ", ") -> str:
    """Join the first `MAX_LISTED_ITEMS` of `items`, and append the count of omitted items."""
    rest = [f"and {len(items) - MAX_LISTED_ITEMS} more"] if len(items) > MAX_LISTED_ITEMS else []
    return separator.join([*items[:MAX_LISTED_ITEMS], *rest])


def get_stem(path: Path) -> str:
    """Return the name without image extension. Other dots, as in a DICOM UID, are kept."""
    dicom_suffix = path.suffix if path.suffix.lower() in SUFFIXES else ""
    return path.name[: -len(get_extension(path) or dicom_suffix) or None]


def normalize_case_name(name: str) -> str:
    """Normalize whitespace, Unicode form and letter case, as file systems and spreadsheets do."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def list_image_files(location: Path) -> list[Path]:
    """Return `location` if it is a file, else the non-hidden image files in it.

    A .hdr/.img pair is listed once, by its header.
    """
    if location.is_file():
        return [location]
    if not location.is_dir():
        raise CVUNetError(f"{location} does not exist.")
    return sorted(
        path
        for path in location.iterdir()
        if not path.name.startswith(".")
        and (extension := get_extension(path))
        and not path.is_dir()
        and not (
            extension in nifti.DATA_EXTENSIONS
            and nifti.find_companion(path, nifti.HEADER_EXTENSIONS)
        )
    )


def group_channels(
    files: Iterable[Path], errors: list[object] | None = None
) -> dict[str, list[Path]]:
    """Return `files` by case, in channel order.

    A four-digit suffix is a channel index only in a consecutive sequence from `_0000`; in
    `MNI_0590` it is part of the name. Errors are appended to `errors`, or raised if it is None.
    """
    files = list(files)
    stems = {get_stem(path) for path in files}
    channels: dict[str, dict[int, Path]] = defaultdict(dict)
    messages = [] if errors is None else errors
    for path in files:
        case, channel = get_stem(path), 0
        match = _CHANNEL_SUFFIX.fullmatch(case)
        if match and all(f"{match[1]}_{lower:04}" in stems for lower in range(int(match[2]))):
            case, channel = match[1], int(match[2])
        if (duplicate := channels[case].setdefault(channel, path)) != path:
            messages.append(f"{duplicate} and {path} are both case '{case}'. Rename or remove one.")
    spellings: dict[str, str] = {}
    for case in channels:
        if (other := spellings.setdefault(normalize_case_name(case), case)) != case:
            messages.append(
                f"'{other}' and '{case}' in {files[0].parent} would share an output name on "
                "Windows and macOS. Rename one."
            )
    if errors is None:
        raise_errors("The directory", messages)
    return {case: [paths[key] for key in sorted(paths)] for case, paths in sorted(channels.items())}


def find_sibling_channels(path: Path) -> list[Path]:
    """Return the files of all channels of the case that `path` belongs to."""
    case = get_stem(path).removesuffix("_0000")
    related = [file for file in list_image_files(path.parent) if get_stem(file)[:-5] == case]
    return group_channels(related).get(case, [path])


def get_label_stem(path: Path) -> str:
    """Return CASE for CASE.nii.gz, CASE.seg.nrrd, CASE.nii.gz.seg.nrrd and CASE.seg.dcm."""
    return re.sub(r"(?i)(?<=.)(\.nii(\.gz)?|\.nrrd)?\.seg$", "", get_stem(path))


def list_label_files(location: Path) -> list[Path]:
    """List the image files and DICOM SEG files at `location`.

    An image takes precedence over a SEG of its case, since `cvunet_predict --dicom` writes both.
    """
    images = list_image_files(location)
    stems = set(map(get_label_stem, images))
    others = [
        path
        for path in sorted(location.glob("[!.]*"))
        if not get_extension(path) and get_label_stem(path) not in stems
    ]
    names = [path.name for path in others if path.name.lower().endswith(UNSUPPORTED_EXTENSIONS)]
    if names:
        log.warning("Not read as labels: %s. Extract or convert them.", format_list(names))
    return images + list(filter(is_segmentation, others))


def find_label_files(location: Path) -> dict[str, Path]:
    """Return the label maps or masks at `location` by case. Raise `CVUNetError` if none exist."""
    if not (files := list_label_files(location)):
        raise CVUNetError(f"{location} contains no images (DICOM SEG, {', '.join(EXTENSIONS)}).")
    errors: list[object] = []
    by_case = index_by_stem(files, errors)
    raise_errors("The directory", errors)
    return by_case


def index_by_stem(files: Iterable[Path], errors: list[object]) -> dict[str, Path]:
    """Return `files` by label stem, and append duplicates to `errors`."""
    by_case: dict[str, Path] = {}
    errors += [
        f"{duplicate} and {path} are the same case. Rename or remove one."
        for path in files
        if (duplicate := by_case.setdefault(get_label_stem(path), path)) != path
    ]
    return by_case


def get_mask_path(directory: Path, case: str) -> Path:
    return directory / f"{case}.nii.gz"


def is_case_directory(directory: Path, prefix: str = "") -> bool:
    """Return whether `directory` is one of a raw dataset's `CASE_DIRECTORIES`, with `prefix`."""
    has_name = directory.name in CASE_DIRECTORIES and directory.name.startswith(prefix)
    return has_name and (directory.parent / "dataset.json").is_file()


def check_outside_dataset(output: Path) -> None:
    """Raise `CVUNetError` if `output` is in a raw dataset, where masks would replace labels."""
    if is_case_directory(output.resolve()):
        raise CVUNetError(f"{output} is part of a raw dataset. Choose another -o.")
