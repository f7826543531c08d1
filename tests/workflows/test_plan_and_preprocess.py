"""Planning from a raw dataset, and the stored plans files."""

import json
import shutil

import pytest
from helpers import edit_plans, make_tube_case, write_dataset

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.core.plans import Plans
from cvunet.datasets.workspace import Workspace


def test_planning_reports_unknown_label_values_of_every_case():
    write_dataset("Odd", [make_tube_case(seed, values=(1, 7)) for seed in range(2)])
    with pytest.raises(CVUNetError, match=r"(?s)case_0.*\[7\].*case_1"):
        cvunet.plan_and_preprocess("Odd")


@pytest.mark.parametrize(
    ("name", "offset", "scheme"),
    [("CTA", 0, "ct"), ("TOF", 0, "mr"), ("scan", -1000, "ct")],
)
def test_planning_detects_ct_by_name_or_hounsfield_units(name, offset, scheme):
    image, label = make_tube_case(0)
    image -= 60
    image[:, 16:] = offset
    write_dataset("One", [(image, label)], channels=[name])
    normalization = (
        cvunet.plan_and_preprocess("One")
        .get_configuration("3d_fast")
        .preprocessing.normalization[0]
    )
    assert normalization.scheme == scheme
    assert scheme != "ct" or normalization.window[0] < 40 < 240 < normalization.window[1]


@pytest.mark.parametrize(
    ("names", "axes"),
    [(("L-ICA", "R-ICA"), (2,)), (("left ICA", "BA"), ()), (("first", "second"), ())],
)
def test_planning_restricts_mirror_axes_for_lateral_labels(names, axes):
    image, label = make_tube_case(0)
    label[..., 14:] *= 2
    write_dataset("Sides", [(image, label)], dict(zip(names, (1, 2), strict=True)))
    assert (
        cvunet.plan_and_preprocess("Sides").get_configuration("3d_fullres").augmentation.mirror_axes
        == axes
    )


def test_planning_disables_skip_air_for_labels_in_air():
    image, label = make_tube_case(0, shape=(20, 60, 28))
    image[:, 20:], label[5, 50, 3:9] = 0, 1
    write_dataset("Air", [(image, label)])
    assert not cvunet.plan_and_preprocess("Air").get_configuration("3d_fast").preprocessing.skip_air


def test_planning_rejects_another_dataset_of_the_same_name(small_dataset, tmp_path):
    duplicate = shutil.copytree(small_dataset, tmp_path / "elsewhere" / small_dataset.name)
    with pytest.raises(CVUNetError, match="same name"):
        cvunet.plan_and_preprocess(duplicate)
    shutil.rmtree(small_dataset)
    assert Workspace.open(duplicate).load_plans("tiny")


def test_load_plans_reports_unknown_key_and_newer_format_version(small_dataset):
    workspace = Workspace.open("Small")
    with pytest.raises(CVUNetError, match=r"3d_fast\.batchsize"):
        workspace.load_plans(edit_plans("Small", "typo", batchsize=2))
    workspace.get_plans_path("future").write_text('{"format_version": 99}')
    with pytest.raises(CVUNetError, match="Upgrade cvunet"):
        workspace.load_plans("future")


@pytest.mark.parametrize("has_manifest", [True, False])
def test_replanning_updates_reasons_without_reporting_an_edit(small_dataset, caplog, has_manifest):
    workspace = Workspace.open("Small")
    path, expected = workspace.get_plans_path("default"), workspace.load_plans("default")
    content = json.loads(path.read_text("utf-8"))
    for configuration in content["configurations"].values():
        configuration["reasons"] = {"spacing": "the wording of an earlier version"}
    if has_manifest:
        assert workspace.save_plans("default", Plans.model_validate(content))
        shutil.rmtree(workspace.directory / "earlier_plans")
    else:
        shutil.rmtree(workspace.directory)
        Plans.model_validate(content).save(path)
    caplog.clear()
    assert cvunet.plan_and_preprocess("Small", preprocess=False) == expected
    assert "edited" not in caplog.text
    assert not (workspace.directory / "earlier_plans").exists()
