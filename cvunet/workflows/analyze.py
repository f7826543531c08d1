"""cvunet_analyze: write a vessel graph, surface and report per mask, and the cohort's tables."""

from pathlib import Path

from cvunet.core.console import format_count, log
from cvunet.core.errors import raise_errors
from cvunet.core.parallel import try_map_cases
from cvunet.core.storage import PathLike
from cvunet.datasets.case_files import check_outside_dataset
from cvunet.datasets.dataset import find_dataset_labels
from cvunet.datasets.manifest import Claim, ManifestCache, claim_outputs
from cvunet.datasets.mask_labels import infer_output_labels
from cvunet.datasets.provenance import Provenance
from cvunet.evaluation.vessel_case import VesselCase, find_vessel_cases
from cvunet.evaluation.vessel_tables import COHORT_TABLES, measure_vessels, update_cohort_tables
from cvunet.io.findings import DetectionResult
from cvunet.io.images import check_series_selector
from cvunet.io.tables import Row, write_table
from cvunet.reports.vessel_page import write_vessel_page
from cvunet.vessels.export import write_graph, write_surface
from cvunet.vessels.measurements import BRANCH_COLUMNS
from cvunet.vessels.surface import Surface

_SUFFIXES = (".graphml", ".branches.csv", ".ply", ".html")


def analyze(
    scans: PathLike | None,
    masks: PathLike,
    output: PathLike,
    *,
    findings: PathLike | None = None,
    series: str | int | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> list[Row]:
    """Measure vessel masks, and write a graph, branch table, surface and report per case.

    Args:
        scans: A scan or a directory of scans to show in the reports, or None.
        masks: A mask or a directory of masks, paired with `scans` by name.
        output: The output directory. Its tables keep the rows of other cases.
        findings: The output directory of an aneurysm model. Defaults to the masks' directory.
        series: The DICOM series to read where a directory contains several.
        workers: The number of cases processed in parallel. Defaults to an automatic choice.
        overwrite: Replace files that cvunet did not write, or wrote from another input.

    Returns:
        The rows that this call wrote to vessels.csv.

    Raises:
        CVUNetError: If an output file conflicts, or if any case fails. The other cases are
            written first.
    """
    directory, errors, manifests = Path(output), list[object](), ManifestCache()
    scan_path, findings_path = (Path(path) if path else None for path in (scans, findings))
    cases = find_vessel_cases(scan_path, Path(masks), findings_path, errors)
    check_outside_dataset(directory)
    paths, selector = [case.mask for case in cases], None if series is None else str(series)
    labels = find_dataset_labels(paths[0]) if cases else None
    labels = labels or infer_output_labels({case.name: case.mask for case in cases}, directory)
    claims = {}
    for case in cases:
        case_input = manifests.create_input(case.mask, [case.scan] if case.scan else (), selector)
        claims[case.name] = Claim([case.name + each for each in _SUFFIXES], case.name, case_input)

    def analyze_case(case: VesselCase) -> tuple[Row, list[Row]]:
        claim = claims[case.name]
        assert claim.case_input
        recorded = {path: manifests.get_provenance(path) for path in case.result_files}
        image, label_map, warnings, source = case.read_volumes(claim.case_input, labels)
        warnings += case.check_same_scan(source, manifests)
        detection = DetectionResult.load(case.findings) if case.findings else None
        result = measure_vessels(
            case.name, label_map, case.mask, labels or recorded[case.mask].labels
        )
        warnings += [] if result.by_label else ["The mask is empty."]
        for warning in (warnings := case.merge_warnings(warnings)):
            log.warning("%s: %s", case.name, warning)
        surface = Surface.from_label_map(label_map)
        graph_path, table_path, mesh_path, page = (outputs.staging / name for name in claim.names)
        write_graph(graph_path, result.graph, result.branches)
        write_table(table_path, result.branches, BRANCH_COLUMNS)
        write_surface(mesh_path, surface)
        write_vessel_page(page, case.name, image, label_map, result, surface, detection, warnings)
        method = recorded[case.mask].method_digest
        outputs.commit(claim, Provenance(source=source, model=method, labels=labels))
        return {"case": case.name, **result.totals, "warnings": " ".join(warnings)}, result.by_label

    files = [*claims.values(), COHORT_TABLES]
    with claim_outputs(directory, "analysis", files, inputs=paths, overwrite=overwrite) as outputs:
        if selector and outputs.list_cases().intersection(claims):
            # A mistyped selector must not remove the cases' rows.
            check_series_selector((case.scan for case in cases if case.scan), selector)
        outputs.mark_stale(claims)
        results, failures = try_map_cases(analyze_case, cases, "Analyzing", workers)
        rows = [row for row, _ in results]
        if rows or outputs.list_files(None):
            label_rows = [row for _, by_label in results for row in by_label]
            update_cohort_tables(outputs, claims, rows, label_rows)
    if rows:
        log.info("Measured %s: %s", format_count(len(rows), "case"), directory / "vessels.csv")
        log.info("Report: %s", directory / f"{rows[0]['case'] if len(rows) == 1 else '*'}.html")
    raise_errors("The input", [*errors, *failures])
    return rows
