import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import compute_max_difference, edit_plans, kill_and_compare, read_weights

import cvunet
from cvunet.training.run_directory import lock_fold, read_last_state

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, signals and /proc")
TRAIN_ARGUMENTS = "Small 3d_fast 0 -p long --epochs 2 -device cpu -o model"


def test_preprocessing_recovers_from_sigkill(small_dataset, tmp_path):
    shutil.rmtree(tmp_path / "preprocessed")
    kill_and_compare(tmp_path, "cvunet_plan_and_preprocess -d Small -c 3d_fast -np 1", trials=8)


def test_training_recovers_from_sigkill(small_dataset, tmp_path):
    kill_and_compare(tmp_path, "cvunet_train Small 3d_fast 0 -p tiny --epochs 3 --c", trials=10)


def test_prediction_recovers_from_sigkill(small_dataset, trained_model, tmp_path):
    command = f"cvunet_predict -i raw/{small_dataset.name}/imagesTs -o results -m {trained_model}"
    kill_and_compare(tmp_path, f"{command} --save_probabilities --continue_prediction", trials=8)


@pytest.fixture
def start_training(small_dataset):
    """Yield a function that starts a run with long epochs and returns after its first step."""
    edit_plans("Small", "long", source="tiny", schedule={"steps_per_epoch": 60})
    processes = []

    def start_process(options=""):
        command = [sys.executable, "-m", "cvunet", *TRAIN_ARGUMENTS.split(), *options.split()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell's background job ignores SIGINT, and the subprocess would inherit that.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        processes.append(process := subprocess.Popen(command, start_new_session=True, **pipes))
        signal.signal(signal.SIGINT, previous_handler)
        assert any("A step took" in line for line in process.stdout), process.stderr.read()
        return process

    yield start_process
    for process in processes:
        process.kill()


def list_rank_pids(process):
    return [*map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_checkpoint_mid_epoch_and_same_command_resumes(start_training, signal_number):
    process = start_training()
    process.send_signal(signal_number)
    stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal_number
    step = read_last_state(Path("model/fold_0")).step
    assert f"Step {step} is saved" in stderr
    assert 0 < step < 60
    model, uninterrupted = (
        cvunet.train("Small", "3d_fast", 0, plans="long", epochs=2, device="cpu", output=output)
        for output in ("model", "uninterrupted")
    )
    assert compute_max_difference(read_weights(model), read_weights(uninterrupted)) == 0


def test_sigint_saves_checkpoint_with_two_ranks(start_training):
    process = start_training("-num_gpus 2")
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGINT
    assert 0 < read_last_state(Path("model/fold_0")).step < 60


def test_killed_rank_stops_run_and_is_reported(start_training):
    process = start_training("-num_gpus 2")
    os.kill(list_rank_pids(process)[1], signal.SIGKILL)
    stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert "Rank 1 was killed by SIGKILL" in stderr
    assert "Traceback" not in stderr


def list_listening_addresses(pid):
    """Return the local addresses, in the hexadecimal form of /proc, that `pid` listens on."""
    descriptors = {os.path.realpath(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table]
    return {
        row[1].partition(":")[0]
        for row in rows
        if row[3] == "0A" and f"/proc/{pid}/fd/socket:[{row[9]}]" in descriptors
    }


def test_ranks_listen_on_loopback_only_and_exit_when_launcher_is_killed(start_training):
    process = start_training("-num_gpus 2")
    for pid in list_rank_pids(process):
        assert list_listening_addresses(pid) == {"0100007F"}
    process.kill()
    process.communicate(timeout=60)
    with lock_fold(Path("model/fold_0")):
        assert not Path("model/fold_0/checkpoint_final.safetensors").exists()
