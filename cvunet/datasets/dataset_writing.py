"""Creation of a raw dataset's directory, and its replacement with `overwrite`.

The manifest is in the dataset's root, so that imagesTr contains nothing but scans.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from cvunet.core.errors import CVUNetError
from cvunet.core.paths import get_raw_root
from cvunet.core.storage import PathLike, remove_partial_files, write_atomically
from cvunet.datasets.case_files import CASE_DIRECTORIES
from cvunet.datasets.dataset import get_case_paths
from cvunet.datasets.manifest import Claim, Manifest, claim_outputs
from cvunet.io.images import get_extension


def resolve_new_dataset(
    name: PathLike, *, overwrite: bool = False, inputs: Iterable[PathLike] = ()
) -> Path:
    """Return the directory for `name`, which is a path or a name in the raw directory.

    Raises:
        CVUNetError: If the directory contains one of `inputs`, or any file without `overwrite`.
    """
    directory = get_raw_root() / name if Path(name).name == os.fspath(name) else Path(name)
    if any(directory.glob("*")) and not overwrite:
        raise CVUNetError(f"{directory} exists already. Choose another name, or pass --overwrite.")
    if directory.is_file() or any(
        Path(path).resolve().is_relative_to(directory.resolve()) for path in inputs
    ):
        raise CVUNetError(f"{directory} is a file or contains an input. Choose another name.")
    return directory


@contextmanager
def stage_dataset(
    directory: Path, parts: Mapping[str, str], channel_count: int = 1
) -> Iterator[Path]:
    """Yield a staging directory, whose files move to `directory` only if the block succeeds.

    Files of the staged names are replaced. Other files are deleted only if cvunet wrote them.

    Args:
        directory: The result of `resolve_new_dataset`.
        parts: "Tr" or "Ts" by name, for every case that the block writes.
        channel_count: The number of image files per case.

    Raises:
        CVUNetError: On entry, if a user's file in `directory` would become an additional case.
    """
    remove_partial_files(directory.parent, [directory.name])
    if not any(directory.glob("*")):
        with write_atomically(directory) as staging:
            yield staging
            with claim_outputs(staging, "dataset", ()) as outputs:
                outputs.record_files(_list_staged_names(staging))
        return
    paths = [get_case_paths(Path(), parts[case], case, channel_count) for case in parts]
    planned_names = {path.as_posix() for images, label in paths for path in (*images, label)}
    _check_remaining_cases(Manifest(directory), planned_names)
    with claim_outputs(directory, "dataset", (), overwrite=True) as outputs:
        yield outputs.staging
        claim = Claim(_list_staged_names(outputs.staging))
        # Check again: a test case may have no label, and files may be added during the run.
        _check_remaining_cases(outputs, set(claim.names))
        outputs.check_claims([claim])
        # dataset.json is moved last, so that a partly replaced directory is not a valid dataset.
        (directory / "dataset.json").unlink(missing_ok=True)
        outputs.commit(claim)


def _list_staged_names(staging: Path) -> list[str]:
    paths = filter(Path.is_file, [*staging.glob("[!.]*/*"), *staging.glob("[!.]*")])
    names = [path.relative_to(staging).as_posix() for path in paths]
    return sorted(names, key=lambda name: name == "dataset.json")


def _check_remaining_cases(manifest: Manifest, replaced_names: Collection[str]) -> None:
    """Raise `CVUNetError` if a scan or label would be neither replaced nor deleted."""
    if remaining := sorted(
        name
        for subdirectory in CASE_DIRECTORIES
        for path in (manifest.directory / subdirectory).glob("[!.]*")
        if (name := f"{subdirectory}/{path.name}") not in replaced_names
        and (get_extension(path) or path.is_dir())
        and not manifest.is_unmodified(name)
    ):
        raise CVUNetError(
            f"{manifest.directory} contains {remaining[:5]}, which cvunet did not write or which "
            "were edited. They would become cases of the new dataset. Move them, or choose "
            "another name."
        )
