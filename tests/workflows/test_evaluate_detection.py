import json

import numpy as np
import pytest
from helpers import make_oblique_grid, reorient_volume, save_array

import cvunet
from cvunet.cli import detection as commands
from cvunet.core.geometry import Grid, Volume
from cvunet.datasets.manifest import Claim, claim_outputs
from cvunet.io.images import write_volume


def write_findings(path, *centers):
    path.parent.mkdir(exist_ok=True)
    findings = [
        {"center_lps_mm": list(center), "box_size_mm": [16] * 3, "extra": 1} for center in centers
    ]
    path.write_text(json.dumps({"findings": findings, "tool": "another"}))


def test_evaluate_detection_scores_external_findings_on_oblique_grid(tmp_path):
    grid = make_oblique_grid((40, 60, 70))
    mask = np.zeros(grid.shape, np.uint8)
    mask[5, 6, 7] = mask[6, 7, 8] = mask[30, 50, 60] = 1
    centers = grid.to_world_mm(np.array([[5.5, 6.5, 7.5], [30, 50, 60]]))
    name = "=a<b>"
    stored = reorient_volume(Volume(mask, grid), (2, 0, 1), (True, False, True))
    write_volume(tmp_path / "ref" / f"{name}.nii.gz", stored)
    save_array(tmp_path / "ref" / "healthy.nii.gz", 0 * mask)
    write_findings(tmp_path / "pred" / f"{name}.findings.json", centers[0])
    with pytest.raises(cvunet.CVUNetError, match=r"healthy\.findings\.json is missing"):
        cvunet.evaluate_detection("ref", "pred", "out")
    write_findings(tmp_path / "pred" / "healthy.findings.json", (-500, 0, 0))
    with pytest.raises(cvunet.CVUNetError, match="LPS millimeters"):
        cvunet.evaluate_detection("ref", "pred", "out")
    write_findings(tmp_path / "pred" / "healthy.findings.json")
    table = tmp_path / "locations.csv"
    table.write_text(f"case,location\n{name},ICA")
    with pytest.raises(cvunet.CVUNetError, match="does not identify"):
        cvunet.evaluate_detection("ref", "pred", "out", locations=table)
    position = ";".join(f"{x:.1f}".replace(".", ",") for x in centers[0])
    table.write_text(f"Case;Location;x_lps_mm;y_lps_mm;z_lps_mm\n{name};<ICA>;{position}")
    cvunet.evaluate_detection("ref", "pred", "out", locations=table)
    summary = json.loads((tmp_path / "out" / "summary.json").read_text("utf-8"))
    values = [summary[key]["value"] for key in ("patient_sensitivity", "patient_specificity")]
    assert (*values, summary["lesion_sensitivity"]["value"]) == (0, 1, 0.5)
    assert {name: entry["value"] for name, entry in summary["by_location"].items()} == {
        "<ICA>": 1,
        "not given": 0,
    }
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert "a box contains its center" in page
    assert "<ICA>" not in page
    assert f"'{name}" in (tmp_path / "out" / "patients.csv").read_text("utf-8")


def test_adam_rule_ignores_label_2_and_averages_per_scan(tmp_path):
    masks = {name: np.zeros((9, 9, 90), np.uint8) for name in ("one", "three")}
    masks["one"][4, 4, [10, 50]] = 1, 2
    masks["three"][4, 4, [10, 40, 70]] = 1
    for name, mask in masks.items():
        write_volume(
            tmp_path / "ref" / f"{name}.nii", Volume(mask, Grid.from_spacing(mask.shape, [1] * 3))
        )
    write_findings(tmp_path / "pred" / "one.findings.json", (10, 4, 4), (10, 4, 4), (50, 4, 4))
    write_findings(tmp_path / "pred" / "three.findings.json", (10, 4, 4))
    summary = cvunet.evaluate_detection("ref", "pred", "out", rule="adam")
    assert summary["lesion_sensitivity"]["value"] == pytest.approx((1 + 1 / 3) / 2)
    assert summary["froc"]["sensitivity_at"]["1"] == pytest.approx((1 + 1 / 3) / 2)
    assert summary["pooled_lesion_sensitivity"]["value"] == 2 / 4
    assert summary["false_positives_per_case"] == 0


def test_evaluate_detection_rejects_stale_findings_and_edited_reports(tmp_path):
    save_array(tmp_path / "ref" / "Case1_seg.nii.gz", np.zeros((8, 8, 8), np.uint8))
    claim = Claim(["case1.findings.json"], "case1")
    with claim_outputs(tmp_path / "pred", "prediction", [claim]) as outputs:
        write_findings(outputs.staging / claim.names[0])
        outputs.commit(claim)
        assert cvunet.evaluate_detection("ref", "pred", "out")["cases"] == 1
        (table := tmp_path / "out" / "patients.csv").write_text("edited")
        arguments = ["-ref", "ref", "-pred", "pred", "-o", "out"]
        assert (commands.run_evaluate_detection(arguments), table.read_text()) == (1, "edited")
        assert commands.run_evaluate_detection([*arguments, "--overwrite"]) == 0
        assert "true negative" in table.read_text()
    with claim_outputs(tmp_path / "pred", "prediction", [claim]) as outputs:
        outputs.mark_stale(["case1"])
    with pytest.raises(cvunet.CVUNetError, match="stale"):
        cvunet.evaluate_detection("ref", "pred", "other")
