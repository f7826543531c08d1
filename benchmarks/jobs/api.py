"""Jobs that time the public functions, excluding imports, and that generate their inputs."""

from pathlib import Path
from typing import Any

import numpy as np
from job_runner import dispatch_job, time_call

import cvunet
from cvunet.core.geometry import Grid, Volume
from cvunet.io.images import read_volume, write_volume


def time_function(name: str, arguments: list[Any], options: dict[str, Any]) -> dict[str, float]:
    """Time `cvunet.NAME`. For `predict_folder`, the first argument names the model."""
    function = getattr(cvunet, name)
    if name == "predict_folder":
        arguments[0] = cvunet.Predictor(arguments[0])
    return {"seconds": time_call(lambda: function(*arguments, **options))[1]}


def stack_copies(source: str, count: int, target: str) -> None:
    """Stack `count` copies of `source` along z, flipping alternate copies to connect vessels."""
    volume = read_volume(Path(source))
    array = np.concatenate([volume.array[:: (-1) ** index] for index in range(count)])
    write_volume(Path(target), Volume(array, Grid(array.shape, volume.grid.affine)))


def write_dicom_series(source: str, directory: str) -> None:
    """Write `source` as a single-frame MR series into `directory`."""
    import pydicom
    from pydicom import uid

    volume = read_volume(Path(source)).to_canonical()
    axis_vectors, spacing = volume.grid.affine[:3, 1:3], volume.grid.spacing_mm[1:]
    series_attributes = {
        **{
            f"{prefix}UID": uid.generate_uid()
            for prefix in ("StudyInstance", "SeriesInstance", "FrameOfReference")
        },
        "SOPClassUID": uid.MRImageStorage,
        "Modality": "MR",
        "PatientID": "benchmark",
        "ImageType": ["ORIGINAL", "PRIMARY", "M"],
        "ImageOrientationPatient": (axis_vectors / spacing).T[::-1].round(6).ravel().tolist(),
        "PixelSpacing": spacing.round(6).tolist(),
    }
    Path(directory).mkdir(parents=True)
    for index, plane in enumerate(volume.array):
        image = pydicom.Dataset()
        image.update(series_attributes)
        image.ImagePositionPatient = (
            volume.grid.to_world_mm(np.array([index, 0, 0])).round(4).tolist()
        )
        image.set_pixel_data(plane.astype(np.uint16), "MONOCHROME2", 16)
        image.save_as(Path(directory, f"{index}.dcm"), enforce_file_format=True)


if __name__ == "__main__":
    dispatch_job(time_function, stack_copies, write_dicom_series)
