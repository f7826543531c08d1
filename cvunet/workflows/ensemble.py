"""Averaging of the probabilities that several models have saved."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from cvunet.core.console import format_count, log
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.core.labels import LabelSet, compute_argmax_class
from cvunet.core.parallel import map_cases
from cvunet.core.storage import PathLike, compute_digest
from cvunet.datasets.case_files import (
    check_outside_dataset,
    find_label_files,
    get_label_stem,
    get_mask_path,
)
from cvunet.datasets.manifest import PREDICTION_KIND, Claim, ManifestCache, claim_outputs
from cvunet.datasets.pairing import pair_cases
from cvunet.datasets.provenance import Provenance
from cvunet.datasets.warning_files import (
    find_mask_warnings,
    get_warnings_path,
    read_warnings,
    write_warnings,
)
from cvunet.inference.ensembling import average_probabilities
from cvunet.io.images import read_grid, write_volume
from cvunet.io.probabilities import get_probabilities_path, read_probabilities, write_probabilities


def load_saved_probabilities(directory: Path, case: str) -> tuple[Volume, list[int]]:
    """Return the probabilities of `case` on its mask's grid, and each channel's label value."""
    path = get_probabilities_path(directory, case)
    probabilities, values = read_probabilities(path)
    grid = read_grid(get_mask_path(directory, case))
    if probabilities.shape != (len(values), *grid.shape):
        raise CVUNetError(f"{path} and its mask differ in shape. Predict the case again.")
    return Volume(probabilities, grid), values


def ensemble(
    inputs: Sequence[PathLike],
    output: PathLike,
    *,
    save_probabilities: bool = False,
    workers: int | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Average the saved probabilities of each case, and write the resulting masks.

    Args:
        inputs: Directories that `predict_folder` wrote with `save_probabilities=True`. Each must
            hold every case, with the same labels.
        output: Directory for `CASE.nii.gz`. The inputs' warnings files are merged into it.
        save_probabilities: Also write the average as `CASE.npz`.
        workers: Thread count. None derives it from the core count.
        overwrite: Replace files that are edited, of another scan, or not written by cvunet.

    Returns:
        The case names.

    Raises:
        CVUNetError: If a case's probabilities are missing, stale, or differ in scan, grid or
            labels, or if an output file conflicts with an existing one.
    """
    directories, output, manifests = list(map(Path, inputs)), Path(output), ManifestCache()
    members = _pair_members(directories)
    check_outside_dataset(output)
    case_inputs = {case: manifests.create_input(masks[0]) for case, masks in members.items()}
    claims = {}
    for case in members:
        names = [get_warnings_path(output, case).name, get_mask_path(output, case).name]
        if save_probabilities:
            names.insert(1, get_probabilities_path(output, case).name)
        claims[case] = Claim(names, case, case_inputs[case])

    def ensemble_case(case: str) -> None:
        masks, staging = members[case], outputs.staging
        provenances = _check_members(masks, directories, manifests)
        first, values = load_saved_probabilities(masks[0].parent, get_label_stem(masks[0]))

        def read_aligned_probabilities(mask: Path) -> np.ndarray:
            other, other_values = load_saved_probabilities(mask.parent, get_label_stem(mask))
            if other_values != values:
                raise CVUNetError(f"{mask.parent} has labels {other_values}, expected {values}.")
            return other.align_to(first.grid, str(mask), str(masks[0])).array

        others = map(read_aligned_probabilities, masks[1:])
        mean = average_probabilities(chain([first.array], others))
        if save_probabilities:
            write_probabilities(get_probabilities_path(staging, case), mean, values)
        labels = LabelSet.from_names({str(value): value for value in values[1:]})
        mask = Volume(labels.to_values(compute_argmax_class(mean[1:])), first.grid)
        warnings = read_warnings(map(find_mask_warnings, masks))
        write_warnings(get_warnings_path(staging, case), warnings)
        write_volume(get_mask_path(staging, case), mask, geometry_from=masks[0])
        provenance = Provenance(
            source=case_inputs[case].create_source(mask=mask),
            model=compute_digest([member.method_digest for member in provenances]),
            labels=provenances[0].labels,
        )
        outputs.commit(claims[case], provenance)

    all_masks = chain.from_iterable(members.values())
    with claim_outputs(
        output, PREDICTION_KIND, claims.values(), inputs=all_masks, overwrite=overwrite
    ) as outputs:
        outputs.mark_stale(members)
        map_cases(ensemble_case, list(members), "Ensembling", workers)
    log.info("Wrote %s to %s", format_count(len(members), "mask"), output)
    return list(members)


def _pair_members(directories: Sequence[Path]) -> dict[str, list[Path]]:
    """Return each case's masks, from those directories that hold it."""
    members: dict[str, list[Path]] = {}
    for directory in directories:
        pairs, _, unmatched = pair_cases(members, find_label_files(directory))
        for case, mask in (pairs | {get_label_stem(path): path for path in unmatched}).items():
            members.setdefault(case, []).append(mask)
    return dict(sorted(members.items()))


def _check_members(
    masks: Sequence[Path], directories: Sequence[Path], manifests: ManifestCache
) -> list[Provenance]:
    """Return the masks' provenances, or raise if one is missing, stale or of another scan."""
    if len(masks) < len(directories):
        raise CVUNetError(
            f"{masks[0]}: only {len(masks)} of {len(directories)} directories have this case. "
            "Predict it into each, with --save_probabilities."
        )
    provenances = list(map(manifests.get_provenance, masks))
    for mask, provenance in zip(masks, provenances, strict=True):
        path = get_probabilities_path(mask.parent, get_label_stem(mask))
        if path.is_file() and manifests.get_provenance(path) != provenance:
            raise CVUNetError(
                f"{path} is from another run than its mask. Predict with --save_probabilities."
            )
    sources = [item.source for item in provenances if item.source and item.source.scan_digest]
    if not all(source.is_same_scan(sources[0]) for source in sources):
        raise CVUNetError(
            f"{', '.join(map(str, masks))} come from different scans. Predict the case again."
        )
    return provenances
