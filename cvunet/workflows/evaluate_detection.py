"""cvunet_evaluate_detection: score a detector's findings against reference masks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cvunet.core.console import log
from cvunet.core.errors import make_unknown_name_error
from cvunet.core.labels import LabelSet
from cvunet.core.parallel import map_cases
from cvunet.core.storage import PathLike, write_json
from cvunet.datasets import lesion_table
from cvunet.datasets.case_files import find_label_files
from cvunet.datasets.dataset import find_parent_dataset
from cvunet.datasets.dataset_json import read_description
from cvunet.datasets.manifest import Claim, claim_outputs
from cvunet.evaluation import detection
from cvunet.evaluation.detection_summary import DetectionSummary, summarize_outcomes
from cvunet.evaluation.matching import HIT_RULES, CaseOutcome, LabelRoles
from cvunet.evaluation.targets import SENSITIVITY_TARGET, SPECIFICITY_TARGET, Target
from cvunet.io.label_maps import infer_label_set
from cvunet.io.tables import find_table, write_table
from cvunet.reports.detection_page import log_detection_summary, write_detection_page

DETECTION_KIND = "detection evaluation"
DETECTION_REPORT = Claim(["summary.json", "patients.csv", "lesions.csv", "report.html"])


def evaluate_detection(
    reference: PathLike | Mapping[str, Path],
    prediction: PathLike,
    output: PathLike,
    *,
    rule: str = "box",
    labels: Sequence[int] | None = None,
    ignore_label: int | None = None,
    label_set: LabelSet | None = None,
    locations: PathLike | None = None,
    sensitivity: Target = SENSITIVITY_TARGET,
    specificity: Target = SPECIFICITY_TARGET,
    predicted_only: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
) -> DetectionSummary:
    """Score findings files, and write summary.json, patients.csv, lesions.csv and report.html.

    Args:
        reference: A reference mask, a directory of them, or their paths by case name.
        prediction: A directory with one CASE.findings.json per case.
        output: The output directory.
        rule: The hit rule, "box" or "adam".
        labels: The label values of untreated aneurysms. Defaults to the values that `label_set`
            names as such, or without one to every value that is not ignored.
        ignore_label: The label value of treated aneurysms. Findings on it are ignored.
        label_set: The label names. Defaults to those of the dataset that contains the references.
        locations: A table of aneurysm locations. Defaults to that dataset's aneurysms.csv.
        sensitivity: The target and margin for patient sensitivity.
        specificity: The target and margin for patient specificity.
        predicted_only: Score only the references that have a findings file.
        overwrite: Replace files that cvunet did not write, or that were edited.
        workers: The number of cases processed in parallel. Defaults to an automatic choice.

    Returns:
        The content of summary.json.

    Raises:
        CVUNetError: If `rule` is unknown, a findings file is missing, stale or inconsistent with
            its reference, a row of `locations` is ambiguous, or an output file conflicts.
    """
    if rule not in HIT_RULES:
        raise make_unknown_name_error("hit rule", rule, HIT_RULES)
    references = reference if isinstance(reference, Mapping) else find_label_files(Path(reference))
    output, hit_rule = Path(output), HIT_RULES[rule]
    if dataset := find_parent_dataset(next(iter(references.values()))):
        label_set = label_set or read_description(dataset / "dataset.json").labels
        locations = locations or find_table(dataset, Path(lesion_table.FILE_NAME).stem)
    label_set = label_set or infer_label_set(references.values())
    roles = LabelRoles.from_labels(label_set, labels, ignore_label, hit_rule)
    findings = detection.pair_findings(references, Path(prediction), predicted_only)
    if roles.treated:
        log.info("Ignored as treated aneurysms: label %s.", ", ".join(map(str, roles.treated)))
    if hit_rule.treated_value in (roles.lesion or ()):
        message = "Label %d is scored as declared, although ADAM uses it for treated aneurysms."
        log.warning(message, hit_rule.treated_value)

    def match_case_files(case: str) -> CaseOutcome:
        return detection.match_files(references[case], findings[case], label_set, roles, hit_rule)

    inputs = [Path(locations)] if locations else []
    with claim_outputs(
        output, DETECTION_KIND, [DETECTION_REPORT], inputs=inputs, overwrite=overwrite
    ) as outputs:
        matched = map_cases(match_case_files, list(findings), "Matching", workers)
        outcomes = dict(zip(findings, matched, strict=True))
        names = detection.assign_locations(outcomes, Path(locations)) if locations else {}
        summary = summarize_outcomes(
            matched, names, sensitivity, specificity, averages_per_scan=hit_rule.averages_per_scan
        )
        summary["cases_left_out"] = sorted(references.keys() - findings.keys())
        summary["rule"] = {
            "name": rule,
            "description": hit_rule.description,
            "labels": roles.lesion,
            "ignored_label": ignore_label or next(iter(roles.treated), None),
            "ignored_labels": list(roles.treated),
        }
        patients = [detection.make_patient_row(*item) for item in outcomes.items()]
        lesions = [
            detection.make_lesion_row(case, lesion, names.get(lesion, ""))
            for case, outcome in outcomes.items()
            for lesion in outcome.lesions
        ]
        write_json(outputs.staging / "summary.json", summary)
        write_table(outputs.staging / "patients.csv", patients)
        write_table(outputs.staging / "lesions.csv", lesions, detection.LESION_COLUMNS)
        write_detection_page(outputs.staging / "report.html", summary, patients, lesions)
        outputs.commit(DETECTION_REPORT)
    log_detection_summary(summary)
    log.info("Report: %s", output / "report.html")
    return summary
