"""The files that a prediction writes for one case."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cvunet.core.console import format_count, log
from cvunet.core.geometry import Volume
from cvunet.core.labels import LabelSet
from cvunet.core.storage import write_bytes
from cvunet.datasets.case_files import get_mask_path
from cvunet.datasets.warning_files import get_warnings_path, write_warnings
from cvunet.inference.predictor import Prediction, PreparedScan
from cvunet.io.findings import get_findings_path, get_markups_path, write_markups
from cvunet.io.images import write_volume
from cvunet.io.probabilities import get_probabilities_path, write_probabilities
from cvunet.io.redaction import strip_directories


@dataclass(frozen=True)
class PredictionFiles:
    """The path of every file that a prediction can write for `case`."""

    case: str
    mask: Path
    warnings: Path
    probabilities: Path
    findings: Path
    markups: Path
    page: Path
    segmentation: Path
    report: Path

    @classmethod
    def from_case(cls, directory: Path, case: str) -> Self:
        return cls(
            case=case,
            mask=get_mask_path(directory, case),
            warnings=get_warnings_path(directory, case),
            probabilities=get_probabilities_path(directory, case),
            findings=get_findings_path(directory, case),
            markups=get_markups_path(directory, case),
            page=directory / f"{case}.html",
            segmentation=directory / f"{case}.seg.dcm",
            report=directory / f"{case}.sr.dcm",
        )

    def list_names(
        self, *, probabilities: bool = False, findings: bool = False, dicom: bool = False
    ) -> list[str]:
        """Return the file names in commit order. The mask is last, to mark the case complete."""
        paths = [self.warnings] + [self.probabilities] * probabilities
        paths += [self.findings, self.markups, self.page] * findings
        paths += [self.segmentation] * dicom + [self.report] * (dicom and findings)
        return [path.name for path in (*paths, self.mask)]

    def write(
        self,
        prediction: Prediction,
        scan: PreparedScan,
        labels: LabelSet,
        sources: Sequence[Path],
        dicom: bool,
    ) -> None:
        """Write `prediction` of the scan read from `sources`, and DICOM results if `dicom`."""
        if scan.dicom:
            log.info("%s: %s", self.case, scan.dicom.title)
        warnings = [strip_directories(text, sources) for text in prediction.warnings]
        mask, detection, encoded = prediction.label_map, prediction.detection, {}
        if dicom and (stack := scan.dicom):
            # slow to import
            from cvunet.io.dicom.results import encode_report, encode_segmentation

            encoded[self.segmentation] = encode_segmentation(stack, mask, labels, warnings)
            if detection:
                encoded[self.report] = encode_report(stack, detection, warnings)
        for warning in warnings:
            log.warning("%s: %s", self.case, warning)
        write_warnings(self.warnings, warnings)
        if prediction.probabilities is not None:
            write_probabilities(self.probabilities, prediction.probabilities, labels.values)
        if detection:
            from cvunet.reports.findings_page import write_findings_page  # slow to import

            detection.save(self.findings)
            write_markups(self.markups, detection.findings)
            image = Volume(scan.inputs[0].image.array[0], scan.inputs[0].image.grid)
            log.info("%s: %s", self.case, format_count(len(detection.findings), "finding"))
            write_findings_page(self.page, self.case, image, detection, warnings)
        for path, content in encoded.items():
            write_bytes(path, content)
        write_volume(self.mask, mask, geometry_from=sources[0])
