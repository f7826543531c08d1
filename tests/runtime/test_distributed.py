import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import compute_max_difference, edit_plans, read_weights

import cvunet
from cvunet.cli.training import run_train
from cvunet.io.tables import read_table
from cvunet.training.schedule import TrainingBudget
from cvunet.training.state import RunState

# Instance norm is per sample, so that splitting a batch changes nothing.
STAGES = [
    {"features": 4, "stride": [stride] * 3, "kernel": [3] * 3, "blocks": 1} for stride in (1, 2, 2)
]


def read_losses(model):
    return [float(row["loss"]) for row in read_table(model / "fold_0" / "log.csv", key="epoch")]


@pytest.mark.parametrize("rank_count", [2, 3])
def test_ranks_match_single_process_with_uneven_shards_and_one_validation_case(
    small_dataset, tmp_path, rank_count
):
    plans = edit_plans(
        "Small",
        "sharded",
        source="tiny",
        network={"kind": "residual", "stages": STAGES},
        batch_size=5,
    )
    single = cvunet.train("Small", "3d_fast", 0, plans=plans, epochs=2, device="cpu", float32=True)
    arguments = "Small 3d_fast 0 -p sharded --epochs 2 -device cpu --float32 -o distributed"
    assert run_train([*arguments.split(), "-num_gpus", str(rank_count)]) == 0
    distributed = tmp_path / "distributed"
    assert read_losses(distributed) == pytest.approx(read_losses(single), rel=1e-5)
    assert compute_max_difference(read_weights(single), read_weights(distributed)) < 1e-4
    assert len(list((distributed / "fold_0" / "validation").glob("*.nii.gz"))) == 1


def test_torchrun_supports_batch_size_one_and_unused_parameters(
    small_dataset, tmp_path, monkeypatch
):
    edit_plans("Small", "one", source="tiny", batch_size=1, schedule={"steps_per_epoch": 1})
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    arguments = "-m cvunet Small 3d_fast 0 -p one -tr UNETRTrainer --epochs 2 -device cpu -o model"
    process = subprocess.run(
        [sys.executable, *launcher.split(), *arguments.split()],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("The batch size was increased") == 1
    assert int(read_table(tmp_path / "model" / "fold_0" / "log.csv", key="epoch")[-1]["step"]) == 2
    with pytest.raises(cvunet.CVUNetError, match="batch of 2"):
        cvunet.train(
            "Small",
            "3d_fast",
            0,
            plans="one",
            trainer="UNETRTrainer",
            epochs=3,
            resume=True,
            output="model",
        )


def test_ranks_finish_a_time_limited_run_without_warnings(small_dataset, tmp_path, capfd):
    arguments = "Small 3d_fast 0 -p tiny --minutes 0.05 -device cpu -o model -num_gpus 2 --quiet"
    assert run_train(arguments.split()) == 0
    assert read_table(tmp_path / "model" / "fold_0" / "log.csv", key="epoch")[-1]["validation_dice"]
    assert capfd.readouterr() == ("", "")


def test_budget_follows_the_fastest_clock_of_all_ranks():
    state = RunState(seed=0, epochs=None, minutes=1, batch_size=1, data_digest="")
    other_rank = SimpleNamespace(all_reduce_max=lambda seconds: max(seconds, 10.0 * state.step))
    budget = TrainingBudget(state, 10, 0, other_rank, 0.0, lambda: 1.0 * state.step)
    while not budget.is_finished:
        budget.count_step()
    assert (state.step, state.seconds) == (5, 50)


def test_input_error_stops_all_ranks(small_dataset, capfd):
    assert run_train(["Small", "3d_fast", "9", "-device", "cpu", "-num_gpus", "2"]) == 1
    assert "no fold '9'" in capfd.readouterr().err
