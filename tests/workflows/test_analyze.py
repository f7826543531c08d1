import shutil
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from dicom_files import write_classic_series
from helpers import make_tube_case, reorient_volume
from tubes import make_tubes

import cvunet
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume
from cvunet.io.findings import DetectionResult, Finding
from cvunet.io.images import write_volume
from cvunet.io.tables import read_table

CASE = "=<b>tree & é"
BIFURCATION_MM = np.array([40.0, -20, 10])
ENDPOINTS_MM = BIFURCATION_MM + np.array([[-30, 0, 0], [20, 15, 0], [20, -15, 0]])


@pytest.fixture
def vessel_mask():
    """Write a 30 mm trunk (label 1) with two 25 mm branches (label 2) on an oblique grid."""
    mask = make_tubes(
        zip([BIFURCATION_MM] * 3, ENDPOINTS_MM, (2.2, 1.6, 1.6), strict=True),
        (0.8, 0.5, 0.5),
        seed=1,
    )
    points = np.argwhere(mask.array)
    mask.array[tuple(points.T)] += mask.grid.to_world_mm(points)[:, 0] > BIFURCATION_MM[0]
    scan = (
        100 + 300 * (mask.array > 0) + np.random.default_rng(0).integers(20, size=mask.grid.shape)
    )
    write_volume(Path(f"scans/{CASE}_0000.nii.gz"), Volume(scan.astype(np.int16), mask.grid))
    write_volume(
        Path(f"masks/{CASE}.nii.gz"), reorient_volume(mask, (2, 0, 1), (True, False, True))
    )
    return mask


def test_analyze_writes_tables_graph_and_surface_in_world_coordinates(vessel_mask):
    Path(f"masks/{CASE}.warnings.txt").write_text("Check <this>.\n")
    (returned,) = cvunet.analyze("scans", "masks", "out")
    (row,) = read_table(Path("out/vessels.csv"))
    assert Path("out/vessels.csv").read_text("utf-8").splitlines()[1].startswith("'=")
    assert (row["case"], row["bifurcations"], row["components"]) == (CASE, "1", "1")
    assert float(row["volume_mm3"]) == pytest.approx(
        np.count_nonzero(vessel_mask.array) * 0.2, rel=1e-4
    )
    assert float(row["total_length_mm"]) == returned["total_length_mm"] == pytest.approx(80, 0.03)
    assert float(row["mean_radius_mm"]) == pytest.approx((30 * 2.2 + 50 * 1.6) / 80, rel=0.05)
    assert row["warnings"] == "Check <this>."
    by_label = read_table(Path("out/vessels_by_label.csv"))
    assert [float(label_row["total_length_mm"]) for label_row in by_label] == pytest.approx(
        [30, 50], abs=2
    )
    branches = read_table(Path(f"out/{CASE}.branches.csv"), key="branch")
    assert [each["label"] for each in branches] == ["1", "2", "2"]

    graph = nx.read_graphml(f"out/{CASE}.graphml")
    positions = {node: [data[axis] for axis in "xyz"] for node, data in graph.nodes(data=True)}
    distances = np.linalg.norm(
        np.array([*positions.values()])[:, None] - [BIFURCATION_MM, *ENDPOINTS_MM], axis=2
    )
    assert distances.min(axis=0) == pytest.approx(0, abs=1.2)
    for *_, edge in graph.edges(data=True):
        points = np.array(edge["points_mm"].split(), float).reshape(-1, 3)
        assert len(points) == len(edge["radii_mm"].split())
        assert points[0] == pytest.approx(positions[str(edge["from_node"])], abs=0.01)

    header, _, body = Path(f"out/{CASE}.ply").read_bytes().partition(b"end_header\n")
    count = int(header.split(b"element vertex ")[1].split()[0])
    vertices = np.frombuffer(body, "<f4", 3 * count).reshape(-1, 3)
    assert b"SPACE=LPS" in header
    assert vertices.min(axis=0) == pytest.approx([7.8, -36.6, 7.8], abs=0.5)
    page = Path(f"out/{CASE}.html").read_text("utf-8")
    assert "&lt;b&gt;tree" in page
    assert "<this>" not in page


def test_analyze_reports_invalid_cases_and_measures_the_rest(vessel_mask):
    for case in ("empty", "moved", "unmasked"):
        shutil.copy(f"scans/{CASE}_0000.nii.gz", f"scans/{case}.nii.gz")
    write_volume(Path("masks/empty.nii.gz"), Volume(0 * vessel_mask.array, vessel_mask.grid))
    write_volume(Path("masks/moved.nii.gz"), vessel_mask.crop(np.s_[1:20, 0:20, 0:20]))
    with pytest.raises(CVUNetError, match=r"(?s)unmasked.* has no mask.*moved.* has size"):
        cvunet.analyze("scans", "masks", "out")
    measured, empty = read_table(Path("out/vessels.csv"))
    assert measured["case"] == CASE
    assert (empty["total_length_mm"], empty["mean_radius_mm"]) == ("0.0", "")
    assert "The mask is empty" in Path("out/empty.html").read_text("utf-8")


def test_analyze_excludes_ignore_label_and_accepts_channel_suffix(vessel_mask):
    shutil.copytree("masks", "Own/labelsTr")
    Path(f"Own/labelsTr/{CASE}.nii.gz").rename(f"Own/labelsTr/{CASE}_0000.nii.gz")
    labels = '{"background": 0, "vessel": 1, "ignore": 2}'
    Path("Own/dataset.json").write_text(f'{{"channel_names": {{"0": "MR"}}, "labels": {labels}}}')
    (row,) = cvunet.analyze("scans", "Own/labelsTr", "out")
    assert (row["bifurcations"], row["total_length_mm"]) == (0, pytest.approx(30, abs=1.5))


def test_vessel_page_renders_and_rotates_without_network_requests(vessel_mask):
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    DetectionResult(findings=[Finding(center_lps_mm=tuple(BIFURCATION_MM))]).save(
        Path(f"findings/{CASE}.findings.json")
    )
    Path(f"findings/{CASE}.html").write_text("The findings' own page")
    with pytest.raises(CVUNetError, match="would be replaced"):
        cvunet.analyze("scans", "masks", "findings")
    cvunet.analyze("scans", "masks", "out", findings="findings")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        page, requests, errors = browser.new_context(offline=True).new_page(), [], []
        page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(Path(f"out/{CASE}.html").resolve().as_uri())
        scene = page.wait_for_selector("#scene[data-ready]", timeout=120_000)
        vessels, box = scene.evaluate("scene => scene.data")
        assert (min(vessels["intensity"]), max(vessels["intensity"])) == pytest.approx(
            (1.6, 2.2), 0.12
        )
        assert (min(vessels["x"]), min(box["x"]), max(box["x"])) == pytest.approx(
            (7.8, 32, 48), abs=0.5
        )
        before = find_colored_pixels(scene.screenshot())
        bounds = scene.bounding_box()
        page.mouse.move(bounds["x"] + 300, bounds["y"] + 300)
        page.mouse.down()
        page.mouse.move(bounds["x"] + 500, bounds["y"] + 350, steps=3)
        page.mouse.up()
        after = find_colored_pixels(scene.screenshot())
        assert min(before.sum(), after.sum(), (before ^ after).sum()) > 2000
        assert page.title() == f"{CASE}: vessels"
    assert set(requests) - {"data", "blob"} == {"file"}
    assert not errors


def find_colored_pixels(screenshot):
    """Return the mask of saturated pixels in the PNG `screenshot`, excluding the color bar."""
    from io import BytesIO

    from matplotlib.image import imread

    return np.ptp(imread(BytesIO(screenshot))[:, :-200, :3], axis=2) > 0.3


def test_vessel_page_of_real_mask_is_under_10_mb(shared_data):
    (row,) = cvunet.analyze(None, shared_data / "vessel_masks" / "Subject0002-MRA.nii.gz", "out")
    assert Path("out/Subject0002-MRA.html").stat().st_size < 10e6
    tubes_volume = np.pi * row["mean_radius_mm"] ** 2 * row["total_length_mm"]
    assert 0.6 < tubes_volume / row["volume_mm3"] < 1.1


def test_unmatched_series_keeps_earlier_results():
    image = make_tube_case(0)[0]
    write_classic_series(Path("study"), Volume(image, Grid.from_spacing(image.shape, (1, 1, 1))))
    predictor = cvunet.Predictor()
    cvunet.predict_folder(predictor, "study", "masks")
    cvunet.analyze("study", "masks", "out")
    table = Path("out/vessels.csv").read_bytes()
    with pytest.raises(CVUNetError, match="no series matches '99'"):
        cvunet.analyze("study", "masks", "out", series=99)
    assert Path("out/vessels.csv").read_bytes() == table
    with pytest.raises(CVUNetError, match="no series matches '99'"):
        cvunet.predict_folder(predictor, "study", "masks", series=99)
    assert cvunet.predict_folder(predictor, "study", "masks", continue_prediction=True).skipped
