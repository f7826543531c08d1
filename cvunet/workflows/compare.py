"""cvunet_compare: compare the evaluations of several models statistically."""

from collections.abc import Sequence
from pathlib import Path

from cvunet.core.console import log
from cvunet.core.storage import PathLike, write_json
from cvunet.datasets.manifest import Claim, claim_outputs
from cvunet.evaluation.comparison import ComparisonStatistics, compute_statistics, read_evaluations
from cvunet.evaluation.segmentation import format_label_title
from cvunet.reports.comparison_page import format_headline, write_comparison_page
from cvunet.reports.manuscript_table import write_tables

COMPARISON_KIND = "comparison"
COMPARISON_REPORT = Claim(["statistics.json", "table.csv", "table.tex", "report.html"])


def compare(
    evaluations: Sequence[PathLike],
    output: PathLike,
    *,
    names: Sequence[str] | None = None,
    notes: Sequence[str] = (),
    overwrite: bool = False,
) -> ComparisonStatistics:
    """Compare models, and write statistics.json, table.csv, table.tex and report.html.

    Args:
        evaluations: One directory with a metrics.csv per model.
        output: The output directory.
        names: One distinct name per model. Defaults to a path component that differs.
        notes: Text to show at the top of the report.
        overwrite: Replace files that cvunet did not write, or that were edited.

    Returns:
        The content of statistics.json.

    Raises:
        CVUNetError: If a metrics.csv is missing or invalid, if the directories or names are not
            distinct, or if an output file conflicts.
    """
    models, directory = read_evaluations(list(map(Path, evaluations)), names), Path(output)
    with claim_outputs(
        directory, COMPARISON_KIND, [COMPARISON_REPORT], overwrite=overwrite
    ) as outputs:
        results = compute_statistics(models)
        results["notes"] = [*notes, *results["notes"]]
        labels = [entry["label"] for entry in results["anova"]]
        titles = {label: format_label_title(label, models[0].summary) for label in labels}
        write_json(outputs.staging / "statistics.json", results)
        write_tables(outputs.staging, results, titles)
        write_comparison_page(outputs.staging / "report.html", results, titles, models)
        outputs.commit(COMPARISON_REPORT)
    for note in results["notes"]:
        log.warning("%s", note)
    for label, title in titles.items():
        log.info("%s, %s", title, format_headline(results, label))
    log.info("Report: %s", directory / "report.html")
    return results
