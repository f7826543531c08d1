import numpy as np
import pytest
from helpers import AXIS_ORDERS, reorient_volume, save_array

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.io.images import read_volume, write_volume
from cvunet.io.tables import read_table


def test_evaluate_scores_missed_labels_and_leaves_absent_labels_blank(tmp_path):
    label_map = np.zeros((6, 8, 24), np.uint8)
    label_map[2, 2, 2:9], label_map[4, 6, 2:9] = 1, 5
    for case, reference, prediction in [
        ("found", label_map, label_map),
        ("missed", label_map, label_map * (label_map == 1)),
        ("absent", *[label_map * (label_map == 1)] * 2),
    ]:
        save_array(tmp_path / "ref" / f"{case}.nii.gz", reference)
        write_volume(
            tmp_path / "pred" / f"{case}.nii",
            reorient_volume(
                read_volume(save_array(tmp_path / "t.nii", prediction)), *AXIS_ORDERS[30]
            ),
        )
    summary = cvunet.evaluate("ref", "pred", "out")["labels"]
    assert summary["1"]["dice"]["mean"] == 1
    assert (summary["5"]["dice"]["mean"], summary["5"]["hd95_mm"]["mean"]) == (0.5, 13)
    assert (summary["5"]["missed"], summary["5"]["absent_from_both"]) == (1, 1)
    rows = {
        (row["case"], row["label"]): row for row in read_table(tmp_path / "out" / "metrics.csv")
    }
    assert (rows["absent", "5"]["dice"], rows["missed", "5"]["dice"]) == ("", "0.0")

    (tmp_path / "pred" / "found.nii").unlink()
    with pytest.raises(CVUNetError, match=r"found\.nii\.gz has no prediction"):
        cvunet.evaluate("ref", "pred", "out")
    assert cvunet.evaluate("ref", "pred", "out", predicted_only=True)["cases"] == 3
    assert cvunet.evaluate("ref", "pred", "subset", predicted_only=True)["cases"] == 2
    save_array(tmp_path / "pred" / "found.nii", label_map, (1, 1, 2))
    with pytest.raises(CVUNetError, match="offset"):
        cvunet.evaluate("ref", "pred", "out")
