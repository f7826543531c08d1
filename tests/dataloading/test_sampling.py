import threading
from contextlib import closing

import numpy as np
import pytest
import torch

from cvunet.core.labels import LabelSet
from cvunet.core.plans import Augmentation, Plans, Sampling
from cvunet.dataloading.augmentation import sample_affine
from cvunet.dataloading.batch_source import BatchSource
from cvunet.dataloading.patch_sampling import PatchSampler
from cvunet.runtime.devices import DeviceContext
from cvunet.runtime.distributed import DistributedContext


class TwoVesselCase:
    """A long left vessel, and a short right one of another class. The image is the class map."""

    def __init__(self):
        classes = np.zeros((60, 60, 60), np.uint8)
        classes[4:56, 29:32, 44:47], classes[20:24, 9:12, 9:12] = 1, 2
        centerlines = [(z, 30, 45, 1, 1) for z in range(4, 56)] + [
            (z, 10, 10, 2, 1) for z in range(20, 24)
        ]
        self.load_array = {
            "image": classes[None].astype(np.float16),
            "classes": classes,
            "centrelines": np.array(centerlines),
            "lookalikes": np.zeros((0, 3), int),
        }.get


@pytest.fixture(scope="module")
def make_sampler(_planned_root):
    planned = Plans.load(_planned_root / "preprocessed" / "Dataset007_Small" / "default.json")

    def create_sampler(seed=0, names=("a", "b"), **augmentation):
        configuration = planned.get_configuration("3d_fast").copy_with(
            patch_size=(16, 16, 16),
            sampling=Sampling(foreground_share=0.6),
            augmentation=Augmentation(**augmentation),
        )
        return PatchSampler(
            [TwoVesselCase()],
            configuration,
            LabelSet.from_names(dict(zip(names, (1, 2), strict=True))),
            seed,
        )

    return create_sampler


def test_rare_class_is_oversampled_at_varied_positions(make_sampler):
    patches = [classes for _, classes, _ in map(make_sampler(), range(300))]
    rare = [np.argwhere(classes == 2).mean(axis=0) for classes in patches if (classes == 2).any()]
    assert 0.24 < len(rare) / 300 < 0.4
    assert np.std(rare, axis=0).min() > 2


def test_labels_and_centerlines_stay_aligned_under_affine_augmentation(make_sampler):
    sampler = make_sampler(
        mirror_axes=(0, 1, 2),
        rotation_probability=1,
        rotation_degrees=(40, 40, 40),
        zoom_probability=1,
    )
    image, classes, centerlines = map(np.stack, zip(*map(sampler, range(40)), strict=True))
    for index in (1, 2):
        assert image[:, 0][(classes == index) & (centerlines == 0)].min() >= 0.5 * index - 1e-3
        assert image[:, 0][centerlines == index].mean() > 0.85 * index
    assert image[:, 0][classes == 0].max() <= 1


def test_left_right_flip_swaps_lateral_labels(make_sampler):
    sampler = make_sampler(names=("left ICA", "right ICA"), mirror_axes=(2,), mirror_probability=1)
    image, classes, _ = map(np.stack, zip(*map(sampler, range(20)), strict=True))
    assert set(classes[image[:, 0] == 1]) == {2}
    assert set(classes[image[:, 0] == 2]) == {1}


def test_rotation_causes_no_shear_on_anisotropic_voxels():
    spacing = np.array([0.8, 0.264, 0.264])
    affine = sample_affine(
        Augmentation(rotation_probability=1, rotation_degrees=(30, 30, 30)),
        spacing,
        np.random.default_rng(0),
    )
    in_mm = spacing[:, None] * affine / spacing
    assert not np.allclose(in_mm, np.eye(3))
    np.testing.assert_allclose(in_mm @ in_mm.T, np.eye(3), atol=1e-9)


def test_batch_depends_only_on_seed_and_step(make_sampler):
    def load_images(steps=range(4), worker_count=0, rank=0, size=1, seed=0):
        sampler, device = make_sampler(seed, noise_probability=1), DeviceContext.select("cpu")
        batches = BatchSource(sampler, 3, device, DistributedContext(rank, size), worker_count)
        with closing(batches):
            return torch.stack([batches.get_batch(step)[0] for step in steps])

    expected = load_images()
    assert torch.equal(load_images(worker_count=3), expected)
    assert torch.equal(load_images([2, 3]), expected[2:])
    assert torch.equal(load_images([3, 0, 0, 1], worker_count=2), expected[[3, 0, 0, 1]])
    assert torch.equal(load_images(rank=1, size=2), expected[:, 1::2])
    assert not torch.equal(load_images(seed=1), expected)


def test_batch_source_retries_after_error_and_stops_threads_on_close():
    errors = [OSError("unreadable")]

    def get_sample(index):
        if index == 3 and errors:
            raise errors.pop()
        return (np.array([index]),)

    threads = set(threading.enumerate())
    batches = BatchSource(get_sample, 2, DeviceContext.select("cpu"), worker_count=2)
    batches.get_batch(0)
    with pytest.raises(OSError, match="unreadable"):
        batches.get_batch(1)
    assert batches.get_batch(1)[0].tolist() == [[2], [3]]
    batches.close()
    assert set(threading.enumerate()) <= threads
