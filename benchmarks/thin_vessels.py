"""Measure the compact network's recall of one-voxel vessels in synthetic black-blood phantoms.

The planned 3d_fast network and a full-resolution U-Net are trained with the same steps, patches
and loss, and compared on the thinnest centerlines.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

import cvunet
from cvunet.cli.common import configure_allocator
from cvunet.core.plans import NetworkPlan, Stage
from cvunet.datasets.workspace import Workspace
from cvunet.evaluation.metrics import compute_dice
from cvunet.io.itk import to_image
from cvunet.synthesis.simple_phantom import DEFAULT_SPACING_MM, make_phantom

# Tips have a radius of half a voxel. Up to this radius, a cross-section holds about one voxel.
ONE_VOXEL_RADIUS_MM = 0.6 * DEFAULT_SPACING_MM[0]
TEST_PHANTOM_COUNT = 8
FULL_RESOLUTION = NetworkPlan(
    kind="compact",
    stages=tuple(
        Stage(features=features, stride=(stride,) * 3, kernel=(3, 3, 3), blocks=1)
        for features, stride in ((16, 1), (32, 2), (64, 2))
    ),
)


def score_model(model: Path, seed: int) -> tuple[float, float]:
    """Return the recall of thin centerlines, and the mean Dice, on test phantoms of `seed`."""
    predictor, hits, dice_scores = cvunet.Predictor(model), [], []
    for index in range(TEST_PHANTOM_COUNT):
        phantom = make_phantom((seed, index), black_blood=True)
        mask = predictor.predict(to_image(phantom.image)).label_map.array > 0
        vessels = phantom.vessels
        thin = vessels.centerline[vessels.centerline_radius_mm <= ONE_VOXEL_RADIUS_MM]
        hits.append(mask[tuple(thin.T)])
        dice_scores.append(compute_dice(vessels.radius_mm > 0, mask))
    return np.concatenate(hits).mean(), np.mean(dice_scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=25, help="epoch count, at 100 steps each")
    parser.add_argument("--test-seed", type=int, default=2)
    arguments = parser.parse_args()
    configure_allocator()
    with tempfile.TemporaryDirectory() as work_directory:
        for kind in ("raw", "preprocessed", "results"):
            os.environ[f"cvunet_{kind}"] = str(Path(work_directory, kind))
        cvunet.make_phantom_dataset("Thin", 12, test_cases=0, black_blood=True)
        plans = cvunet.plan_and_preprocess("Thin")
        edited = plans.get_configuration("3d_fast").copy_with(network=FULL_RESOLUTION)
        Workspace.open("Thin").save_plans(
            "full", plans.copy_with(configurations={"3d_fast": edited})
        )
        for title, name in (("compact", "default"), ("full resolution", "full")):
            model = cvunet.train("Thin", "3d_fast", "all", plans=name, epochs=arguments.epochs)
            recall, dice = score_model(model, arguments.test_seed)
            print(
                f"{title}: {recall:.1%} of thin centerline, Dice {dice:.3f} (synthetic)",
                flush=True,
            )


if __name__ == "__main__":
    main()
