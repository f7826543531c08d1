import os
import shutil
from pathlib import Path

import pytest
from helpers import SMALL_SHAPE, edit_plans, set_data_directories
from hypothesis import settings

import cvunet
from cvunet.cli.common import configure_allocator

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
configure_allocator()


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, monkeypatch):
    set_data_directories(tmp_path, monkeypatch)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _planned_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("planned")
    with pytest.MonkeyPatch.context() as patch:
        set_data_directories(root, patch)
        cvunet.make_phantom_dataset("Dataset007_Small", 4, test_cases=3, shape=SMALL_SHAPE)
        cvunet.plan_and_preprocess("Small")
        edit_plans(
            "Small",
            "tiny",
            patch_size=[16, 16, 16],
            batch_size=3,
            schedule={"steps_per_epoch": 3, "validate_every_epochs": 2},
        )
    return root


@pytest.fixture
def small_dataset(_planned_root, tmp_path):
    """Copy a planned dataset, with the plans `default` and `tiny`, for this test."""
    shutil.copytree(_planned_root, tmp_path, dirs_exist_ok=True)
    return tmp_path / "raw" / "Dataset007_Small"


@pytest.fixture(scope="session")
def trained_model(_planned_root, tmp_path_factory):
    """Train a model on the small phantoms, once per session. Tests must not modify it."""
    with pytest.MonkeyPatch.context() as patch:
        set_data_directories(_planned_root, patch)
        plans = edit_plans("Small", "short", patch_size=[24, 24, 24])
        output = tmp_path_factory.mktemp("trained") / "model"
        return cvunet.train("Small", "3d_fast", 0, plans=plans, epochs=3, output=output)


@pytest.fixture
def shared_data():
    if not os.environ.get("CVUNET_TEST_DATA"):
        pytest.skip("CVUNET_TEST_DATA does not name a directory of real scans")
    return Path(os.environ["CVUNET_TEST_DATA"])
