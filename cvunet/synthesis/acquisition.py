"""The MR acquisition model of both phantoms: spots, bias field and Rician noise.

`acquire_simple_image` and `acquire_varied_image` are its two presets. Signals are relative to the
brain's. The bundled model was trained on these images, so a seed must keep its exact output.
"""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from cvunet.core.geometry import Box, Grid, Volume, clip_box, make_box
from cvunet.synthesis.random_fields import sample_smooth_noise

BRAIN_SIGNAL = 300.0


def compute_ellipsoid_radii(
    box: Box, spacing: np.ndarray, center: np.ndarray, semi_axes: np.ndarray, dtype: type
) -> np.ndarray:
    """Return each voxel's distance from `center` in units of `semi_axes`, summed as `dtype`."""
    z, y, x = (
        (((indices * spacing[axis] - center[axis]) / semi_axes[axis]) ** 2).astype(dtype)
        for axis, indices in enumerate(np.ogrid[box])
    )
    return np.sqrt(z + y + x)


def paint_ellipsoid(
    signal: Volume, center: np.ndarray, semi_axes: np.ndarray, value: float, dtype: type
) -> None:
    """Set an ellipsoid of `signal` to `value`. Lengths are in the units of the grid's spacing."""
    spacing, shape = signal.grid.spacing_mm, signal.grid.shape
    box = make_box((center - semi_axes) / spacing, (center + semi_axes) / spacing + 2)
    box = clip_box(box, shape)
    signal.array[box][compute_ellipsoid_radii(box, spacing, center, semi_axes, dtype) < 1] = value


def acquire_simple_image(
    signal: np.ndarray, grid: Grid, noise_range: tuple[float, float], rng: Generator
) -> np.ndarray:
    """Apply a bias field, uniform noise with an SD from `noise_range`, and a random gain."""
    signal *= _sample_bias_field(grid, 48 * grid.voxel_mm3 ** (1 / 3), 0.2, rng)
    image = _add_rician_noise(signal, grid, rng.uniform(*noise_range), 0, rng)
    return BRAIN_SIGNAL * rng.uniform(0.7, 1.4) * image


def acquire_varied_image(
    signal: Volume, radii_mm: np.ndarray, noise_sd: float, max_signal: float, rng: Generator
) -> np.ndarray:
    """Apply ghosting, blur, slab artifacts, nonuniform noise, a bias field and clipping.

    `radii_mm` is the vessel radius at each voxel; `max_signal` is the clipping value, or infinity.
    """
    grid = signal.grid
    # Pulsatile arteries cause ghosts along the phase-encoding direction.
    ghosts = np.roll(radii_mm > 1.3, rng.integers(8, 40), rng.integers(1, 3))
    image = signal.array + ghosts * (rng.uniform(0, 0.25) * sample_smooth_noise(grid, 2, rng))
    image = ndimage.gaussian_filter(image, rng.uniform(0.25, 0.65))
    heights = np.arange(grid.shape[0], dtype=np.float32)[:, None, None] * float(grid.spacing_mm[0])
    slab_indices, slab_fractions = np.divmod(heights / rng.uniform(12, 45) + rng.random(), 1)
    image *= rng.normal(1, 0.05, int(slab_indices.max()) + 1)[slab_indices.astype(int)]
    image *= 1 + rng.uniform(-0.25, 0.25) * (slab_fractions - 0.5)
    bias_field = np.clip(_sample_bias_field(grid, 60, rng.uniform(0, 0.35), rng), 0.5, 2)
    image = _add_rician_noise(image, grid, noise_sd, 0.15, rng) * bias_field
    # Zero-filling smooths the noise too, and a reconstruction filter may sharpen it.
    image += rng.uniform(-0.5, 1) * (ndimage.gaussian_filter(image, 0.6) - image)
    # A scan may be clipped before or after its bias field is corrected.
    return BRAIN_SIGNAL * np.clip(image, 0, max_signal * bias_field ** rng.uniform(0.5, 1))


def _sample_bias_field(grid: Grid, feature_mm: float, log_sd: float, rng: Generator) -> np.ndarray:
    return np.exp(log_sd * sample_smooth_noise(grid, feature_mm, rng))


def _add_rician_noise(
    signal: np.ndarray, grid: Grid, noise_sd: float, log_sd: float, rng: Generator
) -> np.ndarray:
    """Return the magnitude of `signal` plus complex noise whose SD varies by `log_sd` in space."""
    real, imaginary = rng.standard_normal((2, *grid.shape), np.float32)
    local_sd = noise_sd * _sample_bias_field(grid, 40, log_sd, rng) if log_sd else noise_sd
    return np.hypot(signal + local_sd * real, local_sd * imaginary)
