from cvunet.datasets.workspace import Workspace
from cvunet.networks.trainers import BUILT_IN_TRAINERS
from cvunet.training.fitting import fit_configuration


def test_fit_configuration_reduces_patch_size_to_memory_budget(small_dataset):
    planned = (
        Workspace.open("Small")
        .load_plans("default")
        .get_configuration("3d_fullres")
        .copy_with(patch_size=(100, 190, 190), batch_size=4)
    )
    unet, swin = (
        fit_configuration(BUILT_IN_TRAINERS[name](planned, 1, 2))
        for name in ("UNetTrainer", "SwinUNETRTrainer")
    )
    assert (unet.patch_size, unet.batch_size) == ((112, 192, 192), 4)
    assert swin.batch_size == 2
    assert max(swin.patch_size) < 192
    assert not any(size % 32 for size in swin.patch_size)
