"""Roles and serialization of label sets."""

import json

import pytest

from cvunet.core.errors import CVUNetError
from cvunet.core.labels import LabelSet
from cvunet.datasets.dataset_json import read_description, write_description


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (
            "lesion",
            ["Aneurysms", "untreated aneurysm", "non-ruptured aneurysm", "L-MCA aneurysm 2"],
        ),
        ("treated", ["treated aneurysm", "Aneurysm_coiled", "clipped"]),
        ("other", ["non-aneurysm vessel", "nonaneurysmal", "artery without aneurysm", "aneurin"]),
        (None, ["aneurysm neck", "pseudoaneurysm", "Aneurysma", "anévrisme", "post-coil aneurysm"]),
    ],
)
def test_roles_are_matched_on_whole_names(role, names):
    labels = LabelSet.from_names({name: value for value, name in enumerate(names, start=1)})
    assert labels.aneurysm_values == (labels.values[1:] if role == "lesion" else [])
    assert labels.treated_values == (labels.values[1:] if role == "treated" else [])
    assert {label.get_role() for label in labels.foreground} == {role}


def test_declared_roles_override_names_and_round_trip_through_dataset_json(tmp_path):
    values = {"IA": 1, "coil": 2, "aneurysm neck": 3, "ACI g": 4, "ACI d": 5, "L 5": 6}
    with pytest.raises(CVUNetError, match=r"\['aneurysm neck'\].*roles"):
        LabelSet.from_names(values).check_roles()
    roles = {"ia": "Lesion", "coil": ["treated"], "aneurysm neck": "other", "L 5": "midline"}
    labels = LabelSet.from_names(values, roles=roles | {"ACI g": "left", "ACI d": "other, right"})
    labels.check_roles()
    assert (labels.aneurysm_values, labels.treated_values) == ([1], [2])
    assert labels.find_mirror_partners() == {4: 5, 5: 4}
    (tmp_path / "labelsTr").mkdir()
    write_description(tmp_path, ["MRA"], labels)
    assert read_description(tmp_path / "dataset.json").labels == labels
    assert LabelSet.model_validate_json(labels.model_dump_json()) == labels


@pytest.mark.parametrize("roles", [{"sack": "lesion"}, {"sac": "leison"}, {"sac": "left right"}])
def test_invalid_role_declarations_raise(roles):
    with pytest.raises(CVUNetError, match="roles"):
        LabelSet.from_names({"sac": 1}, roles=roles)


def test_label_set_of_0_4_0_serializes_unchanged():
    stored = (
        '{"foreground": [{"name": "aneurysm", "values": [1]}, {"name": "L-ICA", "values": [2]}], '
        '"ignore_value": null, "regions": []}'
    )
    roles = {"aneurysm": "lesion", "L-ICA": "left"}
    labels = LabelSet.from_names({"aneurysm": 1, "L-ICA": 2}, roles=roles)
    assert LabelSet.model_validate_json(stored) == labels
    assert json.dumps(labels.model_dump(mode="json")) == stored
