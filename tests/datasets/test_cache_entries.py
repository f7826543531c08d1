"""Content and invalidation of the preprocessing cache."""

import numpy as np
import pytest
from helpers import edit_plans, make_tube_case, save_array, write_dataset

import cvunet
from cvunet.datasets.cache import ensure_cache
from cvunet.datasets.workspace import Workspace
from cvunet.io.images import read_scan
from cvunet.morphology.masks import label_components
from cvunet.preprocessing.pipeline import preprocess_scan


def load_cache(dataset, plans="default"):
    workspace = Workspace.open(dataset)
    settings = workspace.load_plans(plans).get_configuration("3d_fast").preprocessing
    return ensure_cache(workspace, workspace.dataset.training, settings), settings


def test_thin_vessels_get_fine_spacing_and_stay_connected_in_coarse_cache():
    image, _ = make_tube_case(0, shape=(24, 24, 24))
    label = np.zeros(image.shape, np.uint8)
    label[tuple([np.arange(2, 22)] * 3)] = 1
    write_dataset("Mixed", [(image, label)] * 3, spacings=[(0.4,) * 3, (0.8,) * 3, (0.8,) * 3])
    assert (
        cvunet.plan_and_preprocess("Mixed").get_configuration("3d_fast").preprocessing.spacing_mm
        == (0.4,) * 3
    )
    cached, _ = load_cache(
        "Mixed", edit_plans("Mixed", "coarse", preprocessing={"spacing_mm": [1.2] * 3})
    )
    classes = cached[0].load_array("classes")
    assert label_components(classes)[1] == 1
    assert classes.sum() >= 7


@pytest.mark.parametrize(
    "changes", [{}, {"spacing_mm": [1.1, 0.6, 0.8], "filters": [{"name": "median"}]}]
)
def test_cached_training_input_equals_prediction_input(small_dataset, changes):
    cached, settings = load_cache("Small", edit_plans("Small", "edited", preprocessing=changes))
    scan = read_scan(cached[0].case.images)
    fresh, stored = (
        preprocess_scan(scan.channels, scan.grid, settings),
        cached[0].load_preprocessed(),
    )
    np.testing.assert_array_equal(stored.image.array, fresh.image.array)
    np.testing.assert_array_equal(stored.image.grid.affine, fresh.image.grid.affine)


def test_cache_is_shared_by_configurations_and_recomputed_only_for_changed_case(small_dataset):
    def get_modification_times():
        return [
            (case.directory / "image.npy").stat().st_mtime_ns for case in load_cache("Small")[0]
        ]

    before = get_modification_times()
    label = np.zeros((40, 52, 46), np.uint8)
    label[20, 20, 10:30] = 1
    save_array(small_dataset / "labelsTr" / "phantom_002.nii.gz", label, (0.8,) * 3)
    assert [old == new for old, new in zip(before, get_modification_times(), strict=True)] == [
        True,
        True,
        False,
        True,
    ]
    recomputed = load_cache("Small")[0][2]
    assert recomputed.load_array("classes").sum() == 20
    assert len(list(recomputed.directory.parents[2].glob("*/*/*/image.npy"))) == 4


def test_interrupted_cache_entry_is_recomputed(small_dataset, monkeypatch):
    plans = edit_plans("Small", "other", preprocessing={"skip_air": False})
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            load_cache("Small", plans)
    assert load_cache("Small", plans)[0][0].load_preprocessed().image.grid.shape == (40, 52, 46)
