"""Detection of missing slices that slice positions alone do not reveal."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cvunet.core.console import format_count
from cvunet.core.errors import CVUNetError
from cvunet.io.dicom.files import SUFFIXES
from cvunet.io.dicom.layout import GAP_RATIO, SliceLayout
from cvunet.io.dicom.series import Series

_EXPORT_REMEDY = "Export the whole series again. If this subset is intended, convert it to NIfTI."


def check_completeness(
    series: Series, layout: SliceLayout, all_series: Sequence[Series], other_paths: Sequence[Path]
) -> list[str]:
    """Raise `CVUNetError` if `series` lacks slices. Return warnings for inconclusive evidence.

    `all_series` and `other_paths` are the series and the non-DICOM files of the same location.
    """
    warnings = _check_spacing(series, layout)
    is_confirmed = _check_stated_counts(series, all_series)
    slice_patterns = {_get_path_pattern(frame.header.path) for frame in series.frames}
    lost_count = sum(_get_path_pattern(path) in slice_patterns for path in other_paths)
    if lost_count and not is_confirmed:
        raise CVUNetError(
            f"{format_count(lost_count, 'empty or unreadable file')} named like its slices may be "
            "missing slices. Export the series again, or remove such files if they are not slices."
        )
    if skipped_count := sum(path.suffix.lower() in SUFFIXES for path in other_paths):
        skipped_files = format_count(skipped_count, "empty or unreadable file")
        warnings.append(f"Skipped {skipped_files} with a DICOM suffix.")
    # InstanceNumber may start above 1 if it counts a whole study or follows a projection.
    first_number = min(series.instance_numbers, default=1)
    is_continuation = any(first_number - 1 in other.instance_numbers for other in all_series)
    if first_number > 2 and not (is_confirmed or is_continuation):
        warnings.append(
            f"InstanceNumber starts at {first_number}, and the headers do not state the number of "
            "slices. Check that the scan covers the whole region."
        )
    return warnings


def _check_stated_counts(series: Series, all_series: Sequence[Series]) -> bool:
    """Raise if images are missing. Return whether the image count equals the headers' count."""
    header, numbers = series.header, series.instance_numbers
    if series.file_count < header.stated_file_count:
        raise CVUNetError(
            f"slices are missing: only {series.file_count} of the {header.stated_file_count} files "
            f"of the concatenation are present. {_EXPORT_REMEDY}"
        )
    # A derived series inherits the count of its source.
    if not header.stated_image_count or "DERIVED" in series.first.image_type:
        return False
    # The count may include phase images or echoes that are stored as other series.
    positions = _get_positions(series)
    image_count = len(series.all_frames) + sum(
        len(other.all_frames)
        for other in all_series
        if other.header.series_uid != header.series_uid
        and other.header.stated_image_count == header.stated_image_count
        and (other.first.is_projection or _get_positions(other) == positions)
    )
    if image_count < header.stated_image_count:
        extent = f" (instances {min(numbers)} to {max(numbers)})" if numbers else ""
        raise CVUNetError(
            f"slices are missing at one or both ends: the headers state {header.stated_image_count}"
            f" images, and {image_count} are present{extent}. {_EXPORT_REMEDY}"
        )
    return image_count == header.stated_image_count


def _check_spacing(series: Series, layout: SliceLayout) -> list[str]:
    """Raise if slices are missing at regular intervals. Return warnings if inconclusive."""
    step_mm, first = layout.grid.spacing_mm[0], series.first
    is_strided = min(np.diff(sorted(series.instance_numbers)), default=0) > 1
    stated_mm = first.stated_step_mm or first.thickness_mm * is_strided
    if layout.plane_coordinates is not None or not step_mm > GAP_RATIO * stated_mm > 0:
        return []
    cause = f"are {step_mm:.3g} mm apart, but their headers state {stated_mm:.3g} mm"
    if series.has_complete_numbering:
        return [f"The slices {cause}. Their numbering is complete, so their positions were used."]
    raise CVUNetError(
        f"every nth slice is missing throughout: the others {cause}. {_EXPORT_REMEDY}"
    )


def _get_positions(series: Series) -> set[tuple[float, ...]]:
    return {tuple(frame.position_mm.round(2)) for frame in series.frames}


def _get_path_pattern(path: Path) -> tuple[Path, str]:
    """Return the directory, and the name with counters, UIDs and hashes replaced."""
    return path.parent, re.sub(r"(?:[0-9a-f]*\d[0-9a-f]*[.-]?)+", "#", path.name.lower())
