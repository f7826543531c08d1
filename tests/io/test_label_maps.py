"""Reading of Slicer and DICOM segment files as label maps."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import write_classic_series
from helpers import AXIS_ORDERS, make_oblique_grid, reorient_volume

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume, find_bounding_box
from cvunet.core.labels import LabelSet
from cvunet.core.storage import write_bytes, write_json
from cvunet.datasets.case_files import find_label_files
from cvunet.datasets.dataset import open_dataset
from cvunet.io.dicom.results import encode_segmentation
from cvunet.io.dicom.stack import Stack
from cvunet.io.images import write_volume
from cvunet.io.itk import to_image
from cvunet.io.label_maps import infer_label_set, read_label_pair, read_labels
from cvunet.io.tables import read_table

GRID = make_oblique_grid((10, 12, 14))
VESSEL, SAC = np.zeros((2, *GRID.shape), bool)
VESSEL[4:6, 5:7, 2:12] = SAC[3:7, 3:8, 5:9] = True
EXPECTED = np.where(SAC, 2, VESSEL)
LABELS = LabelSet.from_names({"vessel": 1, "aneurysm": 2})


def save_segments(path, segments, *, crop=False, fields=None):
    """Write (name, value, layer, mask) tuples as Slicer does, in another axis order."""
    layers = np.zeros((1 + max(segment[2] for segment in segments), *GRID.shape), np.uint8)
    fields = dict(fields or {})
    for index, (name, value, layer, mask) in enumerate(segments):
        layers[layer][mask] = value
        entries = {"Name": name, "LabelValue": value, "Layer": layer}
        fields |= {f"Segment{index}_{key}": str(entry) for key, entry in entries.items()}
    volumes = [Volume(layer, GRID) for layer in layers]
    if crop:
        volumes = [volume.crop(find_bounding_box(layers.any(axis=0))) for volume in volumes]
    images = [to_image(reorient_volume(volume, *AXIS_ORDERS[29])) for volume in volumes]
    image = sitk.Compose(images) if len(images) > 1 else images[0]
    for key, value in fields.items():
        image.SetMetaData(key, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)
    return path


SWAPPED = [("Aneurysms", 1, 0, SAC), ("Vessel", 2, 0, VESSEL & ~SAC)]
LAYERED = [("vessel", 1, 0, VESSEL), ("aneurysm", 1, 1, SAC)]
DEFAULT_NAMES = [("Segment_1", 1, 0, VESSEL), ("Segment_2", 2, 0, SAC)]


@pytest.mark.parametrize("crop", [False, True])
@pytest.mark.parametrize("segments", [SWAPPED, LAYERED, LAYERED[::-1], DEFAULT_NAMES])
def test_read_labels_maps_segments_by_name(tmp_path, segments, crop):
    path = save_segments(tmp_path / "a.seg.nrrd", segments, crop=crop)
    np.testing.assert_array_equal(read_labels(path, LABELS, GRID).array, EXPECTED)


def test_smaller_segment_has_priority_in_overlap(tmp_path):
    path = save_segments(tmp_path / "a.seg.nrrd", [("ICA left", 1, 0, VESSEL), ("BA", 1, 1, SAC)])
    labels = LabelSet.from_names({"L-ICA": 5, "BA": 6})
    np.testing.assert_array_equal(
        read_labels(path, labels, GRID).array, np.where(VESSEL, 5, 6 * SAC)
    )


@pytest.mark.parametrize(
    ("segments", "grid", "cause"),
    [
        ([("vein", 1, 0, VESSEL)], GRID, "segment 'vein'"),
        ([("vessel", 1, 0, SAC), ("aneurysm", 1, 1, SAC)], GRID, "overlap all of"),
        (LAYERED, GRID.crop(np.s_[0:5, 0:12, 0:14]), "voxels outside"),
        (LAYERED, GRID.resize((20, 24, 28)), "offset"),
    ],
)
def test_read_labels_raises_instead_of_losing_voxels(tmp_path, segments, grid, cause):
    with pytest.raises(CVUNetError, match=cause):
        read_labels(save_segments(tmp_path / "a.seg.nrrd", segments, crop=True), LABELS, grid)


def test_read_labels_restores_the_recorded_extent(tmp_path):
    numbers = ";".join(map(str, [*GRID.to_nifti_affine().ravel(), 0, 13, 0, 11, 0, 9]))
    fields = {"Segmentation_ConversionParameters": f"A|1|a&Reference image geometry|{numbers};|b&"}
    path = save_segments(tmp_path / "a.seg.nrrd", LAYERED, crop=True, fields=fields)
    np.testing.assert_array_equal(read_labels(path, LABELS).align_to(GRID).array, EXPECTED)


def test_empty_segmentation_is_valid_on_any_grid(tmp_path):
    sitk.WriteImage(sitk.Image((1, 1, 1), sitk.sitkUInt8), path := tmp_path / "a.seg.nrrd")
    np.testing.assert_array_equal(read_labels(path, LABELS, GRID).array, np.zeros(GRID.shape))


def test_read_label_pair_keeps_voxels_outside_a_cropped_reference(tmp_path):
    reference = save_segments(tmp_path / "a.seg.nrrd", [("vessel", 1, 0, VESSEL)], crop=True)
    write_volume(tmp_path / "b.nii.gz", Volume(SAC.astype(np.uint8), GRID))
    save_segments(tmp_path / "b.seg.nrrd", [("vessel", 3, 0, SAC)], crop=True)
    for name in ("b.nii.gz", "b.seg.nrrd"):
        truth, predicted = (
            volume.array for volume in read_label_pair(reference, tmp_path / name, LABELS)
        )
        assert (truth.sum(), predicted.sum(), (truth & predicted).sum()) == (40, 80, 16)


def test_infer_label_set_keeps_preferred_values(tmp_path):
    swapped = save_segments(tmp_path / "a.seg.nrrd", SWAPPED)
    labels = infer_label_set([swapped], preferred=LabelSet.from_names({"vessel": 1}))
    np.testing.assert_array_equal(read_labels(swapped, labels, GRID).array, EXPECTED)


def test_read_labels_rejects_default_name_with_value_of_named_segment(tmp_path):
    path = save_segments(tmp_path / "a.seg.nrrd", [("Segment_1", 1, 0, SAC), SWAPPED[1]])
    with pytest.raises(CVUNetError, match="'Segment_1' has a default name"):
        read_labels(path, LABELS, GRID)


def test_segment_names_keep_their_values_across_runs(tmp_path):
    renamed = [("sinus", 1, 0, SAC), SWAPPED[1]]
    for case, segments in zip("abc", (LAYERED, SWAPPED, renamed), strict=True):
        path = save_segments(tmp_path / "masks" / f"{case}.seg.nrrd", segments)
        cvunet.analyze(None, path, "analysis")
        cvunet.postprocess(path, "processed", steps=[])
    rows = read_table(Path("analysis/vessels_by_label.csv"))
    labels = {(row["label"], row["label_name"]) for row in rows}
    assert labels == {("1", "vessel"), ("2", "aneurysm"), ("3", "sinus")}
    assert len({row["volume_mm3"] for row in rows if row["label"] == "1"}) == 1
    for case in "ab":
        mask = read_labels(Path(f"processed/{case}.nii.gz")).align_to(GRID)
        np.testing.assert_array_equal(mask.array, EXPECTED)


def test_infer_label_set_requires_names_for_ambiguous_values(tmp_path):
    swapped = save_segments(tmp_path / "a.seg.nrrd", SWAPPED)
    layered = save_segments(tmp_path / "b.seg.nrrd", LAYERED)
    unnamed = save_segments(tmp_path / "c.seg.nrrd", DEFAULT_NAMES)
    write_volume(plain := tmp_path / "d.nii.gz", Volume(EXPECTED.astype(np.uint8), GRID))
    assert infer_label_set([unnamed, plain]) is None
    assert infer_label_set([layered, swapped]) == LABELS
    assert infer_label_set([swapped, plain], preferred=LABELS) == LABELS
    for paths in ([swapped, layered, plain], [swapped, unnamed]):
        with pytest.raises(CVUNetError, match="--label-names"):
            infer_label_set(paths)


def test_import_and_raw_datasets_read_segments_by_name(tmp_path):
    for case, segments in (("a1", LAYERED), ("a2", SWAPPED)):
        write_volume(tmp_path / f"scans/{case}.nii.gz", Volume(EXPECTED.astype(np.int16), GRID))
        save_segments(tmp_path / f"labels/{case}.seg.nrrd", segments, crop=True)
    directory = cvunet.import_dataset(
        tmp_path / "Imported", tmp_path / "scans", tmp_path / "labels"
    )
    (directory / "labelsTr/a1.nii.gz").unlink()
    save_segments(directory / "labelsTr/a1.seg.nrrd", SWAPPED, crop=True)
    dataset = open_dataset(directory)
    assert (dataset.labels, len(dataset.training)) == (LABELS, 2)
    for case in dataset.training:
        scan, classes = case.read(dataset.labels)
        np.testing.assert_array_equal(classes, scan.channels[0])


def test_commands_pair_and_read_segment_files(tmp_path):
    scan = Volume(np.arange(EXPECTED.size).reshape(GRID.shape), GRID)
    mask = Volume(EXPECTED.astype(np.uint8), GRID)
    write_classic_series(tmp_path / "scans/p1", scan)
    write_volume(tmp_path / "masks/p1.nii.gz", mask)
    other_order = LabelSet.from_names({"aneurysm": 1, "vessel": 2})
    swapped = Volume(np.array([0, 2, 1], np.uint8)[EXPECTED], GRID)
    content = encode_segmentation(Stack.open(tmp_path / "scans/p1"), swapped, other_order)
    for directory in ("masks", "seg"):
        write_bytes(tmp_path / directory / "p1.seg.dcm", content)
    save_segments(tmp_path / "slicer/P1.seg.nrrd", SWAPPED, crop=True)
    assert find_label_files(tmp_path / "masks") == {"p1": tmp_path / "masks/p1.nii.gz"}
    finding = {"center_lps_mm": GRID.to_world_mm(np.argwhere(SAC).mean(axis=0)).tolist()}
    write_json(tmp_path / "masks/p1.findings.json", {"findings": [finding]})
    for name in ("seg", "slicer"):
        labels, masks, output = tmp_path / name, tmp_path / "masks", tmp_path / f"{name}_results"
        summary = cvunet.evaluate(labels, masks, output / "scores", label_set=LABELS)
        assert summary["mean"]["dice"] == 1
        summary = cvunet.evaluate_detection(labels, masks, output / "detection")
        assert summary["lesion_sensitivity"]["value"] == 1
        (row,) = cvunet.analyze(tmp_path / "scans/p1", labels, output / "analysis")
        assert row["volume_mm3"] == pytest.approx((EXPECTED > 0).sum() * GRID.voxel_mm3, rel=1e-2)


def save_slicer_file(path, layers, values):
    """Write the header as Slicer does. Without `values`, use the format before Slicer 4.11."""
    is_4d = len(layers) > 1 or values is None
    affine = GRID.affine[:3, [2, 1, 0, 3]]
    *directions, origin = (f"({x!r},{y!r},{z!r})" for x, y, z in affine.T.tolist())
    lines = [
        "NRRD0004",
        "type: unsigned char",
        f"dimension: {3 + is_4d}",
        "space: left-posterior-superior",
        f"sizes: {f'{len(layers)} ' * is_4d}14 12 10",
        f"space directions: {'none ' * is_4d}{' '.join(directions)}",
        f"kinds: {'list ' * is_4d}domain domain domain",
        "encoding: gzip",
        f"space origin: {origin}",
        "Segmentation_MasterRepresentation:=Binary labelmap",
    ]
    for index in range(len(layers)):
        fields = {
            "ID": f"Segment_{index + 1}",
            "Name": f"Segment_{index + 1}",
            "NameAutoGenerated": 1,
        }
        fields["Tags"] = (
            "Segmentation.Status:inprogress|TerminologyEntry:Tissue~SCT^85756007^Tissue|"
        )
        if values:
            fields |= {"LabelValue": values[index], "Layer": index}
        lines += [f"Segment{index}_{key}:={value}" for key, value in fields.items()]
    array = np.stack(layers, axis=-1) * (values or 1)
    content = gzip.compress(array.astype(np.uint8).tobytes())
    path.write_bytes("\n".join([*lines, "", ""]).encode() + content)
    return path


@pytest.mark.parametrize("values", [[1], [3], None])
def test_read_labels_maps_default_name_to_single_label(tmp_path, values):
    path = save_slicer_file(tmp_path / "a.seg.nrrd", [VESSEL], values)
    assert infer_label_set([path]) is None
    labels = LabelSet.from_names({"vessel": 1})
    np.testing.assert_array_equal(read_labels(path, labels, GRID).array, VESSEL)


@pytest.mark.parametrize("values", [[1, 1], None])
def test_read_labels_distinguishes_layers_with_default_names(tmp_path, values):
    path = save_slicer_file(tmp_path / "a.seg.nrrd", [SAC, VESSEL], values)
    labels = infer_label_set([path])
    assert labels.names[1:] == ["Segment_1", "Segment_2"]
    np.testing.assert_array_equal(read_labels(path, labels, GRID).array, np.where(VESSEL, 2, SAC))
    with pytest.raises(CVUNetError, match="segment 'Segment_1'"):
        read_labels(path, LABELS, GRID)
