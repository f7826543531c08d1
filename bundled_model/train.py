"""Reproduce the bundled vessel model from phantoms only, and install it into the package."""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np

import cvunet
from cvunet.cli.common import configure_allocator
from cvunet.core.paths import BUNDLED_MODEL
from cvunet.core.plans import (
    Augmentation,
    Loss,
    Normalization,
    PostprocessingStep,
    Preprocessing,
    Sampling,
)
from cvunet.datasets.workspace import Workspace
from cvunet.inference.model_directory import (
    DESCRIPTION_FILE,
    ModelDirectory,
    get_checkpoint_path,
    get_fold_directory,
)
from cvunet.planning.default_recipe import DEFAULT_GPU_MEMORY_GB, make_default_plans
from cvunet.planning.fingerprinting import extract_fingerprint
from cvunet.planning.topology import plan_compact_network
from cvunet.runtime.checkpoints import read_tensors, write_tensors

DATASET, PLANS, CONFIGURATION = "VariedPhantoms", "bundled", "3d_fast"
# Scans with a spacing of 0.35 to 0.69 mm, the most common range, are not resampled.
SPACING_MM, SPACING_TOLERANCE = (0.52, 0.52, 0.52), 0.33
# Offsets the widening of vessels by the centerline loss. Selected on validation phantoms.
LOGIT_SHIFT = -1.0


def write_plans(workspace: Workspace) -> None:
    """Write the bundled model's plans, derived from the default recipe's."""
    plans = make_default_plans(extract_fingerprint(workspace), DEFAULT_GPU_MEMORY_GB)
    planned = plans.get_configuration(CONFIGURATION)
    configuration = planned.copy_with(
        preprocessing=Preprocessing(
            spacing_mm=SPACING_MM,
            spacing_tolerance=SPACING_TOLERANCE,
            skip_air=True,
            normalization=(Normalization(scheme="levelled"),),
        ),
        # With three levels, the receptive field is large enough to separate scalp from brain.
        network=plan_compact_network(3, np.array(SPACING_MM)),
        patch_size=(40, 40, 40),
        sampling=Sampling(foreground_share=0.55, lookalike_share=0.3),
        augmentation=Augmentation(
            mirror_axes=(0, 1, 2),
            gain_probability=0.5,
            offset_probability=0.3,
            offset_limit=0.15,
            noise_probability=0.15,
        ),
        loss=Loss(centreline_weight=0.12),
        schedule=planned.schedule.copy_with(optimizer="muon", weight_decay=0.03),
        postprocessing=(PostprocessingStep(name="remove_small", size=30),),
        reasons={"all": "set by bundled_model/train.py"},
    )
    plans = plans.copy_with(configurations={CONFIGURATION: configuration})
    workspace.save_plans(PLANS, plans, overwrite=True)


def install_model(model: Path, target: Path) -> None:
    """Write the description and final weights of `model` to `target`, adding `LOGIT_SHIFT`."""
    description = ModelDirectory.open(model).description.copy_with(bright_blood_only=True)
    weights, _ = read_tensors(get_checkpoint_path(get_fold_directory(model, "all"), "final"))
    weights["network.head.bias"][1] += LOGIT_SHIFT
    shutil.rmtree(get_fold_directory(target, "all"), ignore_errors=True)
    description.save(target / DESCRIPTION_FILE)
    write_tensors(get_checkpoint_path(get_fold_directory(target, "all"), "final"), weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("cvunet_data/bundled"))
    parser.add_argument("--cases", type=int, default=360)
    parser.add_argument("--epochs", type=int, default=120, help="epoch count, at 100 steps each")
    parser.add_argument("-o", dest="output", type=Path, default=BUNDLED_MODEL)
    arguments = parser.parse_args()
    for kind in ("raw", "preprocessed", "results"):
        os.environ[f"cvunet_{kind}"] = str(arguments.work / kind)
    configure_allocator()
    cvunet.show_progress()
    if not (arguments.work / "raw" / DATASET).is_dir():
        cvunet.make_phantom_dataset(DATASET, arguments.cases, test_cases=0, varied=True)
    write_plans(Workspace.open(DATASET))
    options = {"plans": PLANS, "epochs": arguments.epochs, "resume": True, "float32": True}
    install_model(cvunet.train(DATASET, CONFIGURATION, "all", **options), arguments.output)


if __name__ == "__main__":
    main()
