"""Detection of DICOM files by their first bytes, because their names are arbitrary."""

import re
from collections.abc import Iterator
from pathlib import Path

SUFFIXES = (".dcm", ".ima")
_PREAMBLE_BYTES, _HEAD_BYTES = 128, 1024
_SEGMENTATION_CLASS = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.66\.[47](?!\d)")


def _read_dicom_prefix(path: Path) -> bytes:
    """Return the first bytes of `path` if it is a DICOM file, else no bytes."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    # Some archives omit the preamble. The file then starts with group 2 or 8 and a SOP class UID.
    is_bare = head.startswith((b"\x02\x00", b"\x08\x00", b"\x00\x08")) and b"1.2.840.10008." in head
    return head if is_bare or head[_PREAMBLE_BYTES:].startswith(b"DICM") else b""


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM file, with or without a preamble."""
    return bool(_read_dicom_prefix(path))


def is_segmentation(path: Path) -> bool:
    """Return whether `path` is a DICOM Segmentation, by the SOP class UID near its start."""
    return bool(_SEGMENTATION_CLASS.search(_read_dicom_prefix(path)))


def walk_files(location: Path) -> Iterator[Path]:
    """Yield the files under `location` recursively, following links and skipping hidden names."""
    if not location.is_dir():
        yield location
        return
    visited = set()
    for directory, subdirectories, names in location.walk(
        on_error=_raise_error, follow_symlinks=True
    ):
        visited.add(directory.resolve())
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".") and (directory / name).resolve() not in visited
        )
        yield from (directory / name for name in sorted(names) if not name.startswith("."))


def _raise_error(error: OSError) -> None:
    raise error
