"""Locate, read and validate the input files of one case of a vessel analysis."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.core.labels import LabelSet, clear_ignored_voxels
from cvunet.datasets.case_files import find_label_files, get_label_stem
from cvunet.datasets.manifest import ManifestCache
from cvunet.datasets.pairing import pair_cases
from cvunet.datasets.provenance import CaseInput, Source, compute_voxel_digest
from cvunet.datasets.scan_search import find_cases
from cvunet.datasets.warning_files import find_mask_warnings, get_warnings_path, read_warnings
from cvunet.io.findings import get_findings_path
from cvunet.io.images import read_header_warnings, read_scan
from cvunet.io.label_maps import is_segment_file, read_labels
from cvunet.io.redaction import strip_directories


@dataclass(frozen=True)
class VesselCase:
    """The paths of a case's mask, and of its scan and findings file if it has them."""

    name: str
    mask: Path
    scan: Path | None
    findings: Path | None

    @property
    def result_files(self) -> list[Path]:
        return [path for path in (self.mask, self.findings) if path]

    def read_volumes(
        self, case_input: CaseInput, labels: LabelSet | None
    ) -> tuple[Volume | None, Volume, list[str], Source]:
        """Return the scan, the label map without the ignore label, header warnings and the source.

        Both volumes are in canonical orientation, so that no measurement depends on the axis order.
        """
        image = scan_digest = None
        if case_input.scans:
            scan = read_scan(case_input.scans, case_input.series)
            label_map = read_labels(self.mask, labels, scan.grid, scan.name)
            image, warnings = Volume(scan.channels[0], scan.grid), list(scan.warnings)
            scan_digest = compute_voxel_digest(image.array)
        else:
            label_map = read_labels(self.mask, labels).to_canonical()
            # A segment file always records its geometry, and its layers are not a 3D image.
            warnings = [] if is_segment_file(self.mask) else read_header_warnings(self.mask)
        if labels:
            array, _ = clear_ignored_voxels(label_map.array, label_map.array, labels.ignore_value)
            label_map = Volume(array, label_map.grid)
        return image, label_map, warnings, case_input.create_source(scan_digest, label_map)

    def check_same_scan(self, source: Source, manifests: ManifestCache) -> list[str]:
        """Raise `CVUNetError` if the mask or findings derive from a scan other than `source`.

        An edited file may have been redrawn for the new scan, so it yields a warning instead.
        """
        warnings = []
        for path in self.result_files if source.scan_digest else ():
            recorded = manifests.get_provenance(path).source
            if not recorded or not recorded.scan_digest or recorded.is_same_scan(source):
                continue
            if manifests[path.parent].is_unmodified(path.name):
                origin = "study" if recorded.study_digest else "scan"
                raise CVUNetError(
                    f"{path} is the result of another {origin} than {self.scan or self.mask}. "
                    "Predict the case again, or pass the scan that it was predicted from."
                )
            warnings.append("The results were predicted from another scan, and edited since.")
        return warnings

    def merge_warnings(self, warnings: Sequence[str]) -> list[str]:
        """Return the stored warnings followed by `warnings`, without duplicates or directories."""
        files = [find_mask_warnings(self.mask)]
        files += [get_warnings_path(self.findings.parent, self.name)] if self.findings else []
        paths = [*self.result_files, *filter(None, [self.scan])]
        texts = [strip_directories(text, paths) for text in (*read_warnings(files), *warnings)]
        return list(dict.fromkeys(texts))


def find_vessel_cases(
    scans: Path | None, masks: Path, findings: Path | None, errors: list[object]
) -> list[VesselCase]:
    """Pair scans, masks and findings by name, and append the missing files to `errors`.

    If `masks` is a file, it belongs to the only scan, or else to the scan with its name.
    """
    scan_files, mask_files = find_cases(scans) if scans else {}, find_label_files(masks)
    if masks.is_file() and len(scan_files) == 1:
        mask_files = dict.fromkeys(scan_files, masks)
    elif scans:
        mask_files, missing, _ = pair_cases(scan_files, mask_files, errors)
        for name in () if masks.is_file() and mask_files else missing:
            errors.append(f"{scan_files[name][0]} has no mask in {masks}. Run cvunet_predict.")
    cases = []
    for name, mask in mask_files.items():
        directory = findings or mask.parent
        paths = [get_findings_path(directory, stem) for stem in (name, get_label_stem(mask))]
        path = next(filter(Path.is_file, paths), None)
        if findings and not path:
            errors.append(f"{paths[0]} does not exist. Run the aneurysm model on that case.")
        else:
            cases.append(VesselCase(name, mask, scan_files[name][0] if scans else None, path))
    return cases
