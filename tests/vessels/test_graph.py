import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from tubes import make_tubes

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume
from cvunet.vessels.graph import VesselGraph, count_bifurcations
from cvunet.vessels.measurements import compute_totals

SPACINGS = [(0.5, 0.5, 0.5), (0.8, 0.4, 0.4), (0.3, 0.7, 0.45)]
SEEDS = st.integers(0, 10_000)


def sum_lengths(graph):
    return sum(branch.length_mm for branch in graph.branches)


def count_bifurcation_nodes(graph):
    return sum(node.is_bifurcation for node in graph.nodes)


def compute_mean_radius(graph):
    weighted_sum = sum(branch.length_mm * branch.mean_radius_mm for branch in graph.branches)
    return weighted_sum / sum_lengths(graph)


@given(SEEDS, st.sampled_from(SPACINGS), st.floats(2, 4.5), st.booleans(), st.booleans())
def test_straight_tube_measurements_are_accurate_at_any_angle(
    seed, spacing, radius_voxels, is_flat, is_aligned
):
    radius = radius_voxels * max(spacing)
    rotation = Rotation.identity() if is_aligned else Rotation.random(rng=seed)
    line = rotation.apply(np.roll([[0, 0, 0], [35, 0, 0]], seed, axis=1))
    graph = VesselGraph.from_label_map(
        make_tubes([(*line, radius)], spacing, seed=seed, flat=is_flat)
    )
    (branch,) = graph.branches
    assert branch.length_mm == pytest.approx(35, rel=0.03)
    assert branch.mean_radius_mm == pytest.approx(radius, rel=0.1)
    assert branch.tortuosity < 1.02
    assert branch.narrowing.fraction < 0.1


@pytest.mark.parametrize("semi_axes", [(6, 3), (8, 3), (6, 2)])
@pytest.mark.parametrize("center", [0, 0.5])
def test_truncated_flat_vessel_has_no_bifurcation(semi_axes, center):
    y, x = np.ogrid[-12:13, -12:13]
    section = np.hypot((y - center) / semi_axes[0], (x - center) / semi_axes[1]) <= 1
    mask = np.repeat(section[None], 120, axis=0)
    (branch,) = VesselGraph.from_label_map(
        Volume(mask, Grid.from_spacing(mask.shape, (0.5,) * 3))
    ).branches
    assert branch.length_mm == pytest.approx(60, rel=0.06)


@pytest.mark.parametrize("width", [2, 4, 6])
def test_even_width_bar_keeps_full_length(width):
    mask = np.pad(np.ones((width, width, 80), np.uint8), 2)
    (branch,) = VesselGraph.from_label_map(
        Volume(mask, Grid.from_spacing(mask.shape, (1, 1, 1)))
    ).branches
    assert branch.length_mm == pytest.approx(80, rel=0.03)


@given(SEEDS, st.sampled_from(SPACINGS), st.floats(25, 80))
def test_bifurcation_count_is_exact(seed, spacing, degrees):
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    left, right = 25 * np.array([[cosine, sine, 0], [cosine, -sine, 0]])
    side_branch = 0.6 * left + np.array([0, 0, 15])
    ends = [([-25, 0, 0], [0, 0, 0], 2.4), ([0, 0, 0], left, 2), ([0, 0, 0], right, 1.7)]
    ends += [(0.6 * left, side_branch, 1.6), ([-14, 0, 0], [-14, 0, -15], 0.9)]
    rotation = Rotation.random(rng=seed)
    graph = VesselGraph.from_label_map(
        make_tubes([(*rotation.apply(pair), radius) for *pair, radius in ends], spacing, seed=seed)
    )
    assert (count_bifurcation_nodes(graph), len(graph.branches)) == (3, 7)
    assert sum_lengths(graph) == pytest.approx(105, rel=0.03)
    radius = (25 * (2.4 + 2 + 1.7) + 15 * (1.6 + 0.9)) / 105
    assert compute_mean_radius(graph) == pytest.approx(radius, rel=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_crossing_is_one_node_of_degree_four(seed):
    rotation = Rotation.random(rng=seed) if seed else Rotation.identity()
    lines = [rotation.apply([-20 * axis, 20 * axis]) for axis in np.eye(3)[:2]]
    graph = VesselGraph.from_label_map(
        make_tubes([(*line, 1.6) for line in lines], SPACINGS[seed % 3], seed=seed)
    )
    assert sorted(node.degree for node in graph.nodes) == [1, 1, 1, 1, 4]


@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("pitch", [0, 1.5])
def test_ring_and_helix_measurements_match_analytic_values(spacing, pitch):
    angles = np.linspace(0, 2 * np.pi * (2 if pitch else 1), 60)
    line = np.column_stack([8 * np.cos(angles), 8 * np.sin(angles), pitch * angles])
    line = Rotation.random(rng=1).apply(line)
    graph = VesselGraph.from_label_map(
        make_tubes(zip(line, line[1:], [1.6] * 59, strict=False), spacing)
    )
    (branch,) = graph.branches
    length = np.linalg.norm(np.diff(line, axis=0), axis=1).sum()
    assert branch.length_mm == pytest.approx(length, rel=0.03)
    assert branch.mean_radius_mm == pytest.approx(1.6, rel=0.05)
    expected = pytest.approx(length / (pitch * angles[-1]), rel=0.08) if pitch else None
    assert branch.tortuosity == expected


def test_narrowing_detects_stenosis_and_ignores_taper():
    positions = np.arange(61.0)

    def measure_narrowing(radii):
        line = positions[:, None] * np.array([0.6, 0.48, 0.64])
        tube = make_tubes(zip(line, line[1:], radii, strict=False), SPACINGS[0], flat=True)
        (branch,) = VesselGraph.from_label_map(tube).branches
        return branch.narrowing

    narrowing = measure_narrowing(2.4 - 1.2 * np.exp(-(((positions - 20) / 5) ** 2)))
    assert narrowing.fraction == pytest.approx(0.5, abs=0.07)
    assert np.linalg.norm(narrowing.point_mm) == pytest.approx(20.5, abs=1.5)
    assert measure_narrowing(np.linspace(3, 1.2, 61)).fraction < 0.06


def test_rough_wall_and_cavities_add_no_bifurcations():
    tube = make_tubes([([0, 0, 0], [30, 25, 20], 2.5)], SPACINGS[0])
    wide = make_tubes([([0, 0, 0], [30, 25, 20], 3.0)], SPACINGS[0])
    noise = np.random.default_rng(0).random(tube.array.shape)
    rough = (tube.array > 0) & (noise > 0.002) | (wide.array > 0) & (noise > 0.9)
    graph = VesselGraph.from_label_map(Volume(rough.astype(np.uint8), tube.grid))
    assert count_bifurcation_nodes(graph) == 0
    assert graph.branches[0].length_mm == pytest.approx(43.9, rel=0.06)


def test_single_voxels_are_isolated_nodes_and_thick_mask_is_rejected():
    mask = np.zeros((9, 9, 9), np.uint8)
    mask[0, 0, 0] = mask[5, 5, 5] = 1
    graph = VesselGraph.from_label_map(Volume(mask, Grid.from_spacing(mask.shape, (1, 1, 1))))
    assert ([node.degree for node in graph.nodes], graph.branches) == ([0, 0], [])
    with pytest.raises(CVUNetError, match="at most 60 mm thick"):
        VesselGraph.from_label_map(
            Volume(np.ones((40, 40, 40)), Grid.from_spacing((40, 40, 40), (3, 3, 3)))
        )


@given(SEEDS, st.sampled_from([0.6, 0.8]))
def test_tunnels_add_no_bifurcations_or_length(seed, tunnel_radius):
    rng = np.random.default_rng(seed)
    voxels = np.moveaxis(np.mgrid[:70, -8:9, -8:9], 0, -1)
    mask = np.linalg.norm(voxels[..., 1:] - rng.random(2), axis=-1) <= 5
    for center, direction in ([45, 0, 0], rng.normal(size=3) * [0.3, 1, 1]), ([0, 1, 0], [1, 0, 0]):
        offsets = voxels - center
        distances = np.linalg.norm(np.cross(offsets, direction), axis=-1)
        is_near = np.linalg.norm(offsets, axis=-1) < 25
        mask &= ~(is_near & (distances <= tunnel_radius * np.linalg.norm(direction)))
    graph = VesselGraph.from_label_map(Volume(mask, Grid.from_spacing(mask.shape, (0.5,) * 3)))
    assert count_bifurcation_nodes(graph) == 0
    assert sum_lengths(graph) == pytest.approx(35, abs=2)


@pytest.mark.parametrize("half_gap_mm", [1.5, 6])
def test_anatomical_loop_is_preserved_and_bifurcation_counts_agree(half_gap_mm):
    ends = [([-20, 0, 0], [-8, 0, 0]), ([8, 0, 0], [20, 0, 0])]
    ends += [([x, 0, 0], [0, y, 0]) for x in (-8, 8) for y in (-half_gap_mm, half_gap_mm)]
    label_map = make_tubes([(*pair, 0.8) for pair in ends], SPACINGS[0])
    assert (
        count_bifurcation_nodes(VesselGraph.from_label_map(label_map))
        == count_bifurcations(label_map)
        == 2
    )


@pytest.mark.parametrize(
    ("degrees", "expected"), [(180, pytest.approx(np.pi / 2, rel=0.05)), (330, None)]
)
def test_tortuosity_is_none_for_nearly_closed_arc(degrees, expected):
    angles = np.radians(np.linspace(0, degrees, 40))
    line = 10 * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
    label_map = make_tubes(zip(line, line[1:], [1] * 39, strict=False), SPACINGS[0])
    row = compute_totals(VesselGraph.from_label_map(label_map), label_map)
    assert row["branches"] == 1
    assert row["mean_tortuosity"] == expected
