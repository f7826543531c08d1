"""Removal of input directories from text, because directories are often named after patients."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

# The command-line arguments, by `dest`, that locate patient data.
_INPUT_ARGUMENTS = (
    *("input", "inputs", "images", "labels", "metadata", "locations", "download"),
    *("ref", "pred", "seg", "findings", "dataset", "datasets"),
)


def strip_directories(text: str, paths: Iterable[Path]) -> str:
    """Remove the parent directories of `paths` from every path that `text` contains."""
    return _replace_prefixes(text, {path.parent: "" for path in paths})


class InputDirectoryFilter(logging.Filter):
    """A logging filter that redacts the input directories in the parsed command-line `arguments`.

    `/data/DOE_JANE/tof.nii` becomes `<input>/tof.nii` for `-i /data/DOE_JANE`, and `…/tof.nii` for
    `-i /data/DOE_JANE/tof.nii`.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        paths: dict[Path, str] = {}
        for name in _INPUT_ARGUMENTS:
            values = arguments.get(name)
            if isinstance(values, list):
                labeled = {f"{name} {index}": item for index, item in enumerate(values, start=1)}
            else:
                labeled = {name: values}
            paths |= {Path(item): key for key, item in labeled.items() if isinstance(item, str)}
        self.replacements = {path.parent: f"…{os.sep}" for path in paths}
        self.replacements |= {path: f"<{paths[path]}>{os.sep}" for path in paths if path.is_dir()}

    def redact(self, text: str) -> str:
        """Replace the input directories in `text` with their placeholders."""
        return _replace_prefixes(text, self.replacements)

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.redact(record.getMessage()), None
        return True


def _replace_prefixes(text: str, replacements: Mapping[Path, str]) -> str:
    prefixes = {
        f"{spelling}{os.sep}": replacement
        for directory, replacement in replacements.items()
        if directory.name
        for spelling in (directory, directory.absolute(), directory.resolve())
    }
    alternatives = "|".join(map(re.escape, sorted(prefixes, key=len, reverse=True)))
    pattern = rf"(?<![\w/\\.-])(?:{alternatives})"
    return re.sub(pattern, lambda match: prefixes[match[0]], text) if prefixes else text
