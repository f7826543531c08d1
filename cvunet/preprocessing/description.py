"""A textual description of the preprocessing, for users of an exported network."""

from cvunet.core.console import format_size_xyz
from cvunet.core.plans import Normalization, Preprocessing
from cvunet.preprocessing import bias_field
from cvunet.preprocessing.intensity import TISSUE_THRESHOLD


def describe_preprocessing(settings: Preprocessing) -> list[str]:
    """Return one sentence per preprocessing step of `settings`, in order."""
    steps = ["Permute and flip the axes until z, y and x point superior, posterior and left."]
    if any(channel.scheme != "none" for channel in settings.normalization):
        steps.append("Remove any offset: MR's air and padding are 0, and CT is in HU.")
    if settings.filters:
        names = ", ".join(step.name for step in settings.filters)
        steps.append(f"Filter each slice across axis {settings.slice_axis}: {names}.")
    if settings.crop_voxels:
        size = format_size_xyz(settings.crop_voxels)
        steps.append(f"Crop to {size} voxels of the target spacing around the tissue's centroid.")
    elif settings.skip_air:
        steps.append("Crop away the empty air, which is background.")
    steps.append(
        f"Resample cubically to {format_size_xyz(settings.spacing_mm)} mm (x, y, z), except along "
        f"axes that are within {settings.spacing_tolerance:.0%} of that spacing."
    )
    for index, normalization in enumerate(settings.normalization):
        steps.append(f"Channel {index}: {_describe_normalization(normalization)}.")
    steps.append("Pad with zeros. Earlier steps: cvunet.Predictor(MODEL).prepare(SCAN).inputs[0].")
    return steps


def _describe_normalization(settings: Normalization) -> str:
    if settings.scheme == "levelled":
        return (
            "subtract the 0.5th percentile if it is negative, divide by the tissue's local signal "
            f"(a Gaussian mean of σ {bias_field.SIGMA_MM:g} mm without air, fat and blood), "
            f"clip to 0–{bias_field.MAX_RATIO:g}, and subtract 1"
        )
    if settings.scheme == "mr":
        low, high = settings.tissue_share
        return (
            f"z-score without padding, with tissue (above {TISSUE_THRESHOLD:.0%} of the typical "
            f"signal, clipped at its 99.5th percentile) weighted to {low:.0%}–{high:.0%} of it"
        )
    if settings.scheme == "rescale_to_0_1":
        return "rescale the scan's minimum and maximum to 0 and 1"
    if settings.scheme == "zscore":
        return "z-score over the whole scan"
    clipping = "clip to {:g}–{:g}, ".format(*settings.window) if settings.window else ""
    return f"{clipping}subtract {settings.mean:g} and divide by {settings.std:g}"
