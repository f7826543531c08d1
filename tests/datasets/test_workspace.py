"""The directory of a dataset's plans, splits and caches."""

import pytest
from helpers import (
    edit_plans,
    make_tube_case,
    write_dataset,
)

from cvunet.cli.datasets import run_plan_and_preprocess as plan_command
from cvunet.core.errors import CVUNetError
from cvunet.datasets.workspace import Workspace
from cvunet.workflows import plan_and_preprocess


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_planning_applies_nnunet_flags_and_keeps_edited_plans(monkeypatch):
    write_dataset("Mine", [make_tube_case(0), make_tube_case(1)])
    directory, calls = Workspace.open("Mine").directory, []
    monkeypatch.setattr(
        plan_and_preprocess, "ensure_cache", lambda *arguments: calls.append(arguments[-1])
    )
    assert plan_command(["-d", "Mine", "--no_pp", "-npfp", "1", "--verbose"]) == 0
    assert (directory / "splits_final.json").is_file()
    assert not calls
    preprocessing = {"spacing_mm": [2, 2, 2]}
    edit_plans("Mine", "default", batch_size=11, preprocessing=preprocessing)
    edited = (directory / "default.json").read_bytes()
    (directory / "surveys" / "outdated.npz").touch()
    assert (
        plan_command(["-d", "Mine", "--clean", "-c", "3d_fullres", "3d_fast", "-np", "8", "4"]) == 0
    )
    assert calls == [8, 4]
    assert not (directory / "surveys" / "outdated.npz").exists()
    assert plan_command(["-d", "Mine", "-gpu_memory_target", "4"]) == 1
    assert (directory / "default.json").read_bytes() == edited
    assert plan_command(["-d", "Mine", "--no_pp", "--overwrite"]) == 0
    assert (directory / "default.json").read_bytes() != edited
    assert list(read_files(directory / "earlier_plans").values()) == [edited]
    assert plan_command(["-d", "Mine", "--no_pp", "-gpu_memory_target", "4"]) == 0


def test_workspace_accepts_moved_dataset_and_rejects_name_collision(tmp_path):
    first = write_dataset(tmp_path / "Doe" / "Mine", [make_tube_case(0)])
    assert "Doe" not in (Workspace.open(first).directory / "source.txt").read_text()
    Workspace.open(first.parent.rename(tmp_path / "moved") / "Mine")
    with pytest.raises(CVUNetError, match="same name"):
        Workspace.open(write_dataset(tmp_path / "other" / "Mine", [make_tube_case(0)] * 2))
