"""No command writes or prints a name, an ID or a birth date that its inputs contain."""

import gzip
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from dicom_files import write_classic_series
from helpers import COMMANDS, edit_plans, save_array
from workbook_files import write_workbook

from cvunet.core.geometry import Grid, Volume
from cvunet.io.itk import to_image

NAME, PATIENT_ID, BIRTH_DATE = "Zzyzx^Quintilla", "QX7734190", "19570923"
IDENTITY = f"Zzyzx_Quintilla_{PATIENT_ID}_{BIRTH_DATE}"
IDENTIFIER = re.compile(rb"zzyzx|quintilla|7734190|1957-?09-?23", re.IGNORECASE)


def write_nifti(path, volume):
    """Write `volume` without qform and sform, so that reading it causes a warning."""
    image = nib.Nifti1Image(volume.array.T, None)
    image.header.set_zooms(volume.grid.spacing_mm[::-1])
    for field in ("descrip", "aux_file", "db_name", "intent_name"):
        image.header[field] = IDENTITY
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", IDENTITY.encode()))
    with path.open("wb") as file, gzip.GzipFile(IDENTITY, "wb", 1, file) as stream:
        stream.write(image.to_bytes())


def write_nrrd(path, volume):
    image = to_image(volume)
    image.SetMetaData("patient", IDENTITY)
    sitk.WriteImage(image, path)


def write_inputs(root):
    """Write scans/ and labels/ with a NIfTI, a NRRD and a DICOM case, and their tables."""
    z, y, x = np.indices((32, 32, 56))
    artery = np.hypot(z - 16, y - 16 - 2 * np.sin(x / 9)) < 3.2
    voxels = np.random.default_rng(0).normal(100, 5, artery.shape) + 300 * artery
    grid = Grid.from_spacing(artery.shape, (0.6, 0.6, 0.6))
    image, label = Volume(voxels.astype(np.int16), grid), Volume(artery.astype(np.uint8), grid)
    for directory, volume in ((root / "scans", image), (root / "labels", label)):
        directory.mkdir(parents=True)
        write_nifti(directory / "a.nii.gz", volume)
        write_nrrd(directory / "b.nrrd", volume)
    write_nrrd(root / "labels" / "c.nrrd", label)
    series = root / "scans" / "c" / IDENTITY / "series"
    tags = {"PatientName": NAME, "PatientBirthDate": BIRTH_DATE, "SeriesDescription": IDENTITY}
    write_classic_series(series, image, patient=PATIENT_ID, **tags)
    (series / f"{IDENTITY}.dcm").touch()
    header = ["case", "MRN", "patient name", "birth date", "age", "diagnosis", "Bemerkung"]
    rows = [
        [case, f"{PATIENT_ID}{case}", NAME, "1957-09-23", 61, f"{NAME}: none", IDENTITY]
        for case in ("a", "b", "c", IDENTITY)
    ]
    write_workbook(root / "cases.xlsx", [[IDENTITY], header, *rows])
    (root / "locations.csv").write_text(f"case,location,name\n{IDENTITY},MCA,{NAME}\n")


def read_contents(path):
    """Yield the bytes of `path`, and its decompressed content if it is an archive."""
    yield path.read_bytes()
    if path.suffix == ".gz":
        yield gzip.decompress(path.read_bytes())
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # NumPy stores text as UTF-32.
            yield from (archive.read(name).replace(b"\0", b"") for name in archive.namelist())


def test_no_command_writes_or_prints_an_identifier(tmp_path, capfd):
    root = tmp_path / IDENTITY
    write_inputs(root)
    scans, labels, dataset = root / "scans", root / "labels", root / "Cohort"
    commands_run, leaks = set(), []

    def run_command(line, expected_status=0):
        name, *arguments = shlex.split(line.replace("\\", "/"))
        commands_run.add(f"cvunet_{name}")
        status = COMMANDS[f"cvunet_{name}"].load()(arguments)
        messages = "".join(capfd.readouterr())
        assert status == expected_status, messages
        leaks.extend(
            f"{name}: {message}"
            for message in messages.splitlines()
            if IDENTIFIER.search(message.encode())
        )

    run_command(f"import Imported --images {scans} --labels {labels} --metadata {root}/cases.xlsx")
    # The same cases as a manually arranged dataset, whose files keep the identifiers.
    shutil.copytree(scans, dataset / "imagesTr")
    shutil.copytree(labels, dataset / "labelsTr")
    for path in (root / "cases.xlsx", Path("raw/Imported/dataset.json")):
        shutil.copy(path, dataset)
    run_command(f"inspect {dataset} -o inspection")
    run_command(f"implant {dataset} Implanted --copies 1 --aneurysms 1")
    run_command(f"plan_and_preprocess -d {dataset} -c 3d_fast")
    edit_plans(dataset, "tiny", patch_size=[16] * 3, batch_size=1, schedule={"steps_per_epoch": 1})
    run_command(f"train {dataset} 3d_fast 0 -p tiny --epochs 1 --npz")
    run_command(f"find_best_configuration {dataset}")
    run_command(f"study {dataset} -tr CVUNetTrainer -c 3d_fast -p tiny -f 0 --epochs 1 -o study")
    model = "results/Cohort/CVUNetTrainer__tiny__3d_fast"
    run_command(f"export -m {model} -o model.onnx")
    run_command(f"predict -i {scans} -o masks -m {model} --save_probabilities")
    run_command(f"predict -i {scans}/c -o dicom -m {model} --dicom")
    run_command("ensemble -i masks masks -o ensemble")
    run_command(f"postprocess -i {labels} -o cleaned")
    run_command(f"analyze -i {scans} -seg {labels} -o analysis")
    run_command(f"evaluate -ref {labels} -pred masks -o first --pictures")
    run_command(f"evaluate -ref {labels} -pred {labels} -o second")
    run_command("compare first second -o comparison")
    for case in "abc":
        (labels / f"{case}.findings.json").write_text('{"findings": []}')
    locations = f"--locations {root}/locations.csv"
    run_command(f"evaluate_detection -ref {labels} -pred {labels} {locations} -o detection")

    # Errors about corrupt files.
    for directory in (scans, dataset / "imagesTr"):
        (directory / "b.nrrd").write_text(f"NRRD0004\n{IDENTITY}\n")
    save_array(labels / "d.nii.gz", np.ones((2, 2, 2), np.uint8))
    run_command(f"import Failed --images {scans} --labels {labels}", 1)
    run_command(f"inspect {dataset} -o failed_inspection", 1)
    run_command(f"plan_and_preprocess -d {dataset}", 1)
    run_command(f"predict -i {scans}/b.nrrd -o failed_masks -m {model}", 1)
    run_command(f"evaluate -ref {labels} -pred masks -o failed_scores", 1)

    assert COMMANDS.keys() - commands_run == {"cvunet_phantom", "cvunet_sample_size"}  # no inputs
    for path in tmp_path.rglob("*"):
        # DICOM results must keep the patient's identifiers.
        if path.is_file() and root not in path.parents and path.suffix != ".dcm":
            name = str(path.relative_to(tmp_path))
            if any(map(IDENTIFIER.search, (name.encode(), *read_contents(path)))):
                leaks.append(name)
    assert not leaks, "\n".join(leaks)
