"""Reading and writing of dataset.json. The nnU-Net v1 and Decathlon formats are also read."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cvunet.core.errors import CVUNetError, collect_errors, raise_errors
from cvunet.core.labels import LabelSet
from cvunet.core.storage import read_json, write_json
from cvunet.datasets.case_files import list_image_files

CaseFiles = tuple[tuple[Path, ...], Path | None]
_2D_EXTENSIONS = (".png", ".bmp", ".jpg", ".jpeg")


class DatasetDescription(NamedTuple):
    """The content of dataset.json. `path_map` has the training cases' files, if it lists them."""

    channels: tuple[str, ...]
    labels: LabelSet
    file_ending: str
    path_map: dict[str, CaseFiles] | None


def read_description(path: Path) -> DatasetDescription:
    """Parse the dataset.json at `path`. Raise `CVUNetError` with all of its errors."""
    content = read_json(path)
    items = content.items() if isinstance(content, dict) else ()
    entries = {key.strip().casefold(): value for key, value in items}
    channels, labels = entries.get("channel_names", entries.get("modality")), entries.get("labels")
    if not (isinstance(channels, dict) and channels and isinstance(labels, dict)):
        raise CVUNetError(
            f'{path} needs "channel_names", such as {{"0": "MRA"}}, and "labels", such as '
            '{"background": 0, "vessel": 1}.'
        )
    extension = str(entries.get("file_ending", "")).strip().lower()
    if extension in _2D_EXTENSIONS or entries.get("tensorimagesize") == "2D":
        raise CVUNetError(f"{path} describes a 2D dataset, and cvunet works only on 3D scans.")
    errors: list[object] = []
    names_by_index = {int(key): name for key, name in channels.items() if key.strip().isdecimal()}
    if sorted(names_by_index) != list(range(len(channels))):
        errors.append(f'{path}: number the channel_names "0", "1", … without gaps.')
    if not all(name is not None and str(name).strip() for name in channels.values()):
        errors.append(f'{path}: each of the channel_names needs a name, such as "MRA" or "CT".')
    # Accept `label_roles` as an alias of `roles`, because the import option is --label-roles.
    roles = entries.get("roles") or entries.get("label_roles") or {}
    with collect_errors(errors):
        label_set = _parse_labels(path, labels, entries.get("regions_class_order") or [], roles)
    with collect_errors(errors):
        path_map = _parse_path_map(path, entries.get("dataset"))
    raise_errors(str(path), errors)
    names = tuple(str(names_by_index[index]).strip() for index in sorted(names_by_index))
    return DatasetDescription(names, label_set, extension, path_map)


def _parse_labels(path: Path, labels: dict[str, Any], order: Any, roles: Any) -> LabelSet:
    # nnU-Net v1 maps values to names.
    is_v1 = all(key.strip().isdecimal() and isinstance(name, str) for key, name in labels.items())
    if is_v1 and not all(name.strip().isdecimal() for name in labels.values()):
        if len(set(labels.values())) < len(labels):
            raise CVUNetError(f"{path}: two labels have the same name. Rename one.")
        labels = {name: value for value, name in labels.items()}
    if not (isinstance(order, list) and all(str(value).isdecimal() for value in order)):
        raise CVUNetError(f"{path}: regions_class_order must be a list of integers.")
    if not isinstance(roles, dict):
        raise CVUNetError(f'{path}: roles must map names to roles, as in {{"sac": "lesion"}}.')
    try:
        return LabelSet.from_names(labels, list(map(int, order)), roles)
    except CVUNetError as error:
        raise CVUNetError(f"{path}: {error}") from None


def _parse_path_map(path: Path, cases: Any) -> dict[str, CaseFiles] | None:
    def resolve_path(name: str) -> Path:
        return path.parent / os.path.expandvars(name).replace("\\", "/")

    if not isinstance(cases, dict):
        return None
    # Case names become file names in the cache and in the results.
    if invalid_names := [name for name in cases if not re.fullmatch(r"(?!\.)[^/\\:]+", name)]:
        raise CVUNetError(
            f"{path}: the cases {invalid_names[:5]} are not valid file names. Rename them."
        )
    try:
        if not all(files["images"] for files in cases.values()):
            raise KeyError("images")
        return {
            name: (tuple(map(resolve_path, files["images"])), resolve_path(files["label"]))
            for name, files in sorted(cases.items())
        }
    except (KeyError, TypeError):
        raise CVUNetError(
            f'{path}: each case in "dataset" needs "images", a list of paths, and "label", a path.'
        ) from None


def write_description(directory: Path, channels: Sequence[str], labels: LabelSet) -> None:
    """Write dataset.json in `directory`, after the training labels have been written."""
    values_by_name: dict[str, Any] = {"background": 0}
    for region in labels.scored_regions:
        values_by_name[region.name] = region.values if labels.regions else region.number
    if labels.ignore_value is not None:
        values_by_name["ignore"] = labels.ignore_value
    order = [region.number for region in labels.regions]
    description = {
        "channel_names": dict(enumerate(channels)),
        "labels": values_by_name,
        **({"regions_class_order": order} if order else {}),
        **({"roles": roles} if (roles := labels.get_declarations()) else {}),
        "numTraining": len(list_image_files(directory / "labelsTr")),
        "file_ending": ".nii.gz",
    }
    write_json(directory / "dataset.json", description)
