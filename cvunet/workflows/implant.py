"""Creation of a raw dataset with synthetic aneurysms and hard negatives in real scans."""

from pathlib import Path

import numpy as np
from numpy.random import Generator

from cvunet.core.console import format_count, log
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.core.labels import ANEURYSM_LABELS, compute_foreground_mask
from cvunet.core.parallel import map_cases
from cvunet.core.plans import NAMED_SCHEMES, Normalization
from cvunet.core.storage import PathLike
from cvunet.datasets import case_table, lesion_table
from cvunet.datasets.dataset import Case, DatasetName, get_case_paths, open_dataset
from cvunet.datasets.dataset_json import write_description
from cvunet.datasets.dataset_writing import resolve_new_dataset, stage_dataset
from cvunet.io.images import write_volume
from cvunet.io.tables import Row, write_table
from cvunet.preprocessing.intensity import is_ct_channel
from cvunet.preprocessing.restoration import restore_channels
from cvunet.synthesis.aneurysm_shapes import TEST_SACS, TRAINING_SACS
from cvunet.synthesis.implant_target import ImplantTarget


def write_case(directory: Path, split: str, name: str, image: Volume, mask: Volume) -> None:
    """Write a single-channel case to the raw dataset in `directory`. `split` is "Tr" or "Ts"."""
    (image_path,), label_path = get_case_paths(directory, split, name)
    write_volume(image_path, image)
    write_volume(label_path, mask)


def write_implanted_case(
    directory: Path, split: str, name: str, target: ImplantTarget, count: int, rng: Generator
) -> list[Row]:
    """Write `target` with up to `count` aneurysms as case `name`, and return their table rows.

    Test cases get shapes that occur neither in training cases nor in augmentation.
    """
    sacs = TRAINING_SACS if split == "Tr" else TEST_SACS
    image, mask, aneurysms = target.implant_aneurysms(count, sacs, rng)
    write_case(directory, split, name, image, mask)
    return [
        {"case": name, **lesion_table.make_location_row(sac.center_lps_mm, site), "shape": shape}
        for sac, site, shape in aneurysms
    ]


def implant_dataset(
    dataset: DatasetName,
    name: PathLike,
    *,
    copies: int = 5,
    test_copies: int | None = None,
    aneurysms: int = 3,
    seed: int = 0,
    overwrite: bool = False,
    workers: int | None = None,
) -> Path:
    """Create a raw aneurysm dataset by implanting synthetic aneurysms into a vessel dataset.

    Each labeled scan is written once without implants and `copies` times with them. Intensities
    are first restored as in preprocessing, which leaves an ordinary scan unchanged.

    Args:
        dataset: Name, number or path of a single-channel bright-blood dataset with vessel labels.
        name: Name or path of the new dataset.
        copies: Number of implanted copies per training case.
        test_copies: Number of implanted copies per labeled test case. Defaults to `copies`.
        aneurysms: Number of aneurysms per copy. A copy has fewer if no valid site remains.
        seed: Seed for the sites, shapes and sizes.
        overwrite: Whether to replace an existing dataset at `name`.
        workers: Number of cases processed in parallel, or None to choose automatically.

    Returns:
        The directory of the new dataset.

    Raises:
        CVUNetError: If `dataset` has several channels or an aneurysm label, if no aneurysm fits
            in one of its cases, or if `name` exists and `overwrite` is False.
    """
    source = open_dataset(dataset)
    directory = resolve_new_dataset(name, overwrite=overwrite, inputs=[source.directory])
    if len(source.channels) > 1 or source.labels.aneurysm_values:
        raise CVUNetError(
            f"{source.name} must have one channel, vessel labels and no aneurysms, got channels "
            f"{list(source.channels)} and labels {source.labels.names[1:]}."
        )
    jobs = [("Tr", case) for case in source.training]
    jobs += [("Ts", case) for case in source.test if case.label]
    copy_counts = {"Tr": copies, "Ts": copies if test_copies is None else test_copies}

    def list_copy_names(split: str, case: Case) -> list[str]:
        return [f"{case.name}_implant{index + 1}" for index in range(copy_counts[split])]

    def write_copies(job: tuple[int, tuple[str, Case]]) -> tuple[list[Row], list[Row]]:
        case_index, (split, case) = job
        scan, classes = case.read(source.labels)
        grid, channel_name = scan.grid, source.channels[0]
        scheme = Normalization(scheme="ct" if is_ct_channel(channel_name, *scan.channels) else "mr")
        normalizations = [NAMED_SCHEMES.get(channel_name.casefold(), scheme)]
        image = Volume(restore_channels(scan.channels, grid.spacing_mm, normalizations)[0], grid)
        target = ImplantTarget.from_mask(image, compute_foreground_mask(classes), case.name)
        write_case(staging, split, case.name, image, Volume(0 * classes, grid))
        names, lesion_rows = list_copy_names(split, case), list[Row]()
        for copy_index, copy_name in enumerate(names):
            rng = np.random.default_rng([seed, case_index, copy_index])
            rows = write_implanted_case(staging, split, copy_name, target, aneurysms, rng)
            if not rows:
                raise CVUNetError(
                    f"{case.name} has no bright artery in its mask where an aneurysm fits. "
                    "Implantation requires bright-blood scans."
                )
            lesion_rows += rows
        return [{"case": output, **case.metadata} for output in [case.name, *names]], lesion_rows

    splits = {case.name: split for split, case in jobs}
    splits |= {output: split for split, case in jobs for output in list_copy_names(split, case)}
    with stage_dataset(directory, splits) as staging:
        results = map_cases(write_copies, list(enumerate(jobs)), "Implanting", workers)
        lesion_rows = [row for _, rows in results for row in rows]
        case_rows = [row for rows, _ in results for row in rows]
        write_table(staging / case_table.FILE_NAME, case_rows)
        write_table(staging / lesion_table.FILE_NAME, lesion_rows)
        write_description(staging, source.channels, ANEURYSM_LABELS)
    summary = format_count(len(lesion_rows), "synthetic aneurysm")
    log.info("%s in %d scans: %s", summary, len(case_rows), directory)
    return directory
