"""Named segments, as 3D Slicer and DICOM SEG store them, and their conversion to label values."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume
from cvunet.core.label_names import normalize_name
from cvunet.core.labels import Label, LabelSet, find_min_integer_type

# The default names of segmentation editors, which do not describe the content.
_DEFAULT_NAME = re.compile(r"(?i)((segment|label)?[ _]?\d+|segment|segmentation)?")
_BINARIZE_REMEDY = "To import all segments as one label, pass --binarize."


class Segment(NamedTuple):
    """A segment's header entry. `value` is its stored value within `layer`."""

    name: str
    value: int
    layer: int = 0

    @property
    def is_named(self) -> bool:
        return not _DEFAULT_NAME.fullmatch(self.name)


class Segmentation(NamedTuple):
    """The content of a segment file: one boolean mask on `grid` per segment. Masks may overlap."""

    segments: Sequence[Segment]
    masks: Iterable[np.ndarray]
    grid: Grid


def build_label_set(
    segments_by_path: Mapping[Path, Sequence[Segment]], preferred: LabelSet | None, extend: bool
) -> LabelSet | None:
    """Return one label set for all segment names, or None if no segment is named.

    The result is `preferred` if that has every name. It is `preferred` with the other names
    appended if `extend` is set, or if a stored value contradicts it. Otherwise the stored values
    are kept if all files agree on them, and the names are numbered in order of appearance if not.
    """
    has_duplicates = any(map(_has_duplicate_values, segments_by_path.values()))
    named, unnamed_paths = [], []
    for path, segments in segments_by_path.items():
        for segment in segments:
            if not (segment.is_named or has_duplicates):
                unnamed_paths.append(path)
            elif segment.name.casefold() != "background":
                named.append((path, segment))
    if not named:
        return None
    if preferred:
        known = [(preferred.find_value(segment.name), segment) for _, segment in named]
        new_names = [segment.name for value, segment in known if value is None]
        if extend or not new_names or any(value not in (None, each.value) for value, each in known):
            return _append_labels(preferred, new_names)
    first_uses: dict[tuple[str, ...], tuple[Path, Segment]] = {}
    conflicts = []
    for path, segment in named:
        _, first_use = first_uses.setdefault(normalize_name(segment.name), (path, segment))
        conflicts += [
            f"'{other.name}' has the value {other.value} in {other_path}, and '{segment.name}' "
            f"has {segment.value} in {path}"
            for other_path, other in first_uses.values()
            if (other is first_use) != (other.value == segment.value)
        ]
    stored_values = {segment.name: segment.value for _, segment in first_uses.values()}
    names, counts = list(stored_values), set(map(len, segments_by_path.values()))
    if conflicts and (0 in counts or (max(counts) == 1 and len(names) > 1)):
        raise CVUNetError(
            f"The values of the segments {names} are ambiguous: {conflicts[0]}. Give one structure "
            "one name in all files, and give each name's value with --label-names or dataset.json. "
            + _BINARIZE_REMEDY
        )
    if unnamed_paths and (len(names) > 1 or max(counts) > 1):
        raise CVUNetError(
            f"{unnamed_paths[0]} has a segment with a default name, and other segments are named "
            f"{names}. Name it, or give each name's value with --label-names or dataset.json."
        )
    sequential_values = {name: value for value, name in enumerate(names, start=1)}
    return LabelSet.from_names(sequential_values if conflicts else stored_values)


def merge_segments(path: Path, segmentation: Segmentation, labels: LabelSet | None) -> Volume:
    """Return a label map with the values of `labels`, or with the stored values if it is None.

    The priority in an overlap is `ignore`, then an aneurysm, then the smaller segment. `path`
    appears in errors.
    """
    segments, masks, grid = segmentation
    has_duplicates, entries = _has_duplicate_values(segments), []
    for ordinal, (segment, mask) in enumerate(zip(segments, masks, strict=True), start=1):
        if not (indices := np.flatnonzero(mask)).size:
            continue
        if labels:
            value = _find_segment_value(path, segment, labels, has_duplicates)
            lesion_values = labels.expand_values(labels.aneurysm_values + labels.treated_values)
            priority = 2 if value == labels.ignore_value else int(value in lesion_values)
        else:
            value = ordinal if has_duplicates else segment.value
            value *= segment.name.casefold() != "background"
            role = Label(name=segment.name, values=(1,)).get_role()
            priority = int(role in ("lesion", "treated"))
        if value:
            entries.append((priority, -indices.size, segment.name, value, indices))
    values = [0, *(entry[3] for entry in entries)]
    if labels and len(labels.foreground) > 1:
        _check_default_names(path, [(name, value) for *_, name, value, _ in entries], labels)
    label_map: np.ndarray = np.zeros(grid.shape, find_min_integer_type(min(values), max(values)))
    for *_, value, indices in sorted(entries, key=lambda entry: entry[:4]):
        label_map.ravel()[indices] = value
    for *_, name, value, indices in entries:
        if labels and not labels.regions and not (label_map.ravel()[indices] == value).any():
            raise CVUNetError(
                f"{path}: other segments overlap all of the segment '{name}', and a voxel can "
                "have only one label. Remove the segment or the overlap."
            )
    return Volume(label_map, grid)


def _append_labels(labels: LabelSet, names: Iterable[str]) -> LabelSet:
    """Add a label with an unused value for each new name. A set with regions is left unchanged."""
    for name in names:
        if not labels.regions and labels.find_value(name) is None:
            label = Label(name=name, values=(max(*labels.values, labels.ignore_value or 0) + 1,))
            labels = labels.copy_with(foreground=(*labels.foreground, label))
    return labels


def _check_default_names(path: Path, values: Sequence[tuple[str, int]], labels: LabelSet) -> None:
    """Raise `CVUNetError` if a segment's stored value would merge it with a named segment."""
    named = {value: name for name, value in values if labels.find_value(name) is not None}
    for name, value in values:
        if value in named and labels.find_value(name) is None:
            raise CVUNetError(
                f"{path}: the segment '{name}' has a default name, and its value {value} is that "
                f"of '{named[value]}'. Rename it to one of {labels.names[1:]}."
            )


def _has_duplicate_values(segments: Sequence[Segment]) -> bool:
    return len({segment.value for segment in segments}) < len(segments)


def _find_segment_value(
    path: Path, segment: Segment, labels: LabelSet, has_duplicates: bool
) -> int:
    """Return the value in `labels` of the segment's name, or the stored value of a default name."""
    if (value := labels.find_value(segment.name)) is not None:
        return value
    if segment.is_named or has_duplicates:
        raise CVUNetError(
            f"{path} has the segment '{segment.name}', but the labels are {labels.names[1:]}. "
            f"Rename it, or add its name to --label-names or dataset.json. {_BINARIZE_REMEDY}"
        )
    # With a single label, ignore the stored value, which depends on the editing history.
    is_known = segment.value in (*labels.expand_values(labels.values), labels.ignore_value)
    return labels.values[1] if len(labels.foreground) == 1 and not is_known else segment.value
