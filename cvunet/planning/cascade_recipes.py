"""The `3d_cascade` configuration of both recipes. documentation/aneurysms.md explains them."""

import numpy as np

from cvunet.core.console import format_size_xyz
from cvunet.core.fingerprint import Fingerprint
from cvunet.core.plans import (
    Augmentation,
    Cascade,
    Configuration,
    Loss,
    Normalization,
    Preprocessing,
    Sampling,
    Schedule,
    Screening,
)
from cvunet.morphology.lesions import find_lesion_values
from cvunet.planning import topology

VOI_SIZE, PAPER_VOI_SIZE = (24, 24, 24), (32, 32, 32)
# A VOI then spans 14 to 19 mm: enough for an aneurysm and its parent artery.
SPACING_RANGE_MM = (0.6, 0.8)
# A pseudocount: implants are weighted among the positives like this many real lesions.
IMPLANT_PSEUDOCOUNT = 100
PAPER_SPACING_MM, PAPER_CROP = 0.5, (140, 320, 320)


def make_default_cascade(fingerprint: Fingerprint, segmentation: Configuration) -> Configuration:
    """Plan the default cascade, with the cropping and normalization of `segmentation`."""
    values = find_lesion_values(fingerprint.labels)
    mean_spacing = np.prod(fingerprint.median_spacing_mm) ** (1 / 3)
    spacing = np.full(3, np.clip(mean_spacing, *SPACING_RANGE_MM)).round(4)
    loss = Loss(peak_weight=0.3)
    schedule = Schedule(epochs=100, steps_per_epoch=100, weight_decay=0.05)
    classes = [label for label in fingerprint.classes if label.value in values]
    lesions = sum(label.cases * label.components_per_case for label in classes)
    cascade = Cascade(
        labels=values,
        most_candidates=20_000,
        screening=Screening(
            network="dense",
            batch_size=12,
            sampling=Sampling(foreground_share=0.45, lookalike_share=0.35),
            loss=loss,
            schedule=schedule,
            time_share=0.5,
            cutoff=0.02,
            most_kept=30,
        ),
        jitter_voxels=(5, 2),
        curvature_scales_voxels=(0.6, 1.2, 2.2),
        implant_share=round(min(IMPLANT_PSEUDOCOUNT / (IMPLANT_PSEUDOCOUNT + lesions), 0.75), 2),
        mirror_at_prediction=True,
        cutoff=None,
    )
    return Configuration(
        preprocessing=segmentation.preprocessing.copy_with(spacing_mm=tuple(spacing)),
        network=topology.plan_compact_network(3, spacing),
        memory_budget_gb=segmentation.memory_budget_gb,
        patch_size=VOI_SIZE,
        batch_size=12,
        sampling=Sampling(foreground_share=0.4, lookalike_share=0.5),
        augmentation=Augmentation(
            mirror_axes=(0, 1, 2),
            rotation_probability=0.7,
            rotation_degrees=(180, 180, 180),
            zoom_probability=0.6,
            zoom_range=(0.75, 1.33),
            stretch_limit=0.15,
            gain_probability=0.7,
            gain_range=(0.7, 1.4),
            offset_probability=0.3,
            noise_probability=0.15,
            blur_probability=0.1,
        ),
        loss=loss,
        schedule=schedule.copy_with(learning_rate=6e-3),
        cascade=cascade,
        reasons={
            "spacing": f"{format_size_xyz(spacing)} mm: isotropic, to allow any rotation of a VOI",
            "cropping": segmentation.reasons["cropping"],
            "candidates": "the skeleton of the bright arteries, over the whole scan",
            "screening": "one pass of a compact U-Net along it, shared by overlapping VOIs",
            "localisation": "that network, fine-tuned on VOIs of 24³ with its false positives",
            "augmentation": "any rotation and flip, zoom, stretch, intensity and implanted sacs",
            "cutoff": "selected on the validation cases",
        },
    )


def make_paper_cascade(fingerprint: Fingerprint, segmentation: Configuration) -> Configuration:
    """Plan the cascade as published, with the memory budget of `segmentation`."""
    default = make_default_cascade(fingerprint, segmentation)
    assert default.cascade
    spacing, loss = np.full(3, PAPER_SPACING_MM), Loss(dice_weight=0)
    schedule = Schedule(
        epochs=150,
        steps_per_epoch=25,
        optimizer="rmsprop",
        learning_rate=1e-3,
        weight_decay=0,
        warmup_share=0,
        decay="none",
    )
    cascade = Cascade(
        labels=default.cascade.labels,
        most_candidates=2000,
        screening=Screening(
            network="resnet",
            batch_size=32,
            sampling=Sampling(foreground_share=0.5),
            loss=loss,
            schedule=schedule.copy_with(epochs=200),
            time_share=0.5,
            cutoff=0.5,
            most_kept=2000,
        ),
        jitter_voxels=None,
        cutoff=0.5,
    )
    return default.copy_with(
        preprocessing=Preprocessing(
            spacing_mm=tuple(spacing),
            spacing_tolerance=0,
            skip_air=False,
            crop_voxels=PAPER_CROP,
            normalization=(Normalization(scheme="zscore"),) * len(fingerprint.channels),
        ),
        network=topology.plan_compact_network(3, spacing),
        patch_size=PAPER_VOI_SIZE,
        batch_size=64,
        sampling=Sampling(foreground_share=1),
        augmentation=Augmentation(),
        loss=loss,
        schedule=schedule,
        cascade=cascade,
        reasons={
            "spacing": f"{format_size_xyz(spacing)} mm, as published",
            "cropping": f"only {format_size_xyz(PAPER_CROP)} at the head's center, as published",
            "candidates": "up to 2,000 VOIs of 32³ on the arteries' skeleton, as published",
            "screening": "a 3D ResNet: 200 epochs, batch 32, RMSProp at 1e-3, as published",
            "localisation": "a 3D U-Net: 150 epochs, batch 64, RMSProp at 1e-3, as published",
            "augmentation": "none, as the paper specifies none",
            "cutoff": "0.5, as published",
        },
    )
