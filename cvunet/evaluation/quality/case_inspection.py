"""Per-case measurements, label checks and projections for the dataset report."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import partial

import numpy as np
from scipy import ndimage

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume, find_slice_axis
from cvunet.core.labels import LabelSet, compute_foreground_mask
from cvunet.core.plans import NAMED_SCHEMES, Normalization
from cvunet.datasets.case_statistics import MAX_POINTS, sample_surrounding_points
from cvunet.datasets.dataset import Case, RawDataset
from cvunet.evaluation.quality.image_quality import assess_quality
from cvunet.io.images import read_scan
from cvunet.io.redaction import strip_directories
from cvunet.morphology import masks
from cvunet.preprocessing.intensity import is_ct_channel, split_tissue_and_air
from cvunet.preprocessing.resampling import resample
from cvunet.preprocessing.restoration import restore_channels
from cvunet.vessels.graph import count_bifurcations

PROJECTION_PIXELS = 300
SIGNATURE_SIZE = 20
TEST_SHIFTS_VOXELS = (1, 2, 3, 5)
# A label is misaligned if a shift raises its contrast by more than this factor.
MAX_SHIFT_GAIN = 1.2
# A minimum projection of a whole head shows only air and bone, so dark vessels use a slab.
DARK_SLAB_MM = 12.0
_HIDDEN_COLUMNS = ("patient", "exclude")


@dataclass
class InspectedCase:
    """The measurements and flags of one case.

    `part` is "training" or "test", and `measures` is keyed by the columns of inspection.csv.
    `projection` is the axial projection in [0, 1] and the class per pixel.
    """

    name: str
    part: str
    excluded: bool
    metadata: Mapping[str, str]
    patient: str
    measures: dict[str, float | None] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    error: str | None = None
    signature: np.ndarray | None = None
    projection: tuple[np.ndarray, np.ndarray] | None = None
    better_shift_voxels: int = 0
    is_thin: bool = False

    @property
    def messages(self) -> list[str]:
        """The read error, if any, followed by the flags."""
        return [self.error, *self.flags] if self.error else self.flags


def inspect_case(case: Case, part: str, dataset: RawDataset) -> InspectedCase:
    """Measure `case`. Errors are recorded in the result, so that the report can list them."""
    metadata = {key: text for key, text in case.metadata.items() if key not in _HIDDEN_COLUMNS}
    result = InspectedCase(case.name, part, case.excluded, metadata, case.patient)
    try:
        _measure_case(result, case, dataset)
    except CVUNetError as error:
        result.error = str(error)
    paths = [*case.images, *filter(None, [case.label])]
    result.error = result.error and strip_directories(result.error, paths)
    result.flags = [strip_directories(flag, paths) for flag in result.flags]
    return result


def _measure_case(result: InspectedCase, case: Case, dataset: RawDataset) -> None:
    """Record the geometry, image quality and label measures of the restored first channel."""
    scan, labels = read_scan(case.images), dataset.labels
    spacing, name = scan.grid.spacing_mm, dataset.channels[0]
    default = Normalization(scheme="ct" if is_ct_channel(name, scan.channels[0]) else "mr")
    normalization = NAMED_SCHEMES.get(name.casefold(), default)
    (channel,) = restore_channels(scan.channels[:1], spacing, [normalization])
    image, slice_axis = Volume(channel, scan.grid), find_slice_axis(spacing)
    # Restoration treats zero-mean noise as a negative offset, which would lower the noise score.
    # The quality scores estimate a negative floor themselves, so a pure upward shift is not used.
    shift = channel[::4, ::4, ::4] - scan.channels[0][::4, ::4, ::4]
    is_shifted_up = np.ptp(shift) < 1e-3 * shift.min()
    in_plane = np.arange(3) != slice_axis
    result.flags += scan.warnings
    result.signature = _compute_signature(image)
    result.measures |= {
        "matrix": int(np.array(channel.shape)[in_plane].max()),
        "slices": channel.shape[slice_axis],
        "in_plane_spacing_mm": round(float(spacing[in_plane].mean()), 4),
        "slice_spacing_mm": round(float(spacing[slice_axis]), 4),
        "tissue_intensity": float(np.median(split_tissue_and_air(channel)[0])),
        **asdict(assess_quality(scan.channels[0] if is_shifted_up else channel, slice_axis)),
    }
    classes = np.zeros(channel.shape, np.uint8)
    if case.label:
        try:
            classes = labels.to_classes(case.read_aligned_label(scan, labels), case.label)
        except CVUNetError as error:
            result.error = str(error)
        else:
            _measure_label(result, image, classes, labels)
    classes *= compute_foreground_mask(classes)
    is_dark = (result.measures.get("contrast") or 0) < 0
    result.projection = _compute_projection(image, classes, is_dark)


def _measure_label(
    result: InspectedCase, image: Volume, classes: np.ndarray, labels: LabelSet
) -> None:
    """Record the label's size, topology and contrast, and whether a shift improves the contrast."""
    mask, channel, spacing = compute_foreground_mask(classes), image.array, image.grid.spacing_mm
    points = masks.find_points(mask)
    if not len(points):
        result.flags.append("The label is empty.")
        return
    centerline, component_ids = masks.extract_centerline(mask)
    present = set(np.unique(masks.get_values_at(classes, points)).tolist())
    if absent := [name for index, name in enumerate(labels.names) if index not in {0, *present}]:
        result.flags.append(f"The label has no {', '.join(absent)}.")
    diameters = masks.measure_diameters_mm(mask, centerline, spacing)
    result.is_thin = masks.is_thin(float(np.median(diameters)), spacing)
    result.measures |= {
        "vessel_volume_ml": len(points) * image.grid.voxel_mm3 / 1000,
        "calibre_mm": float(diameters.mean()),
        "forks": count_bifurcations(Volume(mask, image.grid)),
        "components": int(component_ids.max()),
    }
    points = points[:: len(points) // MAX_POINTS + 1]
    surrounding_points = sample_surrounding_points(points, classes, spacing)
    background = masks.get_values_at(channel, surrounding_points).astype(np.float64)
    if not background.size or not np.ptp(background):
        return

    def compute_contrast(shift: np.ndarray | int) -> float:
        shifted_points = np.clip(points + shift, 0, np.array(channel.shape) - 1)
        mean = masks.get_values_at(channel, shifted_points).mean(dtype=float)
        return float((mean - background.mean()) / background.std())

    result.measures["contrast"] = contrast = compute_contrast(0)
    contrast_by_shift = {
        size: max(np.sign(contrast) * compute_contrast(size * step) for step in masks.FACE_STEPS)
        for size in TEST_SHIFTS_VOXELS
    }
    best_shift = max(contrast_by_shift, key=contrast_by_shift.__getitem__)
    if contrast_by_shift[best_shift] > MAX_SHIFT_GAIN * abs(contrast):
        result.better_shift_voxels = best_shift


def _compute_signature(image: Volume) -> np.ndarray:
    """Return a unit vector of coarse detail for duplicate detection.

    It is robust to intensity scaling, resampling and the stored axis order.
    """
    coarse = image.grid.resize((SIGNATURE_SIZE,) * 3)
    thumbnail = resample(image, coarse, "cubic").array
    detail = (thumbnail - ndimage.uniform_filter(thumbnail, 3)).ravel()
    return detail / (np.linalg.norm(detail) or 1)


def _compute_projection(
    image: Volume, classes: np.ndarray, is_dark: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the axial projection (minimum if `is_dark`, else maximum) and its class overlay."""
    channel, spacing = image.array, image.grid.spacing_mm
    planes = slice(None)
    if is_dark:
        middle = int(np.average(range(len(channel)), weights=np.count_nonzero(classes, (1, 2))))
        radius = int(DARK_SLAB_MM / 2 / spacing[0])
        planes = slice(max(middle - radius, 0), middle + radius + 1)
    gray = (channel[planes].min(axis=0) if is_dark else channel.max(axis=0)).astype(np.float32)
    low, high = np.percentile(gray, [1, 99.8])
    extent = image.grid.extent_mm[1:]
    zoom = PROJECTION_PIXELS * extent / extent.max() / gray.shape
    resize = partial(ndimage.zoom, zoom=zoom, grid_mode=True, mode="nearest")
    gray = resize((gray - low) / ((high - low) or 1), order=1)
    # Dilate before downsampling, so that thin labels remain visible.
    size = np.maximum(1 // zoom, 1).astype(int)
    overlay = ndimage.maximum_filter(classes[planes].max(axis=0), size)
    return np.clip(gray, 0, 1).astype(np.float16), resize(overlay, order=0)
