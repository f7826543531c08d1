import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from itertools import permutations, product
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from cvunet.core.geometry import Grid, Volume
from cvunet.core.labels import LabelSet
from cvunet.core.paths import get_raw_root
from cvunet.dataloading.patch_sampling import PatchSampler
from cvunet.datasets.dataset import get_case_paths
from cvunet.datasets.dataset_json import write_description
from cvunet.datasets.workspace import Workspace
from cvunet.inference.model_directory import get_checkpoint_path
from cvunet.io.images import read_label_map, write_volume
from cvunet.io.tables import read_table
from cvunet.runtime.checkpoints import read_tensors

RELEASE_DIRECTORY = Path(__file__).with_name("fixtures") / "release_0_4_0"
SMALL_SHAPE = (40, 52, 46)
AXIS_ORDERS = list(product(permutations(range(3)), product([False, True], repeat=3)))


COMMANDS = {entry.name: entry for entry in distribution("cvunet").entry_points}


def is_accepted(command, arguments, monkeypatch):
    """Return whether `command` parses `arguments`. It exits before doing any work."""
    monkeypatch.setattr("cvunet.core.console.show_progress", lambda *_, **__: sys.exit("parsed"))
    with pytest.raises(SystemExit) as exit_info:
        COMMANDS[command].load()(arguments)
    return exit_info.value.code == "parsed"


def set_data_directories(root, monkeypatch):
    for kind in ("raw", "preprocessed", "results"):
        monkeypatch.setenv(f"cvunet_{kind}", str(root / kind))
        monkeypatch.delenv(f"nnUNet_{kind}", raising=False)


def edit_plans(dataset, name, configuration="3d_fast", source="default", **changes):
    """Copy and edit a plans file as a user would. A dict changes single keys of a section."""
    workspace = Workspace.open(dataset)
    content = json.loads(workspace.get_plans_path(source).read_text("utf-8"))
    settings = content["configurations"][configuration]
    for key, value in changes.items():
        settings[key] = settings[key] | value if isinstance(value, dict) else value
    workspace.get_plans_path(name).write_text(json.dumps(content))
    return name


def make_oblique_grid(shape, spacing=(0.8, 0.5, 0.4), degrees=(12, -7, 20)):
    affine = Grid.from_spacing(shape, spacing).affine
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() @ affine[:3, :3]
    affine[:3, 3] = (-31.5, 12.25, 70.0)
    return Grid(tuple(shape), affine)


def reorient_volume(volume, order, flips):
    """Permute and flip the axes of `volume`, independently of the package's implementation."""
    array, affine = volume.array.transpose(order), volume.grid.affine[:, [*order, 3]].copy()
    for axis in np.flatnonzero(flips):
        array = np.flip(array, axis)
        affine[:3, 3] += affine[:3, axis] * (array.shape[axis] - 1)
        affine[:3, axis] *= -1
    return Volume(np.ascontiguousarray(array), Grid(array.shape, affine))


def save_array(path, array, spacing=(1, 1, 1)):
    write_volume(path, Volume(array, Grid.from_spacing(array.shape, spacing)))
    return path


def read_mask(path):
    return read_label_map(path).array


def make_tube_case(seed, shape=(20, 24, 28), values=(1,)):
    """Return a noisy image with one bright tube per label value, and its label map."""
    rng = np.random.default_rng(seed)
    label = np.zeros(shape, np.int32)
    for index, value in enumerate(values):
        row = 4 + 5 * index + seed % 2
        label[row : row + 2, 10:12, 2:-2] = value
    return (rng.normal(100, 5, shape) + 200 * (label != 0)).astype(np.float32), label


def write_dataset(name, cases, labels=None, channels=("MRA",), spacings=None):
    directory = get_raw_root() / name
    for index, (image, label) in enumerate(cases):
        spacing = spacings[index] if spacings else (1, 1, 1)
        images, label_path = get_case_paths(directory, "Tr", f"case_{index}", len(channels))
        for path, channel in zip(images, image.reshape(-1, *label.shape), strict=True):
            save_array(path, channel, spacing)
        save_array(label_path, label, spacing)
    write_description(directory, channels, LabelSet.from_names(labels or {"vessel": 1}))
    return directory


def raise_at_sample(monkeypatch, sample_index, error):
    original_call = PatchSampler.__call__

    def sample_or_raise(self, index):
        if index == sample_index:
            raise error
        return original_call(self, index)

    monkeypatch.setattr(PatchSampler, "__call__", sample_or_raise)


def read_weights(model, fold=0, checkpoint="final"):
    return read_tensors(get_checkpoint_path(model / f"fold_{fold}", checkpoint))[0]


def compute_max_difference(first, second):
    assert first.keys() == second.keys()
    return max((first[key].double() - second[key].double()).abs().max().item() for key in first)


def _read_directory_contents(directory):
    """Map each file, hidden ones included, to its content without recorded timings."""

    def read_content(path):
        if path.name == "checkpoint_previous.safetensors":
            # The backup's step depends on the kill point, so only its tensor names are compared.
            return sorted(read_tensors(path)[0])
        if path.suffix == ".safetensors":
            return {
                name: tensor.numpy().tobytes() for name, tensor in read_tensors(path)[0].items()
            }
        if path.suffix == ".npz":
            with np.load(path) as archive:
                return {name: archive[name].tobytes() for name in archive}
        if path.name == "log.csv":
            timings = {"seconds": "", "data_wait_share": ""}
            return [row | timings for row in read_table(path, key="epoch")]
        return None if path.name in ("seal.json", "screened.json") else path.read_bytes()

    def is_compared(path):
        # Partial files stay in a dataset's shared directories, where other runs may be writing.
        shared = path.parent.name == "surveys" or path.parents[1].name == "preprocessed"
        return path.suffix != ".lock" and not (shared and path.name.startswith(".partial-"))

    files = (path for path in directory.rglob("*") if path.is_file() and is_compared(path))
    return {str(path.relative_to(directory)): read_content(path) for path in files}


def kill_and_compare(root, command_line, trials):
    """Assert that killing a command at seeded points and rerunning it changes no output."""
    start = root / "kills" / "start"
    for kind in ("raw", "preprocessed"):
        if (root / kind).is_dir():
            shutil.copytree(root / kind, start / kind)
    process = subprocess.run(
        [sys.executable, Path(__file__).with_name("killer.py"), start, command_line, str(trials)],
        capture_output=True,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["kills"] >= trials
    expected = _read_directory_contents(start.with_name("whole"))
    assert len(expected) > len(_read_directory_contents(start))
    for trial in range(trials):
        actual = _read_directory_contents(start.with_name(f"trial_{trial}"))
        assert sorted(actual) == sorted(expected)
        assert [name for name in expected if actual[name] != expected[name]] == []
