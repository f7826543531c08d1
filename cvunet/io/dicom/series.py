"""Grouping of DICOM files into series, and selection of the source series."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from cvunet.core.console import format_count
from cvunet.core.errors import CVUNetError
from cvunet.io.dicom.files import is_dicom, walk_files
from cvunet.io.dicom.frames import Frame, Header, HeaderError, read_header

_REFORMAT_TYPES = {"SECONDARY", "MPR", "CSA MPR", "REFORMATTED"}
_SCOUT_WORDS = re.compile(r"locali[sz]er|scout|survey|(?<![a-z])loc(?![a-z])")
_MIP_WORDS = re.compile(r"(?<![a-z])mips?(?![a-z])")
_ANGIOGRAM_WORDS = re.compile(r"tof|mra|cta|angio|vessel|willis|aneurysm")
MIN_VOLUME_SLICE_COUNT = 10
MIN_SCOUT_PIXEL_SPACING_MM = 1.0


@dataclass(frozen=True, eq=False)
class Series:
    """The frames of one series, including any projections and phase images."""

    all_frames: Sequence[Frame]

    @cached_property
    def frames(self) -> Sequence[Frame]:
        """The slices, without the projections and phase images that scanners store with them."""
        slices = [frame for frame in self.all_frames if not frame.is_projection] or self.all_frames
        return [frame for frame in slices if frame.is_magnitude] or slices

    @cached_property
    def instance_numbers(self) -> set[int]:
        """The InstanceNumber values of the single-frame files."""
        headers = (frame.header for frame in self.all_frames if frame.index is None)
        return {header.instance_number for header in headers if header.instance_number is not None}

    @property
    def file_count(self) -> int:
        return len({frame.header.path for frame in self.all_frames})

    @property
    def has_complete_numbering(self) -> bool:
        """Whether the series is one file, or its instance numbers are consecutive."""
        numbers = self.instance_numbers
        return self.file_count == 1 or 1 < len(numbers) == max(numbers) - min(numbers) + 1

    @property
    def first(self) -> Frame:
        return self.frames[0]

    @property
    def header(self) -> Header:
        return self.first.header

    @property
    def keys(self) -> tuple[str, str]:
        """The `--series` values that match this series exactly."""
        return self.header.series_number, self.header.series_uid

    @property
    def description(self) -> str:
        return self.header.description.casefold()

    @cached_property
    def is_volume(self) -> bool:
        """Whether at least `MIN_VOLUME_SLICE_COUNT` slices are parallel."""
        orientations = Counter(tuple(frame.steps_mm.round(2).flat) for frame in self.frames)
        return max(orientations.values()) >= MIN_VOLUME_SLICE_COUNT

    @property
    def is_angiogram(self) -> bool:
        """Whether SeriesDescription names an angiogram."""
        return bool(_ANGIOGRAM_WORDS.search(self.description))

    @property
    def is_projection(self) -> bool:
        """Whether this is a projection or a localizer. The description alone is insufficient."""
        is_coarse = np.linalg.norm(self.first.steps_mm, axis=1).min() > MIN_SCOUT_PIXEL_SPACING_MM
        is_plausible = self.is_volume and (self.is_angiogram or not is_coarse)
        is_scout = bool(_SCOUT_WORDS.search(self.description)) and not is_plausible
        return self.first.is_projection or is_scout

    def __str__(self) -> str:
        (rows, columns), header = self.first.shape, self.header
        title = f" '{header.identifiers.redact(header.description)}'" if header.description else ""
        size = f"{format_count(len(self.frames), 'slice')} of {columns}×{rows}"
        return f"series {header.series_number or 'without a number'}{title} ({size})"


# Each criterion filters the candidates in turn, unless none of them satisfies it.
_SOURCE_CRITERIA: tuple[Callable[[Series], bool], ...] = (
    lambda series: series.first.is_magnitude,
    lambda series: not _SCOUT_WORDS.search(series.description),
    lambda series: not _MIP_WORDS.search(series.description),
    lambda series: not series.first.image_type & _REFORMAT_TYPES,
    lambda series: series.header.acquisition_type != "2D",
    lambda series: series.is_volume,
)


def read_series(location: Path) -> tuple[list[Series], list[Path]]:
    """Return the series under `location`, sorted by series number, and the non-DICOM files."""
    headers, other_paths = [], []
    try:
        paths = list(walk_files(location))
        for index, path in enumerate(paths):
            try:
                if not is_dicom(path):
                    other_paths.append(path)
                elif header := read_header(path):
                    headers.append(header)
            except HeaderError as error:
                # Messages omit paths below `location`, which may identify the patient.
                file = f": file {index + 1} of {len(paths)} by path ({path.stat().st_size} bytes)"
                raise CVUNetError(f"{location}{file * (path != location)} {error}") from None
    except OSError as error:
        raise CVUNetError(f"{location} cannot be read completely: {error.strerror}.") from None
    frames = [frame for header in headers for frame in header.frames]
    if not frames:
        reasons = " or ".join(sorted({header.exclusion_reason for header in headers}))
        cause = (
            f"its images {reasons}" if headers else "a SEG, a report or a DICOMDIR is not a scan"
        )
        raise CVUNetError(
            f"{location} has no DICOM slices: {cause}. Give the source series' files."
        )
    if len({frame.header.patient_digest for frame in frames}) > 1:
        raise CVUNetError(
            f"{location} contains scans of several patients. Move each patient's scans to a "
            "separate subdirectory of the input directory."
        )
    return _group_frames(frames), other_paths


def _group_frames(frames: Sequence[Frame]) -> list[Series]:
    """Group `frames` by SeriesInstanceUID, or else by series number, description and shape.

    Some anonymizers remove the UID, or generate a new one for each file.
    """
    uid_counts = Counter(frame.header.series_uid for frame in frames)
    groups = defaultdict(list)
    for frame in frames:
        header = frame.header
        has_shared_uid = header.series_uid and uid_counts[header.series_uid] > 1
        fallback_key = header.series_number, header.description, frame.shape
        groups[header.series_uid if has_shared_uid else fallback_key].append(frame)
    all_series = map(Series, groups.values())
    return sorted(all_series, key=lambda series: series.header.series_number.zfill(12))


def select_series(location: Path, all_series: Sequence[Series], requested: str | None) -> Series:
    """Return the series that `requested` identifies, or the source series if it is None.

    `requested` is a series number, a UID, part of a description, or the numbers of slabs, as in
    '5,6'. Raise `CVUNetError` with a list of `all_series` unless exactly one matches.
    """
    if requested is None:
        candidates = _find_source_series(all_series)
        cause = "several series could be the source"
        if not candidates:
            cause = "there are only projections and localizers"
    elif re.fullmatch(r"\d+(,\d+)+", requested):
        slabs = [select_series(location, all_series, number) for number in requested.split(",")]
        return Series([frame for slab in slabs for frame in slab.all_frames])
    else:
        candidates = [series for series in all_series if requested in series.keys]
        if not candidates and not requested.isdecimal():
            candidates = [item for item in all_series if requested.casefold() in item.description]
        candidates = [series for series in candidates if not series.is_projection] or candidates
        cause = f"{'several series match' if candidates else 'no series matches'} '{requested}'"
    if len(candidates) == 1:
        return candidates[0]
    if (study_count := len({series.header.study_uid for series in candidates})) > 1:
        cause += f", in {study_count} studies. Give each study its own directory"
    listing = "".join(
        f"\n    {series}{', projection or localizer' * series.is_projection}, UID "
        f"{series.header.identifiers.redact(series.header.series_uid)}"
        for series in all_series
    )
    raise CVUNetError(
        f"In {location}, {cause}. Choose a number or UID with --series (or numbers such as 5,6 "
        f"for the slabs of one volume):{listing}"
    )


def _find_source_series(all_series: Sequence[Series]) -> list[Series]:
    """Return the candidates for the source series.

    A series described as an angiogram remains a candidate if it fails only one criterion, so that a
    T1 series is not selected in its place.
    """
    candidates = volumes = [series for series in all_series if not series.is_projection]
    for criterion in _SOURCE_CRITERIA:
        candidates = list(filter(criterion, candidates)) or candidates
    study_uids = {series.header.study_uid for series in candidates if series.is_angiogram}
    return candidates + [
        series
        for series in volumes
        if series.is_angiogram
        and series not in candidates
        and series.header.study_uid not in study_uids
        and sum(not criterion(series) for criterion in _SOURCE_CRITERIA) == 1
    ]
