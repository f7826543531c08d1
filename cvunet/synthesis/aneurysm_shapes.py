"""Aneurysm and hard-negative shapes as unions of spheres: rows of three coordinates and a radius.

The artery's wall is at the origin, and the first axis is its outward normal. Sacs have a maximum
diameter of about 1, and are scaled by `sample_size_mm`. Hard negatives are in mm; each differs
from an aneurysm in that a vessel continues from it.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

MIN_SIZE_MM, MAX_SIZE_MM = 1.5, 10.0
# A log-normal distribution that matches the detection trial's sizes of 3.24 ± 1.12 mm.
MEDIAN_SIZE_MM, LOG_SIZE_SD = 3.06, 0.336


def sample_size_mm(rng: Generator, spread: float = 1.0) -> float:
    """Sample a sac diameter from a truncated log-normal, with its log SD scaled by `spread`."""
    while True:
        size = MEDIAN_SIZE_MM * np.exp(rng.normal(0, spread * LOG_SIZE_SD))
        if MIN_SIZE_MM <= size <= MAX_SIZE_MM:
            return float(size)


def _sample_tilt(rng: Generator) -> np.ndarray:
    """Return a unit offset parallel to the wall, with a radius component of 0."""
    angle = rng.uniform(0, 2 * np.pi)
    return np.array([0, np.cos(angle), np.sin(angle), 0])


def _make_sphere(height: float, radius: float) -> np.ndarray:
    return np.array([height, 0, 0, radius])


def _join_spheres(*spheres: np.ndarray, count: int = 4) -> np.ndarray:
    """Interpolate linearly, with `count` steps between consecutive `spheres`."""
    positions = np.linspace(0, len(spheres) - 1, count * (len(spheres) - 1) + 1)
    indices, columns = range(len(spheres)), np.transpose(spheres)
    return np.column_stack([np.interp(positions, indices, column) for column in columns])


def _sample_round_sac(rng: Generator) -> np.ndarray:
    dome = _make_sphere(rng.uniform(0.25, 0.5), 0.5) + rng.uniform(0, 0.15) * _sample_tilt(rng)
    return _join_spheres(_make_sphere(-0.1, rng.uniform(0.22, 0.4)), dome)


def _sample_broad_sac(rng: Generator) -> np.ndarray:
    """Return a sac whose neck is as wide as its dome."""
    radius = rng.uniform(0.36, 0.46)
    dome = _make_sphere(rng.uniform(0.55, 0.8) - radius, radius)
    return _join_spheres(_make_sphere(-0.1, 0.46), dome + rng.uniform(0, 0.12) * _sample_tilt(rng))


def _sample_oblong_sac(rng: Generator) -> np.ndarray:
    radius, tilt = rng.uniform(0.27, 0.38), rng.uniform(0, 0.35) * _sample_tilt(rng)
    tip = _make_sphere(np.sqrt((1 - radius) ** 2 - tilt @ tilt), radius * rng.uniform(0.85, 1.1))
    return _join_spheres(_make_sphere(-0.1, radius * rng.uniform(0.7, 1.1)), tip + tilt, count=6)


def _sample_lobed_sac(rng: Generator) -> np.ndarray:
    """Return a sac with a daughter sac."""
    dome, angle = _make_sphere(rng.uniform(0.2, 0.35), 0.4), rng.uniform(0.3, 1.4)
    daughter = _make_sphere(dome[0] + 0.4 * np.cos(angle), rng.uniform(0.15, 0.24))
    daughter = daughter + 0.4 * np.sin(angle) * _sample_tilt(rng)
    return np.vstack([_join_spheres(_make_sphere(-0.1, rng.uniform(0.22, 0.36)), dome), daughter])


def _sample_pear_sac(rng: Generator) -> np.ndarray:
    """Return a sac with a narrow neck and a tilted dome."""
    tilt, neck = _sample_tilt(rng), rng.uniform(0.17, 0.25)
    dome = _make_sphere(0.55, 0.38) + rng.uniform(0.15, 0.35) * tilt
    return _join_spheres(_make_sphere(-0.1, neck), _make_sphere(0.25, 1.15 * neck), dome)


def _sample_twin_sac(rng: Generator) -> np.ndarray:
    """Return two lobes of equal size on one neck."""
    neck, offset = _make_sphere(-0.05, rng.uniform(0.25, 0.33)), 0.21 * _sample_tilt(rng)
    lobe = _make_sphere(rng.uniform(0.3, 0.5), 0.29)
    return np.vstack([_join_spheres(neck, lobe + offset), _join_spheres(neck, lobe - offset)])


def _sample_conical_sac(rng: Generator) -> np.ndarray:
    tip = _make_sphere(rng.uniform(0.6, 0.75), rng.uniform(0.2, 0.27))
    tilt = rng.uniform(0, 0.2) * _sample_tilt(rng)
    return _join_spheres(_make_sphere(0, 0.45), tip + tilt, count=6)


def _sample_flattened_sac(rng: Generator) -> np.ndarray:
    """Return a flat dome that is wider than its neck."""
    height = rng.uniform(0.3, 0.45)
    angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, 6, endpoint=False)
    rim = [[height, 0.21 * np.cos(angle), 0.15 * np.sin(angle), 0.29] for angle in angles]
    return np.vstack([_join_spheres(_make_sphere(-0.1, 0.28), _make_sphere(height, 0.3)), rim])


def _sample_vessel(start: np.ndarray, direction: np.ndarray, rng: Generator) -> np.ndarray:
    """Return a curved vessel from `start` that tapers until invisible, like a small artery."""
    deviations = np.cumsum(rng.normal(0, 0.09, (24, 3)) + rng.normal(0, 0.06, 3), axis=0)
    steps = direction + deviations
    path = start[:3] + 0.5 * np.cumsum(steps / np.linalg.norm(steps, axis=1)[:, None], axis=0)
    return np.column_stack([path, start[3] * np.minimum(np.linspace(2.6, 0.2, len(path)), 1)])


def _sample_infundibulum(rng: Generator) -> np.ndarray:
    """Return a funnel-shaped dilation with a small artery at its apex."""
    tip = _make_sphere(rng.uniform(1.2, 2.2), rng.uniform(0.4, 0.55))
    funnel = _join_spheres(_make_sphere(-0.3, rng.uniform(0.9, 1.35)), tip, count=6)
    return np.vstack([funnel, _sample_vessel(tip, np.array([1, 0, 0]), rng)])


def _sample_branch(rng: Generator) -> np.ndarray:
    """Return a branch with a sharp bend just distal to its origin."""
    radius = rng.uniform(0.5, 0.9)
    bend = _make_sphere(rng.uniform(0.8, 2), radius)
    direction = _sample_tilt(rng)[:3] + np.array([rng.uniform(0, 1), 0, 0])
    proximal = _join_spheres(_make_sphere(-0.5, 1.2 * radius), bend)
    return np.vstack([proximal, _sample_vessel(bend, direction, rng)])


def _sample_loop(rng: Generator) -> np.ndarray:
    radius, width, side = rng.uniform(0.45, 0.75), rng.uniform(1, 1.7), _sample_tilt(rng)
    angles = np.linspace(0, np.pi, 12)[:, None]
    semicircle = np.sin(angles) * _make_sphere(1, 0) + (1 - np.cos(angles)) * side
    arch = _make_sphere(1.2, radius) + width * semicircle
    distal = _sample_vessel(arch[-1], side[:3] + np.array([-0.3, 0, 0]), rng)
    return np.vstack([_join_spheres(_make_sphere(-0.5, radius), arch[0]), arch, distal])


ShapeSamplers = dict[str, Callable[[Generator], np.ndarray]]
TRAINING_SACS: ShapeSamplers = {
    "round": _sample_round_sac,
    "broad": _sample_broad_sac,
    "oblong": _sample_oblong_sac,
    "lobed": _sample_lobed_sac,
}
TEST_SACS: ShapeSamplers = {
    "pear": _sample_pear_sac,
    "twin": _sample_twin_sac,
    "conical": _sample_conical_sac,
    "flattened": _sample_flattened_sac,
}
HARD_NEGATIVE_SHAPES: ShapeSamplers = {
    "infundibulum": _sample_infundibulum,
    "branch": _sample_branch,
    "loop": _sample_loop,
}
