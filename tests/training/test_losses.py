import pytest
import torch
from monai.losses import DiceLoss

from cvunet.core.labels import IGNORED
from cvunet.core.plans import Loss
from cvunet.training.losses import compute_segmentation_loss, downsample_classes


def test_dice_and_cross_entropy_agree_with_monai_and_torch():
    torch.manual_seed(0)
    logits, classes = torch.randn(2, 3, 6, 6, 6), torch.randint(3, (2, 6, 6, 6), dtype=torch.uint8)
    dice = DiceLoss(
        include_background=False,
        to_onehot_y=True,
        softmax=True,
        batch=True,
        smooth_nr=1,
        smooth_dr=1,
    )(logits, classes[:, None])
    cross_entropy = torch.nn.functional.cross_entropy(logits, classes.long(), reduction="none")
    torch.testing.assert_close(
        compute_segmentation_loss(logits, classes, classes, Loss()), dice + cross_entropy.mean()
    )
    focal = ((1 - torch.exp(-cross_entropy)) ** 2 * cross_entropy).mean()
    weighted = Loss(dice_weight=0.3, cross_entropy_weight=2, focal_gamma=2)
    torch.testing.assert_close(
        compute_segmentation_loss(logits, classes, classes, weighted), 0.3 * dice + 2 * focal
    )


def test_skeleton_recall_penalizes_missing_branch_more_than_missing_boundary():
    classes, centerlines = torch.zeros(2, 1, 8, 8, 16, dtype=torch.uint8)
    classes[0, 1:4, 1:4] = classes[0, 6, 6] = centerlines[0, 2, 2] = centerlines[0, 6, 6] = 1

    def compute_loss(row, weight):
        predicted = classes.clone()
        predicted[0, row, row] = 0
        logits = 9 * torch.stack([1 - predicted, predicted], dim=1).float()
        return compute_segmentation_loss(
            logits, classes, centerlines, Loss(centreline_weight=weight)
        ).item()

    assert compute_loss(6, 0) == pytest.approx(compute_loss(1, 0))
    assert compute_loss(6, 1) > compute_loss(1, 1) + 0.4


@pytest.mark.parametrize(
    ("voxels", "expected"),
    [([1, 1, 2], 1), ([2, 2, 1], 2), ([1], 1), ([], 0), ([IGNORED], IGNORED), ([IGNORED, 1], 1)],
)
def test_deep_supervision_target_is_the_most_frequent_foreground_class(voxels, expected):
    classes = torch.tensor(voxels + [0] * (8 - len(voxels)), dtype=torch.uint8).view(1, 2, 2, 2)
    assert downsample_classes(classes, (1, 1, 1), 3).item() == expected
