"""The schema of CASE.findings.json, and writing of findings as a 3D Slicer markups file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field

from cvunet.core.geometry import Grid
from cvunet.core.plans import Millimeters
from cvunet.core.storage import FrozenModel, VersionedModel, write_json

SUFFIX = ".findings.json"
Position = Annotated[tuple[float, ...], Field(min_length=3, max_length=3)]
# Slicer identifies the format by this string. The URL is never requested.
_MARKUPS_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/"
    "Schema/markups-schema-v1.0.3.json#"
)


class Finding(FrozenModel):
    """A detected lesion, with a box aligned to the LPS axes.

    Unknown keys are ignored and most keys are optional, so that other detectors' files are valid.
    """

    model_config = ConfigDict(extra="ignore")

    center_lps_mm: Position
    box_size_mm: Millimeters = (16.0, 16.0, 16.0)
    score: float = 1.0
    diameter_mm: float | None = None
    volume_mm3: float | None = None

    def contains_point(self, point_lps_mm: np.ndarray) -> bool:
        """Return whether the point is inside the box."""
        return bool((2 * np.abs(point_lps_mm - self.center_lps_mm) <= self.box_size_mm).all())


class SearchRegion(FrozenModel):
    """The voxels that a detector searched. `affine` maps their z, y, x index to LPS in mm."""

    shape: tuple[int, int, int]
    affine: tuple[tuple[float, float, float, float], ...] = Field(min_length=4, max_length=4)

    @classmethod
    def from_grid(cls, grid: Grid) -> "SearchRegion":
        return cls(shape=grid.shape, affine=grid.affine.round(6).tolist())

    def contains_point(self, point_lps_mm: np.ndarray) -> bool:
        """Return whether the point is inside the region."""
        return Grid(self.shape, np.array(self.affine)).contains_point(point_lps_mm)


class DetectionResult(VersionedModel):
    """A detector's output for one scan. `searched` is None unless a fixed crop excluded voxels."""

    model_config = ConfigDict(extra="ignore")

    findings: tuple[Finding, ...]
    cutoff: float | None = None
    below_cutoff: tuple[Finding, ...] = ()
    searched: SearchRegion | None = None

    @classmethod
    def from_candidates(
        cls, candidates: Sequence[Finding], cutoff: float, searched: SearchRegion | None
    ) -> "DetectionResult":
        """Split `candidates` into `findings` and `below_cutoff` at the score `cutoff`."""
        return cls(
            findings=[finding for finding in candidates if finding.score >= cutoff],
            cutoff=cutoff,
            below_cutoff=[finding for finding in candidates if finding.score < cutoff],
            searched=searched,
        )


def get_findings_path(directory: Path, case: str) -> Path:
    return directory / f"{case}{SUFFIX}"


def get_markups_path(directory: Path, case: str) -> Path:
    return directory / f"{case}.mrk.json"


def write_markups(path: Path, findings: Sequence[Finding]) -> None:
    """Write `findings` as a point list, for navigation in Slicer, and one box per finding."""
    common = {"coordinateSystem": "LPS", "locked": True}
    box_type = {
        "type": "ROI",
        **common,
        "roiType": "Box",
        "orientation": np.eye(3).ravel().tolist(),
    }
    points, boxes = [], []
    for index, finding in enumerate(findings, start=1):
        name, center = f"Finding {index} (score {finding.score:.2f})", finding.center_lps_mm
        points.append({"label": name, "position": center})
        boxes.append({**box_type, "name": name, "center": center, "size": finding.box_size_mm})
    fiducials = {"type": "Fiducial", **common, "controlPoints": points}
    write_json(path, {"@schema": _MARKUPS_SCHEMA, "markups": [fiducials, *boxes]})
