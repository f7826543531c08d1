"""Pair predictions with references, and check their provenance before they are scored."""

from collections.abc import Callable, Mapping
from pathlib import Path

from cvunet.core.console import log
from cvunet.core.errors import collect_errors, raise_errors
from cvunet.datasets.case_files import group_channels, list_image_files
from cvunet.datasets.dataset import find_parent_dataset
from cvunet.datasets.manifest import ManifestCache
from cvunet.datasets.pairing import pair_cases
from cvunet.datasets.provenance import CaseInput, Provenance


def pair_predictions(
    references: Mapping[str, Path],
    files: Mapping[str, Path],
    predicted_only: bool,
    describe_missing_file: Callable[[str], str],
) -> dict[str, Path]:
    """Return the prediction in `files` for each case of `references`.

    Raise `CVUNetError`, worded by `describe_missing_file`, for the cases that have none, unless
    `predicted_only` is set and at least one case has a prediction.
    """
    pairs, missing, unmatched = pair_cases(references, files)
    if not (predicted_only and pairs):
        advice = "Predict that case, or pass --predicted-only to score a subset."
        raise_errors("The input", [f"{describe_missing_file(case)}. {advice}" for case in missing])
    if unscored := sorted(name for name, path in files.items() if path in unmatched):
        log.warning("Skipped predictions that have no reference: %s.", ", ".join(unscored[:10]))
    return pairs


def read_provenances(pairs: Mapping[str, tuple[Path, Path]]) -> dict[str, Provenance]:
    """Return the provenance of each prediction in the (reference, prediction) `pairs`.

    Raise `CVUNetError` if any file is stale.
    """
    manifests, errors, provenances = ManifestCache(), list[object](), {}
    for case, (reference, prediction) in pairs.items():
        with collect_errors(errors):
            manifests.get_provenance(reference)
            provenances[case] = manifests.get_provenance(prediction)
    raise_errors("The input", errors)
    if len(methods := {each.method_digest for each in provenances.values()} - {None}) > 1:
        log.warning("The predictions come from %d different models or options.", len(methods))
    return provenances


def warn_if_scans_changed(reference: Path, provenances: Mapping[str, Provenance]) -> None:
    """Warn about predictions whose source differs from the scan in the dataset of `reference`.

    This is not an error, because predicting from modified copies of the scans is valid.
    """
    if not (dataset := find_parent_dataset(reference)):
        return
    directory = dataset / reference.absolute().parent.name.replace("labels", "images")
    scans = group_channels(list_image_files(directory), []) if directory.is_dir() else {}
    sources = {case: each.source for case, each in provenances.items() if case in scans}
    if changed := [
        case
        for case, source in sources.items()
        if source and source.scan_digest and not CaseInput(scans[case]).matches_source(source)
    ]:
        message = "%d mask(s) derive from other scans than those in %s, and may be stale: %s."
        log.warning(message, len(changed), directory.name, ", ".join(changed[:10]))
