import gzip
import os
import pickle
import shutil
import sys
import threading

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import write_classic_series
from helpers import AXIS_ORDERS, make_oblique_grid, read_mask, reorient_volume, save_array
from scipy import ndimage

import cvunet
from cvunet.cli.prediction import run_predict
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.core.paths import BUNDLED_MODEL
from cvunet.evaluation.metrics import compute_dice
from cvunet.io.images import read_volume, write_volume
from cvunet.io.itk import to_image
from cvunet.io.probabilities import read_probabilities
from cvunet.preprocessing.resampling import resample, resample_classes
from cvunet.workflows.prediction_files import PredictionFiles


@pytest.fixture(scope="module")
def predictor(trained_model):
    return cvunet.Predictor(trained_model, device="cpu", float32=True)


@pytest.fixture
def scan(small_dataset):
    return read_volume(small_dataset / "imagesTs" / "phantom_004_0000.nii.gz")


@pytest.fixture
def reference(small_dataset):
    return read_volume(small_dataset / "labelsTs" / "phantom_004.nii.gz")


def test_mask_is_invariant_to_axis_order(predictor, scan, tmp_path):
    oblique = Volume(scan.array, make_oblique_grid(scan.grid.shape, (0.8,) * 3))
    expected = Volume(predictor.predict(to_image(scan)).label_map.array, oblique.grid)
    assert expected.array.any()
    for index, order in enumerate(AXIS_ORDERS):
        write_volume(tmp_path / "in" / f"{index}.nii", reorient_volume(oblique, *order))
    cvunet.predict_folder(predictor, "in", "out")
    for index, order in enumerate(AXIS_ORDERS):
        source, mask = nib.load(f"in/{index}.nii"), nib.load(f"out/{index}.nii.gz")
        np.testing.assert_array_equal(mask.affine, source.affine)
        np.testing.assert_array_equal(
            np.asarray(mask.dataobj).T, reorient_volume(expected, *order).array
        )


def test_predict_uses_simpleitk_images_and_prints_nothing(predictor, scan, capfd):
    image = to_image(reorient_volume(scan, *AXIS_ORDERS[21]))
    prediction = predictor.predict(image, probabilities=True)
    assert prediction.mask.IsSameImageGeometryAs(image)
    np.testing.assert_array_equal(
        prediction.probabilities.argmax(axis=0), sitk.GetArrayFromImage(prediction.mask)
    )
    np.testing.assert_allclose(prediction.probabilities.sum(axis=0), 1, atol=1e-5)
    assert (prediction.warnings, capfd.readouterr()) == ([], ("", ""))


def test_distant_spacing_is_resampled_with_warning(predictor, scan, reference):
    grid = scan.grid.resize((50, 100, 92))
    prediction = predictor.predict(to_image(resample(scan, grid, "cubic")))
    assert compute_dice(resample_classes(reference, grid) > 0, prediction.label_map.array > 0) > 0.6
    assert "far from the training" in prediction.warnings[0]


def test_mask_is_stable_under_scaling_and_padding(predictor, scan, tmp_path):
    expected = predictor.predict(to_image(scan)).label_map.array > 0
    scaled = predictor.predict(to_image(Volume(scan.array * 0.0137, scan.grid))).label_map.array
    assert compute_dice(expected, scaled > 0) > 0.995
    padded = predictor.predict(
        save_array(tmp_path / "a.nii", np.pad(scan.array, 40), (0.8,) * 3)
    ).label_map.array
    assert compute_dice(np.pad(expected, 40), padded > 0) > 0.85


def test_tta_changes_probabilities_and_preserves_dice(trained_model, predictor, scan, reference):
    mirrored = cvunet.Predictor(trained_model, tta=True, float32=True).predict(
        to_image(scan), probabilities=True
    )
    assert not np.allclose(
        mirrored.probabilities,
        predictor.predict(to_image(scan), probabilities=True).probabilities,
        atol=0.01,
    )
    assert compute_dice(reference.array > 0, mirrored.label_map.array > 0) > 0.7


def test_finished_folds_are_averaged(small_dataset, scan):
    for fold in (0, 2):
        model = cvunet.train("Small", "3d_fast", fold, plans="tiny", epochs=1, seed=fold)
    first, second, both = (
        cvunet.Predictor(model, folds=folds)
        .predict(to_image(scan), probabilities=True)
        .probabilities
        for folds in ([0], [2], None)
    )
    assert not np.allclose(first, second, atol=1e-4)
    np.testing.assert_allclose(both, (first + second) / 2, atol=1e-6)
    with pytest.raises(CVUNetError, match=r"fold 1.*0, 2"):
        cvunet.Predictor(model, folds=[1])


def test_copied_model_predicts_and_failed_case_does_not_stop_batch(
    small_dataset, trained_model, tmp_path, capsys
):
    shutil.copytree(trained_model, "copy")
    shutil.move(small_dataset / "imagesTs", "scans")
    for kind in ("raw", "preprocessed"):
        shutil.rmtree(kind)
    (tmp_path / "scans" / "phantom_005_0000.nii.gz").write_text("broken")
    shutil.copy("scans/phantom_004_0000.nii.gz", "scans/two_0000.nii.gz")
    shutil.copy("scans/phantom_004_0000.nii.gz", "scans/two_0001.nii.gz")
    assert run_predict(["-i", "scans", "-o", "out", "-m", "copy", "--save_probabilities"]) == 1
    errors = capsys.readouterr().err
    assert "phantom_005_0000.nii.gz cannot be read" in errors
    assert "2 channel(s) given" in errors
    assert sorted(path.name for path in (tmp_path / "out").glob("*.gz")) == [
        "phantom_004.nii.gz",
        "phantom_006.nii.gz",
    ]
    probabilities, _ = read_probabilities(tmp_path / "out" / "phantom_006.npz")
    assert (
        compute_dice(probabilities[1] > 0.5, read_mask(tmp_path / "out" / "phantom_006.nii.gz") > 0)
        > 0.995
    )


def test_parts_partition_cases_and_rerun_skips_them(predictor, small_dataset):
    parts = [
        cvunet.predict_folder(
            predictor, small_dataset / "imagesTs", "out", num_parts=2, part_id=part
        ).written
        for part in (0, 1)
    ]
    assert parts == [["phantom_004", "phantom_006"], ["phantom_005"]]
    rerun = cvunet.predict_folder(
        predictor, small_dataset / "imagesTs", "out", continue_prediction=True
    )
    assert (rerun.written, len(rerun.skipped)) == ([], 3)


def test_scans_and_labels_are_never_overwritten(predictor, small_dataset, scan, tmp_path):
    write_volume(tmp_path / "scans" / "a.nii.gz", scan)
    with pytest.raises(CVUNetError, match="is an input"):
        cvunet.predict_folder(predictor, "scans", "scans")
    with pytest.raises(CVUNetError, match="raw dataset"):
        cvunet.predict_folder(predictor, small_dataset / "imagesTs", small_dataset / "labelsTs")


def test_damaged_or_newer_model_is_rejected(trained_model, tmp_path):
    model = shutil.copytree(trained_model, tmp_path / "copy")
    (model / "fold_0" / "checkpoint_best.safetensors").write_bytes(b"\x80\x04pickle")
    with pytest.raises(CVUNetError, match="damaged"):
        cvunet.Predictor(model)
    (model / "model.json").write_text('{"format_version": 2}')
    with pytest.raises(CVUNetError, match="Upgrade cvunet"):
        cvunet.Predictor(model)


def make_nifti_variants(array, affine):
    """Return one scan in the NIfTI encodings of different tools, by file name."""
    qform_only, sform_only, meters = (nib.Nifti1Image(array, None) for _ in range(3))
    qform_only.set_qform(affine, 1)
    sform_only.set_sform(affine + 1e-3 * np.eye(4, k=1), 2)
    meters.set_sform(np.diag([1e-3, 1e-3, 1e-3, 1]) @ affine, 1)
    meters.header.set_xyzt_units("meter")
    scaled = nib.Nifti1Image((4 * array + 20).astype(np.int32), affine, dtype=np.int32)
    scaled.header.set_slope_inter(0.25, -5)
    big_endian = nib.Nifti1Header(endianness=">")
    big_endian.set_data_dtype(array.dtype)
    return {
        "qform.nii": qform_only,
        "sheared sform.nii": sform_only,
        "mètres.NII": meters,
        "scaled.v1.2.NII.GZ": scaled,
        "two.Nii.Gz": nib.Nifti2Image(array, affine),
        "big-endian.nii": nib.Nifti1Image(array, affine, big_endian),
        "trailing.nii.gz": nib.Nifti1Image(array[..., None], affine),
    }


def test_nifti_variants_give_same_mask(predictor, scan, tmp_path):
    clean = Volume(
        np.rint(scan.array).astype(np.int16), make_oblique_grid(scan.grid.shape, (0.8,) * 3)
    )
    expected = predictor.predict(to_image(clean)).label_map
    variants = make_nifti_variants(clean.array.T, clean.grid.to_nifti_affine())
    (tmp_path / "in").mkdir()
    for name, image in variants.items():
        encode = gzip.compress if name.lower().endswith(".gz") else bytes
        (tmp_path / "in" / name).write_bytes(encode(image.to_bytes()))
    written = cvunet.predict_folder(predictor, "in", "out").written
    assert len(written) == len(variants)
    assert {"scaled.v1.2", "mètres", "sheared sform"} < set(written)
    for case in written:
        mask = read_volume(tmp_path / "out" / f"{case}.nii.gz").align_to(expected.grid)
        assert compute_dice(mask.array > 0, expected.array > 0) > 0.999
    assert sitk.ReadImage("out/two.nii.gz").GetSize() == clean.grid.shape[::-1]


@pytest.mark.parametrize("factor", [1e-6, 1e7])
def test_extreme_intensity_scale_changes_neither_mask_nor_warnings(predictor, scan, factor):
    expected, scaled = (
        predictor.predict(to_image(Volume(scan.array * scale, scan.grid)))
        for scale in (1.0, factor)
    )
    assert compute_dice(expected.label_map.array > 0, scaled.label_map.array > 0) > 0.999
    assert expected.warnings == scaled.warnings == []


def test_other_contrast_or_modality_produces_warning(predictor, scan, tmp_path):
    dark = cvunet.make_phantom_dataset("Dark", 1, black_blood=True)
    head = ndimage.binary_fill_holes(ndimage.gaussian_filter(scan.array, 1) > scan.array.mean())
    arrays_by_warning = {
        "contrast": read_volume(dark / "imagesTr" / "phantom_000_0000.nii.gz").array,
        "inverted": scan.array.max() - scan.array,
        "looks like CT": np.where(head, 100 * scan.array / scan.array.max(), -1000),
    }
    for cause, array in arrays_by_warning.items():
        cvunet.predict_folder(
            predictor, save_array(tmp_path / "a.nii", array, (0.8,) * 3), "out", overwrite=True
        )
        assert cause in (tmp_path / "out" / "a.warnings.txt").read_text()
    cvunet.postprocess("out", "cleaned", recipe="paper")
    assert "looks like CT" in (tmp_path / "cleaned" / "a.warnings.txt").read_text()


class DirectoryMaker:
    """An object whose unpickling creates the directory `executed`."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_loading_model_never_unpickles(tmp_path):
    model, payload = (
        shutil.copytree(BUNDLED_MODEL, tmp_path / "model"),
        pickle.dumps(DirectoryMaker()),
    )
    for name in ("fold_all/checkpoint_final.pth", "plans.pkl"):
        (model / name).write_bytes(payload)
    cvunet.Predictor(model)
    (model / "fold_all" / "checkpoint_final.safetensors").write_bytes(payload)
    with pytest.raises(CVUNetError, match="damaged"):
        cvunet.Predictor(model)
    (model / "model.json").unlink()
    with pytest.raises(CVUNetError, match=r"has no model\.json.*cvunet_train"):
        cvunet.Predictor(model)
    assert not (tmp_path / "executed").exists()


def test_missing_highdicom_is_reported_before_any_output(scan, tmp_path, monkeypatch):
    write_classic_series(tmp_path / "series", Volume(np.rint(scan.array).clip(0), scan.grid))
    monkeypatch.delitem(sys.modules, "cvunet.io.dicom.results", raising=False)
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(CVUNetError, match=r"needs highdicom.*pip install"):
        cvunet.predict_folder(cvunet.Predictor(lazy=True), "series", "out", dicom=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cutoff": 0.5}, "cutoff=0.5 does not apply"), ({"step_size": 1.5}, "step_size .* got 1.5")],
)
def test_invalid_option_is_named_with_its_value(options, message):
    with pytest.raises(CVUNetError, match=message):
        cvunet.Predictor(**options)


def test_predict_folder_overlaps_writing_and_computation(small_dataset, trained_model, monkeypatch):
    predictor, second_started, computed = cvunet.Predictor(trained_model), threading.Event(), []
    segment, write = predictor.segment, PredictionFiles.write

    def count_segmentations(*arguments, **options):
        computed.append(True)
        if len(computed) == 2:
            second_started.set()
        return segment(*arguments, **options)

    def write_after_second_starts(*arguments):
        assert second_started.wait(30)
        write(*arguments)

    monkeypatch.setattr(predictor, "segment", count_segmentations)
    monkeypatch.setattr(PredictionFiles, "write", write_after_second_starts)
    assert len(cvunet.predict_folder(predictor, small_dataset / "imagesTs", "masks").written) == 3
