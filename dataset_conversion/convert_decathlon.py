"""Create a raw dataset from a Medical Segmentation Decathlon task or an nnU-Net v1 task.

A 4D file is split into its channels. The task's test set is kept, with labels if there are any.
Tasks with only 3D files need no conversion.
"""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

import nibabel as nib
from options import define_converter, write_dataset

from cvunet.cli.common import Arguments
from cvunet.core.errors import make_corrupt_file_error, raise_errors
from cvunet.datasets.dataset import Case, find_part_cases
from cvunet.datasets.dataset_json import read_description
from cvunet.io.images import MAX_VOXELS, Scan, read_scan


def read_4d_scan(case: Case) -> Scan:
    """Read the scan of `case`, splitting a 4D file into channels."""
    source = case.images[0]
    with tempfile.TemporaryDirectory() as directory:
        try:
            image = nib.load(source)
            is_4d = image.ndim == 4 and math.prod(image.shape) <= MAX_VOXELS
            channels = nib.four_to_three(image) if is_4d else []
        except Exception as error:  # nibabel raises many types for a corrupt file
            raise make_corrupt_file_error(source, error) from error
        paths = [Path(directory, f"{case.name}_{index:04}.nii") for index in range(len(channels))]
        for channel, path in zip(channels, paths, strict=True):
            channel.set_data_dtype(channel.dataobj.dtype)
            channel.to_filename(path)
        scan = read_scan(paths or case.images)
    return replace(scan, name=str(source))


@define_converter("Decathlon", __doc__, "Task08_HepaticVessel --name Hepatic", has_test_set=True)
def main(arguments: Arguments) -> None:
    task, errors = arguments.download, []
    description = read_description(task / "dataset.json")
    training, test = (find_part_cases(task, part, ".nii.gz", errors) for part in ("Tr", "Ts"))
    if not training:
        errors.append(f"{task / 'imagesTr'} contains no scans.")
    raise_errors(str(task), errors)
    write_dataset(
        arguments,
        training + test,
        channel_names=description.channels,
        label_names=dict(zip(description.labels.names, description.labels.values, strict=True)),
        label_roles=description.labels.get_declarations(),
        test_cases={case.name for case in test},
        read_case_scan=read_4d_scan,
    )


if __name__ == "__main__":
    raise SystemExit(main())
