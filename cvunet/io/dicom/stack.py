"""Reading of the source series of a DICOM file or directory as one volume on a regular grid."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cvunet.core.errors import CVUNetError
from cvunet.io.dicom.completeness import check_completeness
from cvunet.io.dicom.frames import HeaderError
from cvunet.io.dicom.layout import SliceLayout, compute_layout
from cvunet.io.dicom.pixels import read_pixels
from cvunet.io.dicom.series import read_series, select_series

AIR_HU = -1000
# The median of a CT scan lies between air and soft tissue.
CT_MEDIAN_RANGE_HU = (-1100, 300)


@dataclass(frozen=True, eq=False)
class Stack(SliceLayout):
    """The `ImageReader` for DICOM. `title` describes the series without patient identifiers."""

    location: Path
    title: str
    warnings: Sequence[str]

    @classmethod
    def open(cls, location: Path, requested_series: str | None = None) -> "Stack":
        """Select a series under `location` and validate its headers, without reading pixel data.

        `requested_series` is as in `select_series`. Raise `CVUNetError` unless the series is one
        complete volume.
        """
        all_series, other_paths = read_series(location)
        series = select_series(location, all_series, requested_series)
        try:
            layout = compute_layout(series.frames, series.has_complete_numbering)
            warnings = check_completeness(series, layout, all_series, other_paths)
        except CVUNetError as error:
            raise CVUNetError(f"{location}, {series}: {error}") from None
        if layout.plane_coordinates is not None:
            warnings.append(
                f"The slice spacing varies, so the scan was resampled to {layout.grid.shape[0]} "
                f"slices {layout.grid.spacing_mm[0]:.3g} mm apart. Results are on that grid."
            )
        if not series.first.is_magnitude:
            warnings.append("The series has phase, real or imaginary images, not magnitudes.")
        volumes = (other for other in all_series if other.is_volume and not other.is_projection)
        study_uids = {volume.header.study_uid for volume in volumes}
        if requested_series is None and len(study_uids) > 1:
            warnings.append(
                f"The case has volumes of {len(study_uids)} studies, and only {series} was read. "
                "Give each study its own directory."
            )
        if series.header.identifiers.is_found_in(location.absolute().name):
            warnings.append(
                "The case name contains the patient's name, ID or birth date from the DICOM "
                "header, and outputs are named after it. Rename the input before sharing them."
            )
        return cls(**vars(layout), location=location, title=str(series), warnings=warnings)

    @property
    def frame_indices_by_path(self) -> dict[Path, list[int]]:
        """The indices into `frames` of each file's frames."""
        indices = defaultdict(list)
        for index, frame in enumerate(self.frames):
            indices[frame.header.path].append(index)
        return indices

    def read_array(self) -> np.ndarray:
        """Return the voxels on `grid`, interpolated linearly if the slice spacing varies."""
        # In CT, MONOCHROME1 may apply only to the display, with the values in Hounsfield units.
        is_ct, (low, high) = self.frames[0].modality == "CT", CT_MEDIAN_RANGE_HU
        slices = self._read_slices(invert=not is_ct)
        if is_ct and not low <= np.median(slices[:, ::4, ::4]) <= high:
            slices = self._read_slices(invert=True)
        if self.plane_coordinates is None:
            return slices
        array = np.empty(self.grid.shape, np.float32)
        indices = np.interp(range(len(array)), self.plane_coordinates, range(len(slices)))
        for plane, index in zip(array, indices.tolist(), strict=True):
            lower = min(int(index), len(slices) - 2)
            plane[:] = (lower + 1 - index) * slices[lower] + (index - lower) * slices[lower + 1]
        return array

    def _read_slices(self, *, invert: bool) -> np.ndarray:
        """Return the rescaled frames with padding replaced. With `invert`, undo MONOCHROME1."""
        is_rescaled = any(frame.rescale != (1, 0) for frame in self.frames)
        shape = (len(self.frames), *self.grid.shape[1:])
        array = np.empty(shape, np.float32 if is_rescaled else np.uint8)
        padding = np.zeros(shape, bool)
        for path, indices in self.frame_indices_by_path.items():
            try:
                pixels = read_pixels(path)
            except HeaderError as error:
                name = self.frames[indices[0]].name
                raise CVUNetError(f"{self.location}, {self.title}: {name} {error}") from None
            array = array.astype(np.result_type(array, pixels.array), copy=False)
            for index in indices:
                frame = self.frames[index]
                array[index] = pixels.array[frame.index or 0]
                if invert and pixels.inversion_sum is not None:
                    array[index] = pixels.inversion_sum - array[index]
                if is_rescaled:
                    array[index] = array[index] * frame.rescale[0] + frame.rescale[1]
                if (mask := pixels.find_padding(frame.index or 0)) is not None:
                    padding[index] = mask
        if padding.any():
            is_hounsfield = self.frames[0].modality == "CT" and array.dtype.kind != "u"
            array[padding] = array.min(where=~padding, initial=AIR_HU if is_hounsfield else 0)
        return array
