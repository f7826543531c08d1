"""Locations and names of the dataset, plans and model directories."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from cvunet.core.errors import CVUNetError, make_unknown_name_error
from cvunet.core.storage import PathLike

BUNDLED_MODEL = Path(__file__).resolve().parents[1] / "bundled"
_NUMBERED_DATASET = re.compile(r"Dataset(\d+)_(.+)", re.IGNORECASE)


def _get_root(kind: str) -> Path:
    return Path(os.environ.get(f"cvunet_{kind}") or Path("cvunet_data", kind)).expanduser()


def get_raw_root() -> Path:
    return _get_root("raw")


def get_preprocessed_root() -> Path:
    return _get_root("preprocessed")


def get_results_root() -> Path:
    return _get_root("results")


def get_nnunet_roots(kind: str) -> list[Path]:
    """Return the directory that the variable `nnUNet_{kind}` names, if any. It is read-only."""
    location = os.environ.get(f"nnUNet_{kind}")
    return [Path(location).expanduser()] if location else []


def find_raw_dataset(dataset: PathLike | int) -> Path:
    """Return the raw directory of `dataset`, which is a path, a name or a number."""
    if Path(str(dataset), "dataset.json").is_file():
        return _make_absolute(dataset)
    return _find_directory(str(dataset), [get_raw_root(), *get_nnunet_roots("raw")], "dataset")


def find_results(dataset: PathLike | int) -> Path:
    """Return the results directory of `dataset`. The raw dataset need not exist."""
    is_path = Path(str(dataset), "dataset.json").is_file()
    name = _make_absolute(dataset).name if is_path else str(dataset)
    return _find_directory(name, [get_results_root()], "trained dataset")


def _make_absolute(path: PathLike | int) -> Path:
    """Return an absolute path without resolving symlinks, which would change the dataset name."""
    return Path(os.path.abspath(str(path)))  # noqa: PTH100


def _find_directory(name: str, roots: Sequence[Path], kind: str) -> Path:
    """Return the dataset directory that matches `name` in the first of `roots` that has one."""
    known_names = []
    for root in roots:
        names = sorted(path.name for path in root.glob("[!.]*") if path.is_dir())
        known_names += names
        matches = [name] if name in names else [n for n in names if _matches_dataset(n, name)]
        if len(matches) > 1:
            raise CVUNetError(
                f"'{name}' matches {' and '.join(matches)} in {root}. Give the full name."
            )
        if matches:
            return _make_absolute(root / matches[0])
    searched = " or ".join(str(root.resolve()) for root in roots)
    raise make_unknown_name_error(kind, name, known_names, searched)


def _matches_dataset(directory_name: str, name: str) -> bool:
    """Return True if `name` is `directory_name`, or the N or NAME of DatasetN_NAME, in any case."""
    aliases = [directory_name]
    if match := _NUMBERED_DATASET.fullmatch(directory_name):
        if name.isdecimal() and int(name) == int(match[1]):
            return True
        aliases.append(match[2])
    return name.casefold() in map(str.casefold, aliases)


def resolve_model_path(location: PathLike) -> Path:
    """Return the bundled model's directory for `bundled`; `./bundled` is an ordinary path."""
    return BUNDLED_MODEL if location == "bundled" else Path(location)


def format_model_name(trainer: str, plans: str, configuration: str) -> str:
    """Return the name of a model directory, TRAINER__PLANS__CONFIG."""
    return f"{trainer}__{plans}__{configuration}"


def parse_model_name(name: str) -> tuple[str, str, str]:
    """Split TRAINER__PLANS__CONFIG into its three parts. Only PLANS may contain `__`."""
    trainer, _, remainder = name.partition("__")
    plans, _, configuration = remainder.rpartition("__")
    return trainer, plans, configuration
