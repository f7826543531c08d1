"""cvunet_inspect: write a raw dataset's quality report."""

from pathlib import Path

from cvunet.core.console import format_count, log
from cvunet.core.parallel import map_cases
from cvunet.core.storage import PathLike, compute_digest
from cvunet.datasets.dataset import Case, DatasetName, open_dataset
from cvunet.datasets.manifest import Claim, OutputDirectory
from cvunet.evaluation.quality.case_inspection import InspectedCase, inspect_case
from cvunet.evaluation.quality.flags import MEASURES, flag_cases
from cvunet.io.tables import write_table
from cvunet.reports.inspection_page import render_thumbnail, write_inspection_page


def inspect_dataset(
    dataset: DatasetName, output: PathLike, *, workers: int | None = None, overwrite: bool = False
) -> list[InspectedCase]:
    """Check a raw dataset's scans and labels, and write inspection.csv and report.html.

    Args:
        dataset: The dataset's name, number or path.
        output: The output directory.
        workers: The number of cases processed in parallel. Defaults to an automatic choice.
        overwrite: Replace files that cvunet did not write, or wrote for another dataset.

    Returns:
        One result per training and test case, including excluded and unreadable cases.

    Raises:
        CVUNetError: If the dataset is missing, its layout is invalid, or an output file conflicts.
    """
    raw = open_dataset(dataset)
    # Keyed by dataset, so that another dataset's inspection is not replaced.
    report = Claim(["inspection.csv", "report.html"], compute_digest(raw.name))
    outputs = OutputDirectory(Path(output), "inspection", overwrite=overwrite)
    outputs.check_claims([report])
    jobs = [(case, "training") for case in raw.listed_training]
    jobs += [(case, "test") for case in raw.listed_test]

    def run_job(job: tuple[Case, str]) -> tuple[InspectedCase, str | None]:
        case = inspect_case(*job, raw)
        thumbnail, case.projection = case.projection and render_thumbnail(*case.projection), None
        return case, thumbnail

    cases, thumbnails = zip(*map_cases(run_job, jobs, "Inspecting", workers), strict=True)
    flag_cases(cases)
    rows = [
        {"case": case.name, "set": case.part, "excluded": case.excluded}
        | {key: case.measures.get(key) for key in MEASURES}
        | {"flags": " ".join(case.messages)}
        for case in cases
    ]
    flagged = [case for case in cases if case.messages]
    for case in flagged:
        for message in case.messages:
            log.warning("%s: %s", case.name, message)
    log.info("%s, %d flagged.", format_count(len(cases), "case"), len(flagged))
    with outputs.open():
        write_table(outputs.staging / "inspection.csv", rows)
        write_inspection_page(outputs.staging / "report.html", raw, cases, thumbnails)
        outputs.commit(report)
    log.info("Report: %s", Path(output) / "report.html")
    return list(cases)
