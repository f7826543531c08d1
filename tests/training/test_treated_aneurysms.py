import json

import numpy as np
import pytest

import cvunet
from cvunet.core.geometry import Volume
from cvunet.core.labels import IGNORED
from cvunet.core.plans import Augmentation
from cvunet.dataloading.candidate_cache import ensure_candidates
from cvunet.dataloading.voi_sampling import VoiSampler, is_far_from_lesions
from cvunet.datasets.cache import ensure_cache
from cvunet.datasets.workspace import Workspace
from cvunet.inference.detection import detector
from cvunet.inference.detection.localization import Candidate
from cvunet.io.images import read_volume, write_volume
from cvunet.io.tables import write_table
from cvunet.morphology.lesions import extract_lesions
from cvunet.training.cascade import stages


@pytest.fixture
def lesions(tmp_path):
    """Plan the dataset `Coiled`, and return the untreated and the treated aneurysm of its cases."""
    cvunet.make_phantom_dataset("Coiled", 3, test_cases=0, shape=(48, 64, 64))
    directory = tmp_path / "raw" / "Coiled"
    images, labels = (sorted(directory.glob(f"{name}Tr/*")) for name in ("images", "labels"))
    image, vessel_voxels = read_volume(images[0]), np.argwhere(read_volume(labels[0]).array)
    voxels, label = np.moveaxis(np.indices(image.grid.shape), 0, -1), np.zeros(image.grid.shape)
    for value, fraction in (1, 0.1), (2, 0.9):
        center = vessel_voxels[int(fraction * len(vessel_voxels))]
        label[np.linalg.norm(voxels - center, axis=-1) <= 3] = value
    for index, (image_path, label_path) in enumerate(zip(images, labels, strict=True)):
        write_volume(image_path, Volume(image.array + index, image.grid))
        write_volume(label_path, Volume(label.astype(np.uint8), image.grid))
    description = json.loads((directory / "dataset.json").read_text())
    description["labels"] = {"background": 0, "aneurysm": 1, "coiled aneurysm": 2}
    (directory / "dataset.json").write_text(json.dumps(description))
    cvunet.plan_and_preprocess("Coiled", configurations=["3d_cascade"])
    return [extract_lesions(label == value, image.grid)[0] for value in (1, 2)]


def test_treated_aneurysm_is_not_a_training_target(lesions):
    workspace = Workspace.open("Coiled")
    configuration = workspace.load_plans("default").get_configuration("3d_cascade")
    cached = ensure_cache(workspace, workspace.dataset.training[:1], configuration.preprocessing)
    (case,) = ensure_candidates(cached, configuration, workspace.dataset.labels)
    (treated,) = case.treated
    assert len(case.lesions) == 1
    assert not is_far_from_lesions(case, treated.center, stages.FALSE_POSITIVE_MARGIN_MM)
    offsets = [
        np.abs(rows - treated.center).max(axis=1) for rows in (case.centers, case.negative_centers)
    ]
    assert offsets[0].min() < 10 < offsets[1].min()
    hard_negatives = {case.cached.case.name: np.rint([treated.center])}
    configuration = configuration.copy_with(augmentation=Augmentation())
    sampler = VoiSampler([case], configuration, 0, (0,), hard_negatives)
    assert sampler.has_ignored
    assert any(sampler(index)[1][12, 12, 12] == IGNORED for index in range(20))


def test_treated_aneurysm_affects_neither_cutoff_nor_report(lesions, tmp_path, monkeypatch):
    rows = [
        {"case": case.name, "location": name}
        | dict(zip(("x_lps_mm", "y_lps_mm", "z_lps_mm"), lesion.center_lps_mm, strict=True))
        for case in Workspace.open("Coiled").dataset.training
        for name, lesion in zip(("MCA", "ICA"), lesions, strict=True)
    ]
    write_table(tmp_path / "raw" / "Coiled" / "aneurysms.csv", rows)
    outcomes = []
    candidates = [Candidate(lesion, 0.9) for lesion in lesions]
    monkeypatch.setattr(detector, "extract_candidates", lambda probability: candidates)
    monkeypatch.setattr(stages, "choose_cutoff", lambda cases: outcomes.extend(cases) or 0.5)
    # Untrained networks suffice, as the candidates are fixed.
    monkeypatch.setattr(stages.CascadeTraining, "_train_stage", lambda self, *_: self._run.state)
    monkeypatch.setattr(detector, "screen_centers", lambda *_: np.zeros((0, 3), int))
    monkeypatch.setattr(stages, "screen_centers", detector.screen_centers)
    model = cvunet.train("Coiled", "3d_cascade", 0, epochs=1)
    assert [(len(outcome.lesions), outcome.false_positive_scores) for outcome in outcomes] == [
        (1, [])
    ]
    summary = json.loads((model / "fold_0" / "validation" / "summary.json").read_text("utf-8"))
    assert (summary["lesion_sensitivity"]["value"], summary["false_positives_per_case"]) == (1, 0)
    assert list(summary["by_location"]) == ["MCA"]
