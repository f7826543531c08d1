"""Recovery from corrupt files, full disks, exhausted device memory and concurrent runs."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import compute_max_difference, raise_at_sample, read_weights

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.inference import segmenter
from cvunet.inference.windows import run_windows
from cvunet.networks.compact import CompactUNet
from cvunet.runtime.devices import DeviceContext

CORRUPTIONS = {
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "bit flip": lambda content: content[:-200] + bytes([content[-200] ^ 1]) + content[-199:],
}


def train_fold(output, **options):
    return cvunet.train("Small", "3d_fast", 0, plans="tiny", epochs=3, output=output, **options)


def corrupt_file(path, corruption):
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_latest_checkpoint_falls_back_to_previous(
    small_dataset, monkeypatch, caplog, corruption
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_at_sample(patch, 10, KeyboardInterrupt)
        train_fold("interrupted")
    corrupt_file(Path("interrupted/fold_0/checkpoint_latest.safetensors"), corruption)
    assert (
        compute_max_difference(
            read_weights(train_fold("interrupted")), read_weights(train_fold("uninterrupted"))
        )
        == 0
    )
    assert "checkpoint before" in caplog.text


def test_resume_rejects_different_seed(small_dataset, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_at_sample(patch, 10, KeyboardInterrupt)
        train_fold("interrupted")
    with pytest.raises(CVUNetError, match="--overwrite"):
        train_fold("interrupted", seed=1)


def test_predictor_rejects_checkpoint_with_bit_flip(trained_model):
    corrupt_file(
        shutil.copytree(trained_model, Path("model")) / "fold_0/checkpoint_best.safetensors",
        "bit flip",
    )
    with pytest.raises(CVUNetError, match="checksum"):
        cvunet.Predictor("model")


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cache_files_are_recomputed(small_dataset, tmp_path, corruption):
    cache = tmp_path / "preprocessed"
    images = {path: path.read_bytes() for path in cache.rglob("image.npy")}
    fingerprint = next(cache.rglob("fingerprint.json")).read_text()
    for path in [*images, *cache.rglob("surveys/*.npz")]:
        corrupt_file(path, corruption)
    cvunet.plan_and_preprocess("Small")
    assert images
    assert {path: path.read_bytes() for path in images} == images
    assert next(cache.rglob("fingerprint.json")).read_text() == fingerprint


def test_full_disk_error_names_file_and_preserves_checkpoint(small_dataset, monkeypatch):
    calls = []

    def fail_third_fsync(_):
        calls.append(1)
        if len(calls) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_third_fsync)
        with pytest.raises(CVUNetError, match=r"checkpoint_latest.*No space left"):
            train_fold("full")
    assert read_weights(Path("full"), 0, "latest")
    assert not list(Path("full").rglob(".partial*"))
    assert (
        compute_max_difference(
            read_weights(train_fold("full")), read_weights(train_fold("uninterrupted"))
        )
        == 0
    )


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files with RLIMIT_FSIZE")
def test_failed_preprocessing_write_leaves_no_partial_array(small_dataset, tmp_path):
    shutil.rmtree(next((tmp_path / "preprocessed").rglob("cache")))
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
        "from cvunet.cli.datasets import run_plan_and_preprocess as main; sys.exit(main())"
    )
    completed = subprocess.run(
        [sys.executable, "-B", "-c", script, "-d", "Small"], capture_output=True, text=True
    )
    assert completed.returncode == 1
    assert "cannot be written" in completed.stderr
    assert "Traceback" not in completed.stderr
    assert not list((tmp_path / "preprocessed").rglob("*.npy"))


def test_loader_thread_error_propagates_to_train(small_dataset, monkeypatch):
    raise_at_sample(monkeypatch, 4, OSError("network drive disconnected"))
    with pytest.raises(OSError, match="network drive disconnected"):
        train_fold("model", workers=2)


def test_concurrent_folds_populate_shared_cache(small_dataset, tmp_path):
    workspace = next((tmp_path / "preprocessed").iterdir())
    for name in ("cache", "surveys"):
        shutil.rmtree(workspace / name)
    (workspace / "splits_final.json").unlink()
    command_line = "-m cvunet Small 3d_fast {} -p tiny --epochs 3 -o both"

    def run_fold(fold):
        command = [sys.executable, *command_line.format(fold).split()]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    with ThreadPoolExecutor() as pool:
        completed = list(pool.map(run_fold, [0, 1]))
    assert [process.returncode for process in completed] == [0, 0], completed
    assert cvunet.Predictor("both").models[0].list_folds() == ["0", "1"]
    assert (
        compute_max_difference(read_weights(Path("both")), read_weights(train_fold("alone"))) == 0
    )


def test_run_windows_halves_batch_size_on_out_of_memory():
    image, sizes = np.arange(9.0).reshape(1, 9, 1, 1), []

    def run_with_memory_limit(batch):
        sizes.append(len(batch))
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return batch

    windows = [np.s_[z : z + 1, 0:1, 0:1] for z in range(9)]
    assert [
        result.item() for result in run_windows(run_with_memory_limit, image, windows, 8)
    ] == list(range(9))
    assert sizes == [8, 4, 2, 2, 2, 2, 1]


def test_predictor_reduces_tile_size_on_out_of_memory(trained_model, small_dataset, monkeypatch):
    scan = small_dataset / "imagesTs" / "phantom_004_0000.nii.gz"
    predictor = cvunet.Predictor(trained_model, float32=True)
    expected, original_forward, max_voxels = (
        predictor.predict(scan).label_map.array,
        CompactUNet.forward,
        80_000,
    )

    def run_with_memory_limit(self, image, part):
        if image.numel() > max_voxels:
            raise torch.OutOfMemoryError
        return original_forward(self, image, part)

    assert expected.size > max_voxels
    monkeypatch.setattr(CompactUNet, "forward", run_with_memory_limit)
    monkeypatch.setattr(segmenter, "MIN_TILE_BYTES", 1e6)
    assert np.count_nonzero(predictor.predict(scan).label_map.array != expected) < 3
    max_voxels = 10
    with pytest.raises(CVUNetError, match=r"ran out of memory.*-device cpu"):
        predictor.predict(scan)


@pytest.mark.skipif(torch.mps.is_available(), reason="requires a machine without MPS")
def test_select_rejects_unavailable_mps_device():
    with pytest.raises(CVUNetError, match="mps"):
        DeviceContext.select("mps")


@pytest.mark.skipif(not torch.mps.is_available(), reason="requires an MPS device")
def test_mps_prediction_matches_cpu(trained_model, small_dataset):
    scan = small_dataset / "imagesTs" / "phantom_004_0000.nii.gz"
    assert str(DeviceContext.select("mps")) == "mps in float32"
    actual, expected = (
        cvunet.Predictor(trained_model, device=device, float32=True).predict(
            scan, probabilities=True
        )
        for device in ("mps", "cpu")
    )
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-2)


def test_train_and_predict_run_in_spawned_worker_without_fork_or_compiler(small_dataset, tmp_path):
    (tmp_path / "job.py").write_text(
        """
import multiprocessing, os

def run_job():
    import cvunet, torch
    for name in ("fork", "sched_getaffinity"):
        vars(os).pop(name, None)
    model = cvunet.train("Small", "3d_fast", 0, plans="tiny", epochs=1, workers=2)
    scans = "raw/Dataset007_Small/imagesTs"
    return cvunet.predict_folder(cvunet.Predictor(model), scans, "out").written

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(len(pool.apply(run_job)))
"""
    )
    completed = subprocess.run(
        [sys.executable, "job.py"], capture_output=True, text=True, env={**os.environ, "PATH": ""}
    )
    assert completed.stdout.strip() == "3", completed.stderr
