"""cvunet_evaluate: score predicted masks against reference masks."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from cvunet.core.console import create_progress_bar, log
from cvunet.core.labels import LabelSet
from cvunet.core.parallel import map_cases
from cvunet.core.storage import PathLike, compute_file_digest
from cvunet.datasets.case_files import find_label_files
from cvunet.datasets.dataset import find_dataset_labels
from cvunet.datasets.manifest import Claim, OutputDirectory
from cvunet.datasets.mask_labels import infer_batch_labels
from cvunet.datasets.provenance import CaseInput, Provenance
from cvunet.evaluation import segmentation
from cvunet.evaluation.inputs import pair_predictions, read_provenances, warn_if_scans_changed
from cvunet.evaluation.overlap import Overlap, get_overlap_name, read_overlap, write_overlap

EVALUATION_KIND, EVALUATION_REPORT = "evaluation", Claim(["metrics.csv", "summary.json"])


def evaluate(
    reference: PathLike | Mapping[str, Path],
    prediction: PathLike,
    output: PathLike,
    *,
    labels: Sequence[int] | None = None,
    label_set: LabelSet | None = None,
    predicted_only: bool = False,
    workers: int | None = None,
    overwrite: bool = False,
    write_picture: Callable[[Path, Overlap, str], None] | None = None,
) -> segmentation.EvaluationSummary:
    """Score predicted masks, and write metrics.csv and summary.json.

    Args:
        reference: A reference mask, a directory of them, or their paths by case name.
        prediction: A predicted mask or a directory of them.
        output: The output directory. Its files keep the other cases of an earlier evaluation.
        labels: The label values to score. Defaults to all.
        label_set: Label names, regions and ignore label. Defaults to those of the dataset that
            contains the references, if any.
        predicted_only: Score only the references that have a prediction, such as one fold.
        workers: The number of cases processed in parallel. Defaults to an automatic choice.
        overwrite: Drop earlier cases, and replace files that cvunet did not write.
        write_picture: Called per case with the path of CASE.png, the overlap and the case name.

    Returns:
        The content of summary.json.

    Raises:
        CVUNetError: If a prediction is missing, stale or on another grid than its reference,
            if all masks are empty, or if an output file conflicts.
    """
    references = reference if isinstance(reference, Mapping) else find_label_files(Path(reference))
    predictions = find_label_files(Path(prediction))

    def describe_missing_file(case: str) -> str:
        return f"{references[case]} has no prediction in {prediction}"

    paired = pair_predictions(references, predictions, predicted_only, describe_missing_file)
    pairs = {case: (references[case], path) for case, path in paired.items()}
    origins = read_provenances(pairs)
    paths = [path for pair in pairs.values() for path in pair]
    model_labels = next((origin.labels for origin in origins.values() if origin.labels), None)
    label_set = label_set or find_dataset_labels(paths[0])
    label_set = label_set or infer_batch_labels(paths, model_labels)
    inputs, claims = {}, {}
    for case, origin in origins.items():
        inputs[case] = CaseInput(mask=references[case], inherited=origin.source)
        names = [get_overlap_name(case), *([f"{case}.png"] if write_picture else [])]
        claims[case] = Claim(names, case, inputs[case])
    outputs = OutputDirectory(Path(output), EVALUATION_KIND, inputs=paths, overwrite=overwrite)
    outputs.check_claims([EVALUATION_REPORT, *claims.values()])
    warn_if_scans_changed(paths[0], origins)
    settings = Provenance(options={"labels": sorted(labels or ())}, labels=label_set)
    previous = {}
    if not overwrite:
        previous = segmentation.read_previous_scores(outputs, origins, predictions, settings)

    def evaluate_case(case: str) -> tuple[segmentation.LabelScores, Provenance]:
        case_scores, overlap, mask = segmentation.score_case(pairs[case], labels, label_set)
        write_overlap(outputs.staging / get_overlap_name(case), overlap)
        options = settings.options | {"prediction": compute_file_digest(paired[case])}
        source, model = inputs[case].create_source(mask=mask), origins[case].method_digest
        return case_scores, settings.copy_with(source=source, model=model, options=options)

    with outputs.open():
        results = map_cases(evaluate_case, list(pairs), "Evaluating", workers)
        scores = {case: result[0] for case, result in zip(pairs, results, strict=True)}
        scores = dict(sorted((previous | scores).items())) if previous else scores
        summary = segmentation.write_scores(outputs.staging, scores, labels, label_set)
        if write_picture:
            for case in create_progress_bar(pairs, "Rendering", unit="case"):
                if overlap := read_overlap(outputs.staging, summary, case):
                    write_picture(outputs.staging / f"{case}.png", overlap, case)
        outputs.commit(EVALUATION_REPORT, settings)
        for claim, (_, provenance) in zip(claims.values(), results, strict=True):
            outputs.commit(claim, provenance)
        outputs.discard_cases(outputs.list_cases() - scores.keys())
    segmentation.log_summary(summary)
    if write_picture:
        log.info("Figures: %s", Path(output) / "*.png")
    return summary
