"""Compare the cascade's two recipes at equal training budgets, on synthetic aneurysms.

Aneurysms are implanted into a dataset with vessel labels if one is given, else into phantoms. Test
cases use shapes that are absent from training. Models are cached in the work directory.
"""

import argparse
import os
from pathlib import Path

import numpy as np
from bench import time_command

import cvunet
from cvunet.datasets.dataset import open_dataset
from cvunet.io.images import read_label_map
from cvunet.morphology.lesions import POSITIVE_FRACTION, Lesion, extract_lesions
from cvunet.reports.detection_page import ESTIMATE_TITLES, format_estimate


def count_covered_lesions(model: Path, dataset: Path) -> tuple[int, list[float]]:
    """Return the number of test lesions with a positive candidate VOI, and all their diameters."""
    predictor, covered_count, diameters = cvunet.Predictor(model), 0, []
    voi_size = np.array(predictor.models[0].description.configuration.patch_size)
    for case in open_dataset(dataset).test:
        reference = read_label_map(case.label)
        if lesions := extract_lesions(reference.array, reference.grid):
            scan = predictor.prepare(case.images)
            grid = scan.inputs[0].image.grid
            for lesion in lesions:
                resampled = Lesion(grid.map_indices_from(reference.grid, lesion.points), grid)
                if grid.contains_point(lesion.center_lps_mm):
                    fractions = resampled.compute_voi_fractions(scan.candidates, voi_size)
                    covered_count += fractions.max(initial=0) >= POSITIVE_FRACTION
                diameters.append(lesion.diameter_mm)
    return covered_count, diameters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vessels", nargs="?", type=Path, help="a raw dataset (default: phantoms)")
    parser.add_argument("--work", type=Path, default=Path("cvunet_data/benchmark"))
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--recipes", nargs="+", default=["default", "paper"])
    arguments = parser.parse_args()
    name = f"{arguments.vessels.name if arguments.vessels else 'Phantom'}_aneurysms"
    dataset, work = arguments.work.resolve() / name, arguments.work / f"{name}_runs"
    os.environ["cvunet_preprocessed"] = str(work)  # noqa: SIM112
    if arguments.vessels and not dataset.exists():
        options = "--copies", 4, "--test-copies", 8, "--aneurysms", 4
        time_command("implant", arguments.vessels, dataset, *options)
    elif not dataset.exists():
        time_command("phantom", dataset, "--aneurysms", "--cases", 160, "--test-cases", 200)
    for recipe in arguments.recipes:
        model = work / f"{recipe}_{arguments.minutes:g}_minutes"
        time_command("plan_and_preprocess", "-d", dataset, "-c", "3d_cascade", "-p", recipe)
        options = "-p", recipe, "--minutes", arguments.minutes, "-o", model, "--c"
        time_command("train", dataset, "3d_cascade", "all", *options)
        options = "-o", model / "findings", "-m", model, "--overwrite"
        time_command("predict", "-i", dataset / "imagesTs", *options, "--continue_prediction")
        timing = time_command("predict", "-i", open_dataset(dataset).test[0].images[0], *options)
        summary = cvunet.evaluate_detection(
            dataset / "labelsTs", model / "findings", model / "scores", overwrite=True
        )
        covered_count, diameters = count_covered_lesions(model, dataset)
        print(f"\n{recipe}, {arguments.minutes:g} minutes, {summary['cases']} scans (synthetic)")
        print(f"Diameters: {np.mean(diameters):.1f} ± {np.std(diameters):.1f} mm")
        print(f"Candidate recall: {covered_count}/{len(diameters)}")
        print(f"Outside the crop: {summary['lesions_not_searched']}")
        for key, title in ESTIMATE_TITLES.items():
            print(f"{title}: {format_estimate(summary[key])}")
        print(f"False positives per scan: {summary['false_positives_per_case']:.2f}")
        print(f"Sensitivity by false positives per scan: {summary['froc']['sensitivity_at']}")
        print(f"One scan: {timing}", flush=True)


if __name__ == "__main__":
    main()
