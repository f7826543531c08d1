"""Postprocessing of a directory of masks."""

from collections.abc import Sequence
from pathlib import Path

from cvunet.core.console import format_count, log
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.core.parallel import map_cases
from cvunet.core.paths import find_results
from cvunet.core.plans import PostprocessingStep
from cvunet.core.storage import PathLike
from cvunet.datasets.case_files import check_outside_dataset, find_label_files, get_mask_path
from cvunet.datasets.dataset import DatasetName
from cvunet.datasets.manifest import PREDICTION_KIND, Claim, ManifestCache, claim_outputs
from cvunet.datasets.mask_labels import infer_output_labels
from cvunet.datasets.provenance import Provenance
from cvunet.datasets.warning_files import (
    find_mask_warnings,
    get_warnings_path,
    read_warnings,
    write_warnings,
)
from cvunet.datasets.workspace import Workspace
from cvunet.io.images import write_volume
from cvunet.io.label_maps import read_labels
from cvunet.morphology.postprocessing import apply_postprocessing, describe_steps
from cvunet.planning.recipes import RECIPES
from cvunet.workflows.model_selection import SELECTION_FILE, ModelSelection


def postprocess(
    source: PathLike,
    output: PathLike,
    *,
    recipe: str = "default",
    dataset: DatasetName | None = None,
    steps: Sequence[PostprocessingStep] | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Apply postprocessing steps to each label of each mask.

    Args:
        source: A mask, or a directory of masks.
        output: Directory for `CASE.nii.gz`. A mask's warnings file is copied with it.
        recipe: Where the steps come from if `steps` is None. `"paper"` has fixed steps,
            `"default"` uses those in the best.json of `dataset` (none without `dataset`), and any
            other name is a plans file of `dataset`.
        dataset: Name, number or path of the dataset that `recipe` refers to.
        steps: The steps to apply, in order, instead of the recipe's.
        workers: Thread count. None derives it from the core count.
        overwrite: Replace files that are edited, of another scan, or not written by cvunet.

    Returns:
        The case names.

    Raises:
        CVUNetError: If `recipe` and `dataset` determine no steps, a mask is unreadable or stale,
            or an output file conflicts with an existing one.
    """
    steps = _resolve_steps(recipe, dataset) if steps is None else steps
    masks, output = find_label_files(Path(source)), Path(output)
    check_outside_dataset(output)
    manifests, labels = ManifestCache(), infer_output_labels(masks, output)
    inputs = {case: manifests.create_input(path) for case, path in masks.items()}
    claims = {}
    for case in masks:
        names = [get_warnings_path(output, case).name, get_mask_path(output, case).name]
        claims[case] = Claim(names, case, inputs[case])

    def postprocess_case(case: str) -> None:
        path, staging = masks[case], outputs.staging
        inherited, mask = manifests.get_provenance(path), read_labels(path, labels)
        canonical = mask.to_canonical()
        result = Volume(apply_postprocessing(canonical.array, steps), canonical.grid)
        write_warnings(get_warnings_path(staging, case), read_warnings([find_mask_warnings(path)]))
        write_volume(get_mask_path(staging, case), result.align_to(mask.grid), geometry_from=path)
        provenance = Provenance(
            source=inputs[case].create_source(mask=mask),
            model=inherited.method_digest,
            options={"postprocessing": [step.model_dump(mode="json") for step in steps]},
            labels=inherited.labels or labels,
        )
        outputs.commit(claims[case], provenance)

    with claim_outputs(
        output, PREDICTION_KIND, claims.values(), inputs=masks.values(), overwrite=overwrite
    ) as outputs:
        outputs.mark_stale(masks)
        map_cases(postprocess_case, list(masks), "Postprocessing", workers)
    mask_count = format_count(len(masks), "mask")
    log.info("Wrote %s to %s (steps: %s)", mask_count, output, describe_steps(steps))
    return list(masks)


def _resolve_steps(recipe: str, dataset: DatasetName | None) -> Sequence[PostprocessingStep]:
    if recipe not in RECIPES:
        return _load_planned_steps(recipe, dataset)
    if (fixed_steps := RECIPES[recipe].postprocessing) is not None:
        return fixed_steps
    if dataset is None:
        log.warning(
            f"The masks are copied unchanged: recipe '{recipe}' applies only the steps that "
            "cross-validation selected. Give the dataset with -d, or use --recipe paper or --steps."
        )
        return ()
    path = find_results(dataset) / SELECTION_FILE
    if not path.is_file():
        raise CVUNetError(f"{path} does not exist. Run cvunet_find_best_configuration first.")
    return ModelSelection.load(path).postprocessing


def _load_planned_steps(plans: str, dataset: DatasetName | None) -> Sequence[PostprocessingStep]:
    if dataset is None:
        raise CVUNetError(
            f"`recipe` must be {' or '.join(RECIPES)}, got '{plans}'. For a plans file, add -d."
        )
    configurations = Workspace.open(dataset).load_plans(plans).configurations.values()
    distinct_steps = {configuration.postprocessing for configuration in configurations} - {()}
    if len(distinct_steps) > 1:
        raise CVUNetError(f"The configurations of '{plans}' differ in postprocessing. Use --steps.")
    return next(iter(distinct_steps), ())
