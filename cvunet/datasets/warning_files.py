"""CASE.warnings.txt, the sidecar file with a mask's warnings, which commands propagate."""

from collections.abc import Iterable
from pathlib import Path

from cvunet.core.storage import write_text
from cvunet.datasets.case_files import get_label_stem


def get_warnings_path(directory: Path, case: str) -> Path:
    return directory / f"{case}.warnings.txt"


def write_warnings(path: Path, warnings: Iterable[str]) -> None:
    """Write the distinct `warnings`, one per line. Write no file if there are none."""
    if lines := list(dict.fromkeys(warnings)):
        write_text(path, "\n".join(lines) + "\n")


def read_warnings(paths: Iterable[Path]) -> list[str]:
    """Return the lines of those `paths` that exist."""
    files = filter(Path.is_file, paths)
    return [line for file in files for line in file.read_text("utf-8-sig", "replace").splitlines()]


def find_mask_warnings(mask: Path) -> Path:
    """Return the path of the warnings file for `mask`, which may not exist."""
    return get_warnings_path(mask.parent, get_label_stem(mask))
