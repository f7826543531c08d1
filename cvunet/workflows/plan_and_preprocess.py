"""Check, fingerprint, plan, split and preprocess a dataset."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from cvunet.core.console import format_count, log
from cvunet.core.errors import CVUNetError
from cvunet.core.plans import CASCADE, Configuration, Plans
from cvunet.core.storage import remove_path
from cvunet.dataloading.candidate_cache import ensure_candidates, log_candidate_recall
from cvunet.datasets.cache import ensure_cache
from cvunet.datasets.dataset import DatasetName, RawDataset
from cvunet.datasets.splits import load_splits
from cvunet.datasets.workspace import Workspace
from cvunet.planning.fingerprinting import extract_fingerprint
from cvunet.planning.recipes import RECIPES


def plan_and_preprocess(
    dataset: DatasetName,
    *,
    configurations: Sequence[str] | None = None,
    plans: str = "default",
    gpu_memory_gb: float | None = None,
    preprocess: bool = True,
    clean: bool = False,
    overwrite: bool = False,
    workers: int | Sequence[int] | None = None,
    fingerprint_workers: int | None = None,
) -> Plans:
    """Validate a dataset, and write its fingerprint, plans, splits and preprocessing cache.

    Args:
        dataset: The name, number or path of a raw dataset.
        configurations: The configurations to preprocess; by default all in the plans.
            `3d_cascade` is planned if it is listed, or if a label has the role `lesion`.
        plans: A recipe (`default` or `paper`), or the name or path of an existing plans file.
        gpu_memory_gb: The memory budget of `3d_fullres`; by default the recipe's.
        preprocess: Whether to fill the cache after the plans and splits are written.
        clean: Whether to measure every case again, even if its statistics are cached.
        overwrite: Whether to replace a recipe's plans file even if it was edited.
        workers: One thread count, or one per configuration, of which the last repeats.
        fingerprint_workers: The thread count for the fingerprint; by default the first `workers`.

    Returns:
        The plans as stored, including any edits.

    Raises:
        CVUNetError: If the dataset or the plans are invalid, a configuration is unknown, or
            `gpu_memory_gb` is too small or conflicts with an edited plans file.
    """
    worker_counts = [*workers] if isinstance(workers, Sequence) else [workers]
    workspace = Workspace.open(dataset, check_contents=True)
    _report_subjects(workspace.dataset)
    if clean:
        remove_path(workspace.directory / "surveys")
    fingerprint = extract_fingerprint(workspace, fingerprint_workers or worker_counts[0])
    fingerprint.save(workspace.directory / "fingerprint.json")
    log.info("%s", "\n  ".join([f"{workspace.dataset.name}:", *fingerprint.format_summary()]))
    if plans in RECIPES:
        recipe = RECIPES[plans]
        derived = recipe.make_plans(fingerprint, gpu_memory_gb or recipe.gpu_memory_gb)
        if CASCADE in (configurations or ()) or _has_aneurysm_label(workspace.dataset):
            cascade = recipe.make_cascade(fingerprint, derived.get_configuration("3d_fast"))
            derived = derived.copy_with(configurations=derived.configurations | {CASCADE: cascade})
        _update_reasons(workspace.get_plans_path(plans), derived)
        if not workspace.save_plans(plans, derived, overwrite=overwrite):
            message = (
                f"{plans}.json was edited, or is from an earlier version, so it is kept. Pass "
                "--overwrite to plan again; the file is then moved to earlier_plans."
            )
            if gpu_memory_gb:
                raise CVUNetError(f"The GPU memory target cannot be applied: {message}")
            log.warning("%s", message)
    elif gpu_memory_gb:
        log.warning("The GPU memory target is ignored, because '%s' is not a recipe.", plans)
    planned = workspace.load_plans(plans)
    names = configurations or planned.configurations
    selected = {name: planned.get_configuration(name) for name in names}
    _log_reasons(selected)
    splits, caches = load_splits(workspace), {}
    for index, configuration in enumerate(selected.values() if preprocess else ()):
        worker_count = worker_counts[min(index, len(worker_counts) - 1)]
        settings, cases = configuration.preprocessing, workspace.dataset.training
        if settings not in caches:
            caches[settings] = ensure_cache(workspace, cases, settings, worker_count)
        if configuration.cascade:
            cached, labels = caches[settings], planned.labels
            log_candidate_recall(ensure_candidates(cached, configuration, labels, worker_count))
    log.info("Plans: %s (%s)", workspace.get_plans_path(plans), format_count(len(splits), "fold"))
    return planned


def _update_reasons(path: Path, plans: Plans) -> None:
    """Rewrite `path` if it differs from `plans` only in `reasons`, which is not an edit."""
    reasons = {"configurations": {"__all__": {"reasons"}}}
    with suppress(CVUNetError):  # `save_plans` handles a missing, invalid or read-only file.
        stored, settings = Plans.load(path), plans.model_dump(exclude=reasons)
        if stored != plans and stored.model_dump(exclude=reasons) == settings:
            plans.save(path)


def _log_reasons(configurations: Mapping[str, Configuration]) -> None:
    """Log the reasons of each configuration, omitting those logged for an earlier one."""
    logged: set[str] = set()
    for name, configuration in configurations.items():
        lines = [f"{topic}: {reason}" for topic, reason in configuration.reasons.items()]
        heading = f"{name}, where it differs:" if logged else f"{name}:"
        log.info("%s", "\n  ".join([heading, *(line for line in lines if line not in logged)]))
        logged.update(lines)


def _has_aneurysm_label(dataset: RawDataset) -> bool:
    """Return True if a label has the role `lesion`. Warn and return False if one is ambiguous."""
    try:
        dataset.labels.check_roles()
    except CVUNetError as error:
        log.warning("%s is not planned. %s", CASCADE, error)
        return False
    return bool(dataset.labels.aneurysm_values)


def _report_subjects(dataset: RawDataset) -> None:
    """Log the subject count, and warn about subjects that are in both training and test set."""
    subjects = {case.patient for case in dataset.training}
    if len(subjects) == 1 < len(dataset.training):
        log.warning("All training cases are of one subject, so there are no folds, only 'all'.")
    elif len(subjects) < len(dataset.training):
        log.info("The %d training cases are of %d subjects.", len(dataset.training), len(subjects))
    if leaked := [case.name for case in dataset.test if case.patient in subjects]:
        log.warning(
            "The test cases %s share a subject with training cases, which inflates their scores. "
            "Put all scans of a subject in the same set.",
            leaked[:5],
        )
