import nibabel as nib
import numpy as np
from helpers import read_mask

from cvunet.cli.prediction import run_postprocess as postprocess_command
from cvunet.core.labels import LabelSet
from cvunet.core.plans import PostprocessingStep
from cvunet.evaluation.postprocessing_search import choose_steps
from cvunet.morphology.masks import label_components
from cvunet.morphology.postprocessing import apply_postprocessing


def test_apply_postprocessing_respects_step_label_and_other_labels():
    labels = np.zeros((5, 5, 20), np.uint8)
    labels[2, 2, :8], labels[2, 2, 12:], labels[2, 2, 9], labels[0, 0, 0] = 1, 1, 7, 7
    result = apply_postprocessing(
        labels,
        [PostprocessingStep(name="join"), PostprocessingStep(name="remove_small", size=2, label=1)],
    )
    assert result[2, 2].tolist() == [1] * 9 + [7] + [1] * 10
    assert result[0, 0, 0] == 7


def test_choose_steps_selects_only_steps_that_improve_dice():
    reference = np.zeros((20, 20, 60), np.uint8)
    reference[4, 4, 2:58], reference[15, 15, 2:6] = 1, 2
    prediction = reference.copy()
    prediction[18, 2, 5:50:15] = 1
    steps = choose_steps(
        ["a", "b"], lambda _: (reference, prediction), LabelSet.from_names({"long": 1, "short": 2})
    )
    assert [(step.name, step.label) for step in steps] == [("remove_small", 1)]


def test_postprocess_command_applies_paper_steps_in_order(tmp_path):
    mask = np.zeros((20, 20, 50), np.uint8)
    mask[3:9, 3:9, 2:20] = mask[3:9, 3:9, 25:45] = mask[15, 15, 2:45] = mask[14:18, 3:7, 2:6] = 1
    (tmp_path / "in").mkdir()
    nib.Nifti1Image(mask.T, np.eye(4), dtype=np.int64).to_filename(tmp_path / "in" / "a.nii.gz")
    assert postprocess_command(["-i", "in", "-o", "out", "--recipe", "paper"]) == 0
    result = read_mask(tmp_path / "out" / "a.nii.gz")
    assert label_components(result)[1] == 1
    assert not result[10:].any()
    assert postprocess_command(["-i", "in", "-o", "in", "--recipe", "paper"]) == 1
