"""Prediction of many scans into one directory. Reading and writing overlap computation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from cvunet.core.console import create_progress_bar, format_count, log
from cvunet.core.errors import CVUNetError
from cvunet.core.parallel import capture_error, map_with_prefetch
from cvunet.core.storage import PathLike
from cvunet.datasets.case_files import check_outside_dataset, get_mask_path
from cvunet.datasets.manifest import PREDICTION_KIND, Claim, OutputDirectory
from cvunet.datasets.provenance import CaseInput, Provenance
from cvunet.datasets.scan_search import find_cases
from cvunet.datasets.warning_files import get_warnings_path
from cvunet.inference.predictor import Prediction, Predictor, PreparedScan
from cvunet.io.dicom.files import is_dicom
from cvunet.io.images import check_series_selector
from cvunet.workflows.prediction_files import PredictionFiles


@dataclass
class BatchResult:
    """The outcome of `predict_folder`.

    Attributes:
        written: The cases whose files were written.
        skipped: The cases whose files were already current.
        failed: The error message of each case that failed.
    """

    written: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)


def predict_folder(
    predictor: Predictor,
    source: PathLike | Mapping[str, Sequence[Path]],
    output: PathLike,
    *,
    save_probabilities: bool = False,
    continue_prediction: bool = False,
    series: str | int | None = None,
    dicom: bool = False,
    num_parts: int = 1,
    part_id: int = 0,
    workers: int = 1,
    overwrite: bool = False,
) -> BatchResult:
    """Predict every case of `source`. A case that fails does not stop the others.

    Args:
        predictor: The model and its options.
        source: A scan, a directory of scans, or the files of each case, one per channel.
        output: The output directory.
        save_probabilities: Also write the class probabilities as CASE.npz.
        continue_prediction: Skip cases whose files came from the same scan, model and options.
        series: The series to read from each DICOM study.
        dicom: Also write DICOM results for DICOM input.
        num_parts: The number of runs that divide the cases among them.
        part_id: The index of this run, in [0, `num_parts` - 1].
        workers: The number of scans that are read ahead in threads.
        overwrite: Replace files that cvunet did not write, were edited or came from another scan.

    Returns:
        The cases that were written, were skipped or failed.

    Raises:
        CVUNetError: Before any prediction, if an argument is invalid or a file in `output` may not
            be replaced.
    """
    if not 0 <= part_id < num_parts:
        raise CVUNetError(f"part_id must be in [0, {num_parts - 1}], got {part_id}.")
    directory, result = Path(output), BatchResult()
    if isinstance(source, Mapping):
        cases, is_in_place = source, False
    else:
        cases = find_cases(Path(source), len(predictor.channels))
        is_in_place = Path(source).resolve() == directory.resolve()
    check_outside_dataset(directory)
    dicom_cases = {case for case, paths in cases.items() if _is_dicom_scan(paths[0])}
    _check_dicom_options(set(cases), dicom_cases, series, dicom)
    if dicom_cases and is_in_place:
        raise CVUNetError(
            f"Masks in {directory} would be read as scans beside its DICOM files. Use another -o."
        )
    all_inputs = [path for paths in cases.values() for path in paths]
    outputs = OutputDirectory(directory, PREDICTION_KIND, inputs=all_inputs, overwrite=overwrite)
    steps = [step.model_dump(mode="json") for step in predictor.postprocessing]
    options = {**predictor.options, "postprocessing": steps}
    provenance = Provenance(model=predictor.model_digest, options=options, labels=predictor.labels)
    claims, inputs, outdated = {}, {}, []
    for case in sorted(cases)[part_id::num_parts]:
        has_series = series is not None and case in dicom_cases
        inputs[case] = CaseInput(cases[case], series=str(series) if has_series else None)
        names = PredictionFiles.from_case(directory, case).list_names(
            probabilities=save_probabilities,
            findings=predictor.task.has_findings,
            dicom=dicom and case in dicom_cases,
        )
        if not _is_current(outputs, case, inputs[case], provenance):
            outdated += [case] if outputs.list_files(case) else []
        elif continue_prediction and _is_complete(outputs, case, names):
            result.skipped.append(case)
            continue
        claims[case] = Claim(names, case, inputs[case])
    outputs.check_claims(claims.values())

    def iterate_cases() -> Iterator[str]:
        for case in claims:
            yield case
            predictor.load()  # overlaps with reading the first scan

    def prepare_case(case: str) -> PreparedScan:
        # Hash the files before reading, so that a scan replaced meanwhile counts as changed.
        with suppress(CVUNetError):
            _ = inputs[case].file_digest
        return predictor.prepare(cases[case], series=series)

    def segment_scan(scan: PreparedScan | CVUNetError) -> tuple[Prediction, PreparedScan]:
        if isinstance(scan, CVUNetError):
            raise scan
        return predictor.segment(scan, probabilities=save_probabilities), scan

    def write_case(job: tuple[str, tuple[Prediction, PreparedScan] | CVUNetError]) -> None:
        case, outcome = job
        if isinstance(outcome, CVUNetError):
            raise outcome
        staged = PredictionFiles.from_case(outputs.staging, case)
        staged.write(*outcome, predictor.labels, cases[case], dicom)
        case_source = inputs[case].create_source(outcome[1].scan_digest)
        outputs.commit(claims[case], provenance.copy_with(source=case_source))

    if series is not None and outputs.list_cases().intersection(outdated):
        # A mistyped selector must not mark results as stale.
        check_series_selector((cases[case][0] for case in claims), str(series))
    if outdated:
        predictor.load()  # a model that fails to load must not mark results as stale
    with outputs.open():
        outputs.mark_stale(outdated)
        scans = map_with_prefetch(capture_error(prepare_case), iterate_cases(), workers)
        outcomes = zip(claims, map(capture_error(segment_scan), scans), strict=True)
        errors = map_with_prefetch(capture_error(write_case), outcomes, workers=1)
        # Closed on an interrupt, so that the writing thread ends before `staging` is removed.
        with closing(errors):  # type: ignore[type-var]
            for case in create_progress_bar(claims, "Predicting", unit="case"):
                if error := next(errors):
                    result.failed[case] = str(error)
                    log.error("%s: %s%s", case, error, _rename_stale_findings(outputs, case))
                else:
                    result.written.append(case)
    skipped = f"; {len(result.skipped)} were already current" if result.skipped else ""
    log.info("Wrote %s to %s%s", format_count(len(result.written), "mask"), directory, skipped)
    return result


def _is_dicom_scan(path: Path) -> bool:
    with suppress(OSError):  # the error is reported when the case is read
        return path.is_dir() or is_dicom(path)
    return False


def _is_current(
    outputs: OutputDirectory, case: str, case_input: CaseInput, provenance: Provenance
) -> bool:
    """Return whether the case's mask is recorded with this input, model and options."""
    entry = outputs.files.get(get_mask_path(outputs.directory, case).name)
    return (
        entry is not None
        and not entry.stale
        and entry.provenance.method_digest == provenance.method_digest
        and case_input.is_unchanged(entry.provenance.source)
    )


def _is_complete(outputs: OutputDirectory, case: str, names: Sequence[str]) -> bool:
    """Return whether every requested file exists. With `overwrite`, it must be unedited."""
    recorded, optional = outputs.list_files(case), get_warnings_path(outputs.directory, case).name
    required = [name for name in names if name != optional or name in recorded]
    if not all(name in recorded and (outputs.directory / name).is_file() for name in required):
        return False
    edited = [name for name in required if not outputs.is_unmodified(name)]
    if edited and not outputs.overwrite:
        log.warning("%s was edited after cvunet wrote it, and is kept.", ", ".join(edited))
    return not (edited and outputs.overwrite)


def _rename_stale_findings(outputs: OutputDirectory, case: str) -> str:
    """Rename stale findings so that no tool reads them. Return a suffix for the error message."""
    files = PredictionFiles.from_case(outputs.directory, case)
    if outputs.is_stale(files.findings.name):
        outputs.rename_file(files.findings.name, f"{case}.earlier-findings.json")
    if files.mask.exists():
        return f" {files.mask} and the files beside it are from an earlier run."
    return ""


def _check_dicom_options(
    cases: set[str], dicom_cases: set[str], series: str | int | None, dicom: bool
) -> None:
    if (dicom or series is not None) and not dicom_cases:
        raise CVUNetError("--dicom and --series are for DICOM input, and no scan here is DICOM.")
    if not dicom:
        return
    try:
        import_module("cvunet.io.dicom.results")
    except ModuleNotFoundError as error:
        raise CVUNetError(
            f'--dicom needs {error.name}. In the cvunet checkout, run: pip install ".[dicom]"'
        ) from error
    if other_cases := sorted(cases - dicom_cases):
        log.warning("No DICOM results are written for %s, which are not DICOM.", other_cases[:5])
