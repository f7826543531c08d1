"""The validation report of a cascade's fold."""

from collections.abc import Mapping, Sequence

from cvunet.core.console import log
from cvunet.core.errors import CVUNetError
from cvunet.core.storage import write_json
from cvunet.dataloading.candidate_cache import CandidateCase, compute_candidate_recall
from cvunet.inference.validation_directory import VALIDATION_DIRECTORY, record_cases
from cvunet.io.findings import DetectionResult, get_findings_path
from cvunet.training.run import RunContext
from cvunet.workflows.evaluate_detection import evaluate_detection


def write_cascade_report(
    run: RunContext, validation: Sequence[CandidateCase], results: Mapping[str, DetectionResult]
) -> None:
    """Write `results`, the candidate recall and their evaluation to the validation directory."""
    directory = run.directory / VALIDATION_DIRECTORY
    cases = [case.cached.case for case in validation]
    for name, result in results.items():
        result.save(get_findings_path(directory, name))
    record_cases(directory, cases)
    write_json(directory / "candidate_recall.json", compute_candidate_recall(validation))
    references = {case.name: case.label for case in cases if case.label}
    labels = run.description.labels
    values = labels.expand_values(run.description.lesion_values)
    try:
        evaluate_detection(
            references, directory, directory, labels=values, label_set=labels, predicted_only=True
        )
    except CVUNetError as error:
        log.warning("The model has no validation report: %s", error)
