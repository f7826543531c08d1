import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cvunet.networks.compact import CompactUNet
from cvunet.planning.topology import plan_compact_network
from cvunet.training.optimizers import BASIS_UPDATE_INTERVAL, make_optimizer, orthogonalize_matrix
from cvunet.training.state import RunState, restore_checkpoint, save_checkpoint


@given(st.integers(2, 40), st.integers(2, 40))
def test_orthogonalize_keeps_singular_vectors_and_equalizes_singular_values(rows, columns):
    torch.manual_seed(rows)
    left, values, right = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    singular_values = torch.logspace(0, -1.5, len(values))
    projection = left.T @ orthogonalize_matrix(left * singular_values @ right) @ right.T
    assert 0.65 < projection.diag().min() <= projection.diag().max() < 1.25
    assert (projection - projection.diag().diag()).abs().max() < 1e-3


@pytest.mark.parametrize("name", ["muon", "soap"])
def test_step_updates_every_layer_and_skips_overflow(name):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 16), nn.Linear(16, 16))
    optimizer, scaler = make_optimizer(name, list(network.parameters()), 0), torch.GradScaler("cpu")
    for size, is_updated in ((torch.inf, False), (1.0, True)):
        before = copy.deepcopy(network.state_dict())
        scaler.scale(size * network(torch.ones(2)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert {not network.state_dict()[key].equal(before[key]) for key in before} == {is_updated}
    assert "exp_avg" not in optimizer.state[network[1].weight]


def test_soap_converges_faster_than_adamw_on_correlated_inputs():
    def compute_final_error(name):
        torch.manual_seed(0)
        layer, target = (nn.Conv3d(1, 4, 3, bias=False) for _ in range(2))
        optimizer = make_optimizer(name, list(layer.parameters()), 0)
        for step in range(100):
            optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / 100)
            images = torch.randn(8, 1, 1, 1, 1) + 0.03 * torch.randn(8, 1, 6, 6, 6)
            (layer(images) - target(images).detach()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (layer.weight - target.weight).norm()

    assert compute_final_error("soap") < 0.3 * compute_final_error("adamw")


def make_network_and_optimizer(name):
    torch.manual_seed(0)
    network = CompactUNet(plan_compact_network(2, (1, 1, 1)), 1, 2)
    network.to(memory_format=torch.channels_last_3d)
    return network, make_optimizer(name, list(network.parameters()), 0.01)


def run_steps(network, optimizer, steps):
    image = torch.randn(2, 1, 8, 8, 8, generator=torch.Generator().manual_seed(0))
    for _ in range(steps):
        loss = nn.functional.cross_entropy(network(image), (image[:, 0] > 0).long())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def save_and_restore(path, first, second):
    """Train with optimizer `first`; return that run, and its checkpoint restored with `second`."""
    original, restored = make_network_and_optimizer(first), make_network_and_optimizer(second)
    run_steps(*original, BASIS_UPDATE_INTERVAL + 2)
    state = RunState(seed=0, epochs=1, minutes=None, batch_size=2, data_digest="")
    save_checkpoint(path, state, *original)
    restore_checkpoint(path, *restored)
    return original, restored


@pytest.mark.parametrize("name", ["adamw", "muon", "rmsprop", "soap"])
def test_optimizer_resumes_exactly_from_checkpoint(tmp_path, name):
    original, restored = save_and_restore(tmp_path / "checkpoint", name, name)
    assert run_steps(*original, BASIS_UPDATE_INTERVAL) == run_steps(
        *restored, BASIS_UPDATE_INTERVAL
    )


def test_soap_resumes_from_muon_checkpoint(tmp_path):
    _, restored = save_and_restore(tmp_path / "checkpoint", "muon", "soap")
    assert (
        run_steps(*make_network_and_optimizer("soap"), 1)
        > run_steps(*restored, 1)
        > run_steps(*restored, 5)
    )
