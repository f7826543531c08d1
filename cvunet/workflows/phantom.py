"""Creation of a raw dataset of phantoms."""

import math
from functools import partial
from pathlib import Path

import numpy as np

from cvunet.core.console import format_count, log
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Shape, Volume
from cvunet.core.labels import ANEURYSM_LABELS, LabelSet
from cvunet.core.parallel import map_cases
from cvunet.core.storage import PathLike
from cvunet.datasets import lesion_table
from cvunet.datasets.dataset_json import write_description
from cvunet.datasets.dataset_writing import resolve_new_dataset, stage_dataset
from cvunet.io.tables import Row, write_table
from cvunet.synthesis.implant_target import ImplantTarget
from cvunet.synthesis.simple_phantom import DEFAULT_SHAPE, DEFAULT_SPACING_MM, make_phantom
from cvunet.synthesis.varied_phantom import make_varied_phantom
from cvunet.workflows.implant import write_case, write_implanted_case

MIN_AXIS_VOXELS, MAX_VOXELS = 16, 200_000_000
MIN_LARGE_VESSEL_RADIUS_VOXELS = 1.0
ANEURYSM_SPACING_MM = (0.5, 0.5, 0.5)
# The distribution of aneurysms per patient among the 135 patients of the detection trial.
ANEURYSM_COUNTS, COUNT_PROBABILITIES = (1, 2, 3, 4), np.array([107, 24, 3, 1]) / 135


def make_phantom_dataset(
    name: PathLike,
    cases: int = 8,
    *,
    test_cases: int | None = None,
    seed: int = 0,
    shape: Shape | None = None,
    spacing_mm: tuple[float, ...] | None = None,
    black_blood: bool = False,
    two_labels: bool = False,
    aneurysms: bool = False,
    varied: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
) -> Path:
    """Create a raw dataset of synthetic angiograms with exact labels.

    Args:
        name: Name or path of the new dataset.
        cases: Number of training cases.
        test_cases: Number of test cases. Defaults to a quarter of `cases`, rounded up.
        seed: Seed that, with the case index, determines each phantom.
        shape: Size in voxels as z, y, x. Defaults to (80, 112, 96).
        spacing_mm: Voxel spacing as z, y, x. Defaults to 0.8 mm, or 0.5 mm with `aneurysms`.
        black_blood: Whether vessels are darker than the brain.
        two_labels: Whether vessels with a radius below one voxel get a separate label.
        aneurysms: Whether to implant and label aneurysms instead of labeling vessels. Every
            second phantom has none.
        varied: Whether each phantom has its own random protocol and field of view.
        overwrite: Whether to replace an existing dataset at `name`.
        workers: Number of cases generated in parallel, or None to choose automatically.

    Returns:
        The directory of the new dataset.

    Raises:
        CVUNetError: If options conflict, if `shape` is out of range, or if `name` exists and
            `overwrite` is False.
    """
    if aneurysms and (black_blood or two_labels):
        raise CVUNetError("`aneurysms` cannot be combined with `black_blood` or `two_labels`.")
    if varied and (shape or spacing_mm or black_blood or aneurysms):
        raise CVUNetError("`varied` excludes `shape`, `spacing_mm`, `black_blood` and `aneurysms`.")
    shape = shape or DEFAULT_SHAPE
    spacing_mm = spacing_mm or (ANEURYSM_SPACING_MM if aneurysms else DEFAULT_SPACING_MM)
    if min(shape) < MIN_AXIS_VOXELS or math.prod(shape) > MAX_VOXELS:
        raise CVUNetError(
            f"`shape` must have at least {MIN_AXIS_VOXELS} voxels per axis and at most "
            f"{MAX_VOXELS:,} in total, got {shape} (z, y, x)."
        )
    directory = resolve_new_dataset(name, overwrite=overwrite)
    test_cases = math.ceil(cases / 4) if test_cases is None else test_cases
    label_values = {"large_vessel": 1, "small_vessel": 2} if two_labels else {"vessel": 1}
    names = [f"phantom_{index:03}" for index in range(cases + test_cases)]
    splits = {case: "Tr" if index < cases else "Ts" for index, case in enumerate(names)}
    make_simple = partial(make_phantom, shape=shape, spacing_mm=spacing_mm, black_blood=black_blood)

    def write_phantom(index: int) -> list[Row]:
        case, seeds = names[index], (seed, index)
        if varied:
            phantom = make_varied_phantom(seeds)
        else:
            phantom = make_simple(seeds, separate_spots=aneurysms)
        image, radii = phantom.image, phantom.vessels.radius_mm
        if aneurysms:
            rng = np.random.default_rng([*seeds, 1])
            count = 0 if index % 2 else rng.choice(ANEURYSM_COUNTS, p=COUNT_PROBABILITIES)
            target = ImplantTarget.from_mask(image, radii > 0, case)
            return write_implanted_case(staging, splits[case], case, target, count, rng)
        label_map, voxel_mm = (radii > 0).astype(np.uint8), image.grid.voxel_mm3 ** (1 / 3)
        if two_labels:
            label_map += label_map & (radii < MIN_LARGE_VESSEL_RADIUS_VOXELS * voxel_mm)
        write_case(staging, splits[case], case, image, Volume(label_map, image.grid))
        return []

    with stage_dataset(directory, splits) as staging:
        lesions = map_cases(write_phantom, range(len(names)), "Phantoms", workers)
        if aneurysms:
            write_table(staging / lesion_table.FILE_NAME, [row for rows in lesions for row in rows])
        labels = ANEURYSM_LABELS if aneurysms else LabelSet.from_names(label_values)
        write_description(staging, ["black-blood MR" if black_blood else "MRA"], labels)
    summary = format_count(cases, "phantom")
    log.info("%s for training and %d for testing: %s", summary, test_cases, directory)
    return directory
