"""Reading of label files as label maps: plain images, Slicer's .seg.nrrd and DICOM SEG."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Grid, Volume, crop_with_padding, make_box
from cvunet.core.labels import LabelSet, list_label_values
from cvunet.core.parallel import map_with_prefetch
from cvunet.io.images import is_dicom_segmentation, read_label_map, report_read_errors
from cvunet.io.segments import Segment, Segmentation, build_label_set, merge_segments
from cvunet.io.text_header import read_header_fields


def read_labels(
    path: Path,
    labels: LabelSet | None = None,
    grid: Grid | None = None,
    grid_name: str = "the scan",
) -> Volume:
    """Read any label file onto `grid`, or onto its own grid if `grid` is None.

    Segments get the values that `labels` gives their names, and may cover a part of `grid`.
    Plain images keep their values and must cover all of it. `grid_name` appears in errors.
    """
    volume = _read_label_file(path, labels, grid)
    align = _pad_to_grid if is_segment_file(path) else Volume.align_to
    return align(volume, grid, str(path), grid_name) if grid else volume


def read_label_pair(
    reference: Path, prediction: Path, labels: LabelSet | None = None
) -> tuple[Volume, Volume]:
    """Read both files onto one canonical grid: a plain image's, or else one that covers both."""
    paths, names = (reference, prediction), (str(reference), str(prediction))
    if not any(map(is_segment_file, paths)):
        truth, predicted = map_with_prefetch(read_label_map, paths, workers=2)
        truth = truth.to_canonical()
        return truth, predicted.align_to(truth.grid, names[1], names[0])
    ranks = [(is_segment_file(path), is_dicom_segmentation(path)) for path in paths]
    first, second = sorted((0, 1), key=ranks.__getitem__)
    volumes = {first: read_labels(paths[first], labels).to_canonical()}
    grid = volumes[first].grid
    volumes[second] = _read_label_file(paths[second], labels, grid)
    if is_segment_file(paths[first]) and volumes[second].array.any():
        if not volumes[first].array.any():
            grid = volumes[second].to_canonical().grid
        _, box = volumes[second].find_box_on_grid(grid, names[second], names[first])
        start, stop = np.transpose([(side.start, side.stop) for side in box])
        grid = grid.crop(make_box(np.minimum(start, 0), np.maximum(stop, grid.shape)))
    return _pad_to_grid(volumes[0], grid, *names), _pad_to_grid(volumes[1], grid, *names[::-1])


def is_segment_file(path: Path) -> bool:
    """Return whether `path` stores segments, so that its grid may be a crop of its scan's."""
    has_suffix = path.name.lower().endswith((".seg.nrrd", ".seg.nhdr"))
    return has_suffix or is_dicom_segmentation(path) or bool(_list_slicer_segments(path))


def infer_label_set(
    paths: Iterable[Path], preferred: LabelSet | None = None, *, extend: bool = False
) -> LabelSet | None:
    """Return one label set for the segment names in `paths`, as `build_label_set` does."""
    return build_label_set({path: _list_segments(path) for path in paths}, preferred, extend)


def _list_segments(path: Path) -> list[Segment]:
    if not is_dicom_segmentation(path):
        return _list_slicer_segments(path)
    from cvunet.io.dicom.segmentation import read_segmentation

    return list(read_segmentation(path).segments)


def _list_slicer_segments(path: Path) -> list[Segment]:
    with report_read_errors(path):
        fields, segments = read_header_fields(path), []
        matches = (re.fullmatch(r"segment(\d+)_(?:id|name)", key) for key in fields)
        for index in sorted({int(match[1]) for match in matches if match}):
            # Before Slicer 4.11, each segment had its own layer and no LabelValue.
            value = fields.get(f"segment{index}_labelvalue")
            layer = index if value is None else int(fields.get(f"segment{index}_layer", 0))
            segments.append(Segment(fields.get(f"segment{index}_name", ""), int(value or 1), layer))
        return segments


def _read_label_file(path: Path, labels: LabelSet | None, reference_grid: Grid | None) -> Volume:
    """Return the label map on the file's own grid. Only a DICOM SEG needs `reference_grid`."""
    if is_dicom_segmentation(path):
        from cvunet.io.dicom.segmentation import read_segmentation

        return merge_segments(path, read_segmentation(path, reference_grid), labels)
    if not (segments := _list_slicer_segments(path)):
        return read_label_map(path)
    from cvunet.io import itk

    with report_read_errors(path):
        layers, grid = itk.read_layers(path)
        for index, layer in enumerate(layers):
            values = {segment.value for segment in segments if segment.layer == index}
            if unlisted := sorted(set(list_label_values(layer)) - values):
                raise CVUNetError(
                    f"{path} contains the values {unlisted[:10]}, which belong to no segment in "
                    "its header. Save it from Slicer again, or convert it to NIfTI."
                )
        masks = (layers[segment.layer] == segment.value for segment in segments)
        volume = merge_segments(path, Segmentation(segments, masks, grid), labels)
        return _restore_extent(volume, path)


def _restore_extent(volume: Volume, path: Path) -> Volume:
    """Undo Slicer's cropping, if the header records the scan's grid and the voxels are on it."""
    parameters = read_header_fields(path).get("segmentation_conversionparameters", "")
    match = re.search(r"Reference image geometry\|([^|&]*)", parameters)
    # 16 entries of the RAS affine, then the first and last index along x, y and z.
    if match and len(values := np.array(match[1].replace(";", " ").split(), float)) == 22:
        grid = Grid.from_nifti((1, 1, 1), values[:16].reshape(4, 4))
        box = make_box(values[16::2][::-1], values[17::2][::-1] + 1)
        with suppress(CVUNetError):
            return _pad_to_grid(volume, grid.crop(box), "", "")
    return volume


def _pad_to_grid(volume: Volume, grid: Grid, name: str, other: str) -> Volume:
    """Pad or crop `volume` to `grid`, which errors call `other`. Raise if labels would be lost."""
    # Slicer saves an empty segmentation as one voxel at the origin.
    if not volume.array.any():
        return Volume(np.zeros(grid.shape, volume.array.dtype), grid)
    aligned, box = volume.find_box_on_grid(grid, name, other)
    start = -np.array([side.start for side in box])
    array = crop_with_padding(aligned.array, make_box(start, start + grid.shape))
    if outside_count := np.count_nonzero(aligned.array) - np.count_nonzero(array):
        raise CVUNetError(
            f"{name} has {outside_count:,} labeled voxels outside {other}. Check that both belong "
            "to the same case."
        )
    return Volume(array, grid)
