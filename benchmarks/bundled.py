"""Compare the bundled model with two classical methods on scans outside its training set.

Each classical method is thresholded to the model's voxel count. Without label files, only phantoms
are scored.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from bench import find_scan_path
from skimage.filters import frangi

import cvunet
from cvunet.cli.common import configure_allocator
from cvunet.core.geometry import Volume
from cvunet.evaluation.metrics import compute_dice
from cvunet.io.images import read_label_map, read_volume
from cvunet.io.itk import to_image
from cvunet.morphology.masks import extract_centerline, get_values_at
from cvunet.preprocessing.bias_field import correct_bias_into, estimate_bias_field
from cvunet.preprocessing.intensity import estimate_signal_range, sample_voxels
from cvunet.synthesis.random_fields import sample_smooth_noise
from cvunet.synthesis.varied_phantom import make_varied_phantom
from cvunet.vessels.graph import VesselGraph

BIAS_FIELD_SCALE_MM = 80
# SD of the added Rician noise, as a fraction of the tissue signal.
NOISE_FRACTION = 0.2
FRANGI_SIGMAS = (1, 2)
TEST_SEED = 1000
LARGE_ARTERY_MM = 1.5
RADIUS_BANDS_MM = ((0, 0.5), (0.5, 1), (1, 2), (2, 4.5))


def generate_variants(scan: Volume) -> Iterator[tuple[str, Volume]]:
    """Yield `scan` unchanged, with a fourfold bias field, and with added noise."""
    rng, voxels = np.random.default_rng(0), scan.array.astype(np.float32)
    field = sample_smooth_noise(scan.grid, BIAS_FIELD_SCALE_MM, rng)
    real, imaginary = rng.standard_normal((2, *voxels.shape), np.float32)
    noise = NOISE_FRACTION * estimate_signal_range(sample_voxels(voxels))[1]
    yield "plain", scan
    yield "shaded", Volume(voxels * 0.5 * 4 ** ((field - field.min()) / np.ptp(field)), scan.grid)
    yield "noisy", Volume(np.hypot(voxels + noise * real, noise * imaginary), scan.grid)


def compute_classical_scores(scan: Volume, with_frangi: bool) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each classical method's name and its vesselness score per voxel."""
    corrected = np.empty(scan.grid.shape, np.float32)
    correct_bias_into(corrected, scan, *estimate_bias_field(scan.array, scan.grid))
    yield "threshold", corrected
    if with_frangi:
        yield "Frangi", frangi(corrected, FRANGI_SIGMAS, black_ridges=False)


def score_head(predictor: cvunet.Predictor, scan_path: Path, label: Path, classical: bool) -> None:
    """Print the recall of the reference centerline on each variant of one scan."""
    reference = read_label_map(label).to_canonical()
    scan = read_volume(scan_path).align_to(reference.grid)
    centerline, masks = extract_centerline(reference.array > 0)[0], {}
    for name, variant in generate_variants(scan):
        mask = masks[name] = predictor.predict(to_image(variant)).label_map.array > 0
        recalls = [f"model {get_values_at(mask, centerline).mean():.1%}"]
        for method, scores in (
            compute_classical_scores(variant, name == "noisy") if classical else ()
        ):
            threshold = np.partition(scores.ravel(), -mask.sum())[-mask.sum()]
            recalls.append(
                f"{method} {(get_values_at(scores, centerline) >= threshold).mean():.1%}"
            )
        print(
            f"{label.name} {name}: mask {mask.mean():.2%} of the scan; centerline covered: "
            f"{', '.join(recalls)}; Dice with plain {compute_dice(mask, masks['plain']):.3f}",
            flush=True,
        )
    if "manual" in label.parents[1].name:
        labeled, predicted = reference.array > 0, masks["plain"]
        dice, precision = compute_dice(labeled, predicted), labeled[predicted].mean()
        print(f"{label.name}: Dice {dice:.3f}, precision {precision:.3f}")
        expected, measured = measure_paired_radii(reference, Volume(masks["plain"], reference.grid))
        large = expected >= LARGE_ARTERY_MM
        print(
            f"{label.name}: where the label's radius is {LARGE_ARTERY_MM} mm or more, it is "
            f"{expected[large].mean():.2f} mm and the mask's {measured[large].mean():.2f} mm"
        )


def measure_paired_radii(reference: Volume, mask: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Return the radii of `reference` and `mask` where `mask` covers the reference centerline."""
    branches = VesselGraph.from_label_map(reference).branches
    points = np.vstack([branch.points_mm for branch in branches])
    radii = np.concatenate([branch.radii_mm for branch in branches])
    covered = get_values_at(mask.array, np.rint(mask.grid.to_indices(points)).astype(int)) > 0
    return radii[covered], VesselGraph.from_label_map(mask).find_nearest_radii(points[covered])


def score_phantoms(predictor: cvunet.Predictor, count: int) -> None:
    """Print the mean Dice and the radius bias on `count` phantoms outside the training set."""
    pairs, dice_scores = [], []
    for index in range(count):
        phantom = make_varied_phantom((TEST_SEED, index))
        reference = Volume(phantom.vessels.radius_mm > 0, phantom.image.grid)
        try:
            mask = predictor.predict(to_image(phantom.image)).label_map
        except cvunet.CVUNetError as error:
            print(f"Phantom {index}: {error}")
            continue
        dice_scores.append(compute_dice(reference.array, mask.array > 0))
        pairs.append(measure_paired_radii(reference, mask))
    expected, measured = np.concatenate(pairs, axis=1)
    print(f"{len(pairs)} unseen phantoms (synthetic): mean Dice {np.mean(dice_scores):.3f}")
    for low, high in (*RADIUS_BANDS_MM, (0, np.inf)):
        band = (expected >= low) & (expected < high)
        bias = measured[band].mean() / expected[band].mean() - 1
        print(f"  radius {low}–{high} mm: bias {bias:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", nargs="*", type=Path, help="label files in raw datasets")
    parser.add_argument("-m", dest="model", default="bundled")
    parser.add_argument("--phantoms", type=int, default=48)
    parser.add_argument("--no-classical", action="store_true")
    arguments = parser.parse_args()
    configure_allocator()
    predictor = cvunet.Predictor(arguments.model)
    for label in arguments.labels:
        score_head(predictor, find_scan_path(label), label, not arguments.no_classical)
    if arguments.phantoms:
        score_phantoms(predictor, arguments.phantoms)


if __name__ == "__main__":
    main()
