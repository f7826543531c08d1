"""NumPy files: memory-mapped arrays and cached archives."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cvunet.core.console import log
from cvunet.core.storage import write_atomically


def map_array(path: Path) -> np.ndarray:
    """Memory-map the .npy file `path` read-only."""
    return np.load(path, mmap_mode="r")


def read_archive(path: Path) -> dict[str, np.ndarray]:
    """Return all arrays of the .npz file `path` by name."""
    with path.open("rb") as file, np.load(file) as archive:
        return dict(archive)


def load_or_compute_archive(
    path: Path, compute: Callable[[], dict[str, Any]]
) -> dict[str, np.ndarray]:
    """Return the arrays in `path`. If it is missing or corrupt, store `compute()` there first."""
    if path.is_file():
        try:
            return read_archive(path)
        except Exception:  # zipfile and NumPy raise many types for a corrupt file
            log.warning("%s is damaged and will be recomputed.", path)
    arrays = compute()
    with write_atomically(path) as partial_path:
        np.savez(partial_path, **arrays)
    return {name: np.asarray(array) for name, array in arrays.items()}
