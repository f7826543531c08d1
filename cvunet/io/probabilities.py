"""Reading and writing of CASE.npz: class probabilities in the array order of CASE.nii.gz."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cvunet.core.errors import CVUNetError
from cvunet.core.storage import write_atomically
from cvunet.io.arrays import read_archive

# Finer quantization does not affect the predicted class in practice, and compresses less.
QUANTIZATION_STEPS = 2048


def get_probabilities_path(directory: Path, case: str) -> Path:
    return directory / f"{case}.npz"


def write_probabilities(path: Path, probabilities: np.ndarray, values: Sequence[int]) -> None:
    """Write quantized `probabilities` of shape (classes, z, y, x), and the label `values`."""
    rounded = np.empty(probabilities.shape, np.float16)
    for index in np.ndindex(probabilities.shape[:2]):
        rounded[index] = np.rint(probabilities[index] * QUANTIZATION_STEPS) / QUANTIZATION_STEPS
    with write_atomically(path) as partial_path:
        np.savez_compressed(partial_path, probabilities=rounded, labels=np.array(values))


def read_probabilities(path: Path) -> tuple[np.ndarray, list[int]]:
    """Return the probabilities, background first, and the label value of each class."""
    try:
        stored = read_archive(path)
        return stored["probabilities"], stored["labels"].tolist()
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise CVUNetError(
            f"{path} is missing, damaged or not from cvunet. Predict with --save_probabilities."
        ) from error
