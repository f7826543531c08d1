"""Summary statistics of the training cases, which are the only input of planning."""

from typing import Literal

import numpy as np

from cvunet.core.console import format_size_xyz
from cvunet.core.labels import LabelSet
from cvunet.core.storage import FrozenModel, VersionedModel

Contrast = Literal["bright", "dark", "faint"]
PERCENTILES = (0.5, 10, 50, 90, 99.5)


class DistributionSummary(FrozenModel):
    """The mean, the standard deviation and the percentiles of `PERCENTILES`."""

    mean: float
    std: float
    p0_5: float
    p10: float
    median: float
    p90: float
    p99_5: float

    @classmethod
    def from_values(cls, values: np.ndarray) -> "DistributionSummary | None":
        """Summarize `values` to five significant digits, or return None if there are none."""
        if not values.size:
            return None
        values = values.astype(np.float64)
        statistics = [values.mean(), values.std(), *np.percentile(values, PERCENTILES)]
        fields = zip(cls.model_fields, statistics, strict=True)
        return cls(**{key: float(f"{value:.5g}") for key, value in fields})


class RidgeContrastRange(FrozenModel):
    """The minimum `brightness` and the range of `balance` over the cases' `RidgeContrast`."""

    least_brightness: float
    balance: tuple[float, float]


class ChannelFingerprint(FrozenModel):
    """Intensity statistics of a channel. `spots` is None for CT, whose scale is absolute."""

    name: str
    is_ct: bool
    contrast: Contrast
    tissue_share_range: tuple[float, float]
    foreground: DistributionSummary
    surroundings: DistributionSummary
    background: DistributionSummary
    spots: RidgeContrastRange | None = None


class ClassFingerprint(FrozenModel):
    """Statistics of a class. `thickness_mm` is length-weighted along the centerline."""

    name: str
    value: int
    cases: int
    voxel_share: float
    components_per_case: float
    thickness_mm: DistributionSummary | None
    share_on_the_left: float | None


class Fingerprint(VersionedModel):
    """Statistics of a dataset. Distributions are medians over the cases; triples are z, y, x."""

    dataset: str
    cases: int
    labels: LabelSet
    median_spacing_mm: tuple[float, ...]
    fine_spacing_mm: tuple[float, ...]
    spacing_range_mm: tuple[tuple[float, ...], tuple[float, ...]]
    median_shape: tuple[int, ...]
    median_extent_mm: tuple[float, ...]
    median_occupied_extent_mm: tuple[float, ...]
    labelled_voxels_in_air: int
    channels: tuple[ChannelFingerprint, ...]
    classes: tuple[ClassFingerprint, ...]

    @property
    def foreground_fraction(self) -> float:
        return sum(label.voxel_share for label in self.classes)

    @property
    def thicknesses_mm(self) -> list[DistributionSummary]:
        return [label.thickness_mm for label in self.classes if label.thickness_mm]

    def format_summary(self) -> list[str]:
        """Return one line for the dataset, one per channel and one per label that occurs."""
        lines = [
            f"{self.cases} training cases; median size {format_size_xyz(self.median_shape)} at "
            f"{format_size_xyz(self.median_spacing_mm)} mm"
        ]
        lines += [
            f"channel {channel.name}: {'CT' if channel.is_ct else 'MR'}, {channel.contrast} "
            f"foreground (median {channel.foreground.median:g} versus "
            f"{channel.surroundings.median:g} in its surroundings)"
            for channel in self.channels
        ]
        lines += [
            f"label {label.name}: {label.voxel_share:.3%} of voxels, in {label.cases} cases, "
            f"{label.components_per_case:g} component(s) per case, "
            f"{label.thickness_mm.p10:.2g} to {label.thickness_mm.p99_5:.2g} mm thick"
            for label in self.classes
            if label.thickness_mm
        ]
        return lines
