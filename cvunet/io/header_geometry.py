"""Rules for headers whose geometry is missing, not in mm, or given by two transforms.

Warnings contain no path, because they are copied into output files.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cvunet.core.errors import CVUNetError

NO_ORIENTATION_WARNING = "The header has no orientation, so left and right may be swapped."
_MILLIMETERS_PER_UNIT = {
    **dict.fromkeys(("", "?", "???", "mm", "millimeter"), 1.0),
    **dict.fromkeys(("cm", "centimeter"), 10.0),
    **dict.fromkeys(("m", "meter"), 1000.0),
    **dict.fromkeys(("um", "\u03bcm", "\\u00b5m", "micron", "micrometer"), 1e-3),
    **dict.fromkeys(("nm", "nanometer"), 1e-6),
}
# Relative to an axis's length. A float32 quaternion near 180 degrees has an error of up to 1e-3.
_AXIS_TOLERANCE = 5e-3
# A transform that rotates an axis by 60 degrees or scales it by this factor is not a registration.
_MIN_REGISTRATION_COSINE, _MAX_REGISTRATION_SCALE = 0.5, 1.8


def make_spacing_error(path: Path, cause: str) -> CVUNetError:
    """Return the error for a file without a valid voxel spacing. `cause` describes its header."""
    return CVUNetError(
        f"{path} has no voxel spacing ({cause}), so no length in mm can be computed. Convert it "
        "from the original scan again, or write the spacing into its header."
    )


def check_spacing(path: Path, spacing: np.ndarray, field: str) -> None:
    """Raise `CVUNetError` unless `spacing`, from the header's `field`, is finite and nonzero."""
    if len(spacing) < 3 or not (np.isfinite(spacing).all() and np.all(spacing)):
        values = " ".join(f"{value:g}" for value in spacing)
        raise make_spacing_error(path, f"{field} is {values or 'missing'}")


def get_unit_mm(path: Path, unit: str) -> float:
    """Return the length of `unit` in mm. A header that names no unit is in mm."""
    key = unit.strip().casefold().replace("metre", "meter").removesuffix("s")
    if key not in _MILLIMETERS_PER_UNIT:
        raise make_spacing_error(path, f"its unit is '{unit}', not m, cm, mm, um or nm")
    return _MILLIMETERS_PER_UNIT[key]


def select_nifti_affine(
    path: Path, header: Any, pixdim: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None, list[str]]:
    """Return the affine for measurements, the affine to a second space or None, and warnings.

    Transforms with different codes map to different spaces. The one with the lower code is closer
    to scanner space, which has the patient's true size. `pixdim` is the spacing as stored. Raise
    `CVUNetError` if the qform, the sform and `pixdim` conflict.
    """
    qform_code, sform_code = int(header["qform_code"]), int(header["sform_code"])
    sform, qform = header.get_sform(), None
    has_pixdim = np.isfinite(pixdim).all() and pixdim.all()
    if qform_code and has_pixdim:
        with suppress(ValueError):  # the quaternion is not a rotation
            qform = matrix if np.isfinite(matrix := header.get_qform()).all() else None
    if not (sform_code and np.isfinite(sform).all() and np.linalg.det(sform)):
        check_spacing(path, pixdim, "pixdim")
        if qform is not None:
            return qform, None, []
        if qform_code or sform_code:
            raise CVUNetError(f"{path} has no valid qform or sform. Export it again.")
        return header.get_base_affine(), None, [NO_ORIENTATION_WARNING]
    spacing = np.linalg.norm(sform[:3, :3], axis=0)
    axes = sform[:3, :3] / spacing
    # A qform cannot represent the shear of a gantry tilt.
    tolerance = _AXIS_TOLERANCE + 2 * np.abs(axes.T @ axes - np.eye(3)).max()
    scales = spacing / pixdim if has_pixdim else np.ones(3)
    sizes = f"voxel size {_format_vector(pixdim)} versus {_format_vector(spacing)}"
    if qform is None:
        # Writers that set only the sform leave pixdim at 1.
        if np.abs(scales - 1).max() > tolerance and (pixdim != 1).any():
            raise CVUNetError(
                f"{path} has a pixdim and an sform that conflict: {sizes}. Convert it from the "
                "original scan again, or correct the wrong one in its header."
            )
        return sform, None, []
    shift = np.linalg.norm(qform[:3, 3] - sform[:3, 3])
    axis_errors = np.linalg.norm(qform[:3, :3] - sform[:3, :3], axis=0) / spacing
    if shift <= spacing.min() / 2 and axis_errors.max() <= tolerance:
        return sform, None, []
    cosines = (axes * qform[:3, :3] / pixdim).sum(axis=0)
    is_registration = (
        qform_code != sform_code
        and cosines.min() > _MIN_REGISTRATION_COSINE
        and max(scales.max(), 1 / scales.min()) < _MAX_REGISTRATION_SCALE
    )
    if not is_registration:
        raise CVUNetError(
            f"{path} has a qform and an sform that conflict: origins {shift:.3g} apart, axes up to "
            f"{np.degrees(np.arccos(cosines.min().clip(-1, 1))):.0f} degrees apart, {sizes}. "
            "Convert it from the original scan again, or keep the correct one with `fslorient "
            "-copyqform2sform` or `-copysform2qform`, or nibabel's set_sform and set_qform."
        )
    used, unused = ("qform", "sform") if qform_code < sform_code else ("sform", "qform")
    warning = (
        f"The {unused} maps to another space ({header.get_value_label(f'{unused}_code')}). "
        f"Positions and sizes follow the {used} ({header.get_value_label(f'{used}_code')})."
    )
    return (qform, sform, [warning]) if used == "qform" else (sform, qform, [warning])


def _format_vector(values: np.ndarray) -> str:
    return " x ".join(f"{value:.4g}" for value in values)
