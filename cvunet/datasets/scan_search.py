"""Discovery of scans: image files, and DICOM at any depth. Skipped volumes are reported."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cvunet.core.console import format_count, log
from cvunet.core.errors import CVUNetError
from cvunet.core.storage import compute_digest, compute_file_digest
from cvunet.datasets import case_files
from cvunet.datasets.case_files import MANIFEST_NAME, format_list, get_stem, group_channels
from cvunet.io.dicom.files import SUFFIXES, is_dicom, walk_files
from cvunet.io.images import EXTENSIONS, UNSUPPORTED_EXTENSIONS, get_extension


class _DicomEntry(NamedTuple):
    """A file or directory with DICOM images. `study_digest` is None for a damaged file."""

    study_digest: str | None
    is_volume: bool
    subject_key: str | None = None


def list_scans(directory: Path) -> list[Path]:
    """Return the image files, multi-frame DICOM files and DICOM subdirectories of `directory`.

    If `directory` directly contains DICOM slices, it is a scan itself.
    """
    scans = _list_images(directory) + _list_dicom_scans(directory, _read_entries(directory))
    if unsupported := _list_unsupported(directory, scans):
        log.warning(
            "Not read in %s: %s. Extract or convert them.", directory, _format_names(unsupported)
        )
    _report_nested_volumes(directory, scans)
    return scans


def find_cases(location: Path, channels: int = 1) -> dict[str, list[Path]]:
    """Return the files by case. A directory with one DICOM study and no image file is one case.

    Archives and volumes in unsupported formats are cases too, which fail when they are read.
    """
    if location.is_file():
        paths = case_files.find_sibling_channels(location) if channels > 1 else [location]
        return group_channels(paths)
    images, entries = _list_images(location), _read_entries(location)
    studies = {entry.study_digest for entry in entries.values()} - {None}
    has_channel_suffix = any(entry.name.endswith("_0000") for entry in entries)
    if entries and len(studies) <= 1 and not (images or has_channel_suffix):
        # The names below a case's directory may identify the patient.
        if count := sum(_contains_volumes(path) for path in location.glob("[!.]*")):
            log.warning(
                "%s is read as one DICOM study. It also has %s that cvunet did not read: an "
                "archive, or a volume in another format. Pass each as an input of its own.",
                location,
                format_count(count, "item"),
            )
        return group_channels([_resolve_name(location)])
    scans = images + _list_dicom_scans(location, entries)
    scans += _list_unsupported(location, scans)
    _report_nested_volumes(location, scans)
    return group_channels(require_scans(location, scans))


def require_scans(directory: Path, scans: list[Path]) -> list[Path]:
    """Return `scans`. Raise `CVUNetError`, naming `directory`, if there are none."""
    if not scans:
        raise CVUNetError(f"{directory} contains no images (DICOM, {', '.join(EXTENSIONS)}).")
    return scans


def read_study_digest(location: Path) -> str | None:
    """Return a digest that distinguishes one DICOM study from another."""
    return entry.study_digest if (entry := _read_entry(location)) else None


def read_subject_key(location: Path) -> str | None:
    """Return a digest of PatientID. None if `location` is not DICOM, or the ID is a placeholder."""
    return entry.subject_key if (entry := _read_entry(location)) else None


def compute_dicom_digest(location: Path) -> str:
    """Digest the content of all DICOM files under `location`, without parsing a header."""
    try:
        files = filter(is_dicom, walk_files(location))
        return compute_digest(sorted(map(compute_file_digest, files)))
    except OSError as error:  # the error message contains a path below `location`
        raise CVUNetError(f"{location} cannot be read completely: {error.strerror}.") from None


def _list_images(directory: Path) -> list[Path]:
    """List image files except .seg.nrrd, which 3D Slicer saves next to the scan."""
    paths = case_files.list_image_files(directory)
    if segmentations := [path for path in paths if path.name.lower().endswith(".seg.nrrd")]:
        log.info("Segmentations are not read as scans: %s", _format_names(segmentations))
    return [path for path in paths if path not in segmentations]


def _list_dicom_scans(directory: Path, entries: dict[Path, _DicomEntry]) -> list[Path]:
    if not any(entry.study_digest and not entry.is_volume for entry in entries.values()):
        return list(entries)
    return [path for path, entry in entries.items() if entry.is_volume] + [_resolve_name(directory)]


def _list_unsupported(directory: Path, scans: Sequence[Path]) -> list[Path]:
    """List files in unsupported formats, except those with the stem of one of `scans`."""
    stems = {get_stem(path).casefold() for path in scans}
    return [
        path
        for path in sorted(directory.glob("[!.]*"))
        for extension in UNSUPPORTED_EXTENSIONS
        if (name := path.name.casefold()).endswith(extension)
        and name.removesuffix(extension) not in stems
        and path.is_file()
        and not (get_extension(path) or is_dicom(path))
    ]


def _report_nested_volumes(directory: Path, scans: Sequence[Path]) -> None:
    subdirectories = [path for path in sorted(directory.glob("[!.]*/")) if path not in scans]
    if not (nested := list(filter(_contains_volumes, subdirectories))):
        return
    message = (
        f"{directory} has image files or archives in subdirectories, which are searched only for "
        f"DICOM: {_format_names(nested)}. Put the scans in one directory, named by case."
    )
    if not scans:
        raise CVUNetError(message)
    log.warning("%s", message)


def _contains_volumes(location: Path) -> bool:
    """Return whether `location` has a non-DICOM volume and is not a cvunet output directory."""
    with suppress(OSError):
        return not (location / MANIFEST_NAME).is_file() and any(
            get_extension(path) or path.name.lower().endswith(UNSUPPORTED_EXTENSIONS)
            for path in walk_files(location)
        )
    return False


def _format_names(paths: Sequence[Path]) -> str:
    return format_list([path.name for path in paths])


def _resolve_name(directory: Path) -> Path:
    return directory.resolve() if directory.name in ("", "..") else directory


def _read_entries(directory: Path) -> dict[Path, _DicomEntry]:
    return {path: entry for path in sorted(directory.glob("[!.]*")) if (entry := _read_entry(path))}


def _read_entry(location: Path) -> _DicomEntry | None:
    """Read the first DICOM header under `location`, or return None if there is no DICOM.

    Corrupt DICOM also gives an entry, so that reading the scan reports the cause.
    """
    is_directory, fallback = location.is_dir(), None
    corrupt_entry = _DicomEntry(
        compute_digest(location.name) if is_directory else None, is_directory
    )
    try:
        for path in walk_files(location):
            if get_extension(path):
                continue
            if not is_dicom(path):
                if path.suffix.lower() in SUFFIXES:
                    fallback = fallback or _DicomEntry(None, is_directory)
                continue
            from cvunet.io.dicom.frames import HeaderError, read_header  # slow to import

            try:
                header = read_header(path)
            except HeaderError:
                fallback = corrupt_entry
                continue
            if header:
                study_digest = compute_digest(header.patient_digest, header.study_uid)
                is_volume = is_directory or header.frame_count > 1
                entry = _DicomEntry(
                    study_digest, is_volume, header.identifiers.compute_subject_key()
                )
                if header.frames:
                    return entry
                if is_volume:
                    # Ignore screenshots, so that their directory is not taken for a case.
                    fallback = (
                        entry if header.is_monochrome else fallback or _DicomEntry(None, True)
                    )
    except OSError:
        return corrupt_entry
    return fallback
