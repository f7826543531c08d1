"""Provenance records of outputs. Inputs are identified by content digest, never by path."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume, is_inside
from cvunet.core.labels import LabelSet
from cvunet.core.storage import FrozenModel, compute_digest
from cvunet.datasets.scan_search import compute_dicom_digest, read_study_digest
from cvunet.io.images import compute_image_digest, get_extension, read_scan
from cvunet.io.label_maps import read_labels

FOREGROUND_SAMPLE_COUNT = 16


class Source(FrozenModel):
    """The input of one case.

    Attributes:
        file_digest: Digest of the input files' bytes.
        scan_digest: Digest of the scan's voxels, equal in any file format. None if unknown.
        study_digest: Digest of the DICOM study and patient. None for other formats.
        foreground_mm: A sample of the input mask's foreground, in LPS. None without a mask.
    """

    file_digest: str
    scan_digest: str | None = None
    study_digest: str | None = None
    foreground_mm: tuple[tuple[float, ...], ...] | None = None

    def is_same_scan(self, other: "Source") -> bool:
        """Return whether the scan digests are equal and the study digests do not conflict."""
        studies = {self.study_digest, other.study_digest} - {None}
        return self.scan_digest == other.scan_digest and len(studies) <= 1


class Provenance(FrozenModel):
    """The origin of one output file.

    Attributes:
        source: The case's input.
        model: Digest of the model's weights and settings.
        options: The options that affect the result. They must not contain a path.
        labels: The label set of a mask.
    """

    source: Source | None = None
    model: str | None = None
    options: dict[str, Any] = {}  # noqa: RUF012  (pydantic copies defaults)
    labels: LabelSet | None = None

    @property
    def method_digest(self) -> str | None:
        """Return a digest of `model` and `options`, or None if the model is unknown."""
        return self.model and compute_digest(self.model, self.options)


def compute_voxel_digest(channel: np.ndarray) -> str:
    """Return a CRC-32 digest, chosen for speed, of a channel in canonical orientation."""
    checksum = isal_zlib.crc32(np.ascontiguousarray(channel, np.float32).data)
    return compute_digest(channel.shape, checksum)


def _compute_input_digest(path: Path) -> str:
    return compute_image_digest(path) if get_extension(path) else compute_dicom_digest(path)


@dataclass
class CaseInput:
    """A case's input files. Voxels are read only if the bytes differ from the recorded ones.

    Attributes:
        scans: The scan's channels, if given.
        mask: The input mask, if given.
        inherited: The source that the mask's own manifest records.
        series: The DICOM series selector.
    """

    scans: Sequence[Path] = ()
    mask: Path | None = None
    inherited: Source | None = None
    series: str | None = None

    @cached_property
    def file_digest(self) -> str:
        """Return a digest of `series` and the bytes of all input files."""
        paths = [*self.scans, *filter(None, [self.mask])]
        return compute_digest(self.series, *map(_compute_input_digest, paths))

    def create_source(self, scan_digest: str | None = None, mask: Volume | None = None) -> Source:
        """Build a `Source` from the `scan_digest` and the `mask` that the command has read."""
        study_digest = None
        if self.scans and not get_extension(self.scans[0]):
            study_digest = read_study_digest(self.scans[0])
        elif self.inherited and not self.scans:
            scan_digest, study_digest = self.inherited.scan_digest, self.inherited.study_digest
        return Source(
            file_digest=self.file_digest,
            scan_digest=scan_digest,
            study_digest=study_digest,
            foreground_mm=None if mask is None else _sample_foreground(mask),
        )

    def is_unchanged(self, recorded: Source | None) -> bool:
        """Return whether the input files are readable and match the recorded file digest."""
        try:
            return recorded is not None and recorded.file_digest == self.file_digest
        except (CVUNetError, OSError):
            return False

    def matches_source(self, recorded: Source) -> bool:
        """Return whether this input and `recorded` come from the same scan.

        If either scan is unknown, compare masks: a corrected mask keeps most of its foreground,
        and another subject's does not. An unreadable input matches, so that the command reports
        its read error.
        """
        try:
            if recorded.file_digest == self.file_digest:
                return True
            if recorded.scan_digest and self._scan_source.scan_digest:
                return recorded.is_same_scan(self._scan_source)
            if self.mask is None or recorded.foreground_mm is None:
                return False
            return _contains_majority(read_labels(self.mask), recorded.foreground_mm)
        except (CVUNetError, OSError):
            return True

    @cached_property
    def _scan_source(self) -> Source:
        if not self.scans:
            return self.create_source()
        return self.create_source(
            compute_voxel_digest(read_scan(self.scans, self.series).channels[0])
        )


def _sample_foreground(mask: Volume) -> list[list[float]]:
    indices = np.flatnonzero(mask.array != 0)
    sample = indices[:: len(indices) // FOREGROUND_SAMPLE_COUNT + 1]
    voxels = np.column_stack(np.unravel_index(sample, mask.grid.shape))
    return mask.grid.to_world_mm(voxels).round(3).tolist()


def _contains_majority(mask: Volume, points_mm: Sequence[Sequence[float]]) -> bool:
    """Return whether at least half of `points_mm` are in the foreground of `mask`."""
    voxels = np.rint(mask.grid.to_indices(np.reshape(points_mm, (-1, 3)))).astype(int)
    valid_voxels = voxels[is_inside(voxels, mask.grid.shape)]
    return bool(2 * np.count_nonzero(mask.array[tuple(valid_voxels.T)]) >= len(points_mm))
