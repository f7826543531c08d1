"""The plans file: every setting of preprocessing, training and prediction.

Triples follow the canonical array axes: inferior–superior, anterior–posterior, right–left.
"""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from cvunet.core.errors import CVUNetError, make_unknown_name_error
from cvunet.core.labels import LabelSet
from cvunet.core.storage import FrozenModel, VersionedModel

CASCADE = "3d_cascade"
Fold = int | str

Optimizer = Literal["adamw", "muon", "soap", "rmsprop"]
Fraction = Annotated[float, Field(ge=0, le=1)]
Axis = Annotated[int, Field(ge=0, le=2)]
Voxels = Annotated[tuple[PositiveInt, ...], Field(min_length=3, max_length=3)]
Millimeters = Annotated[tuple[PositiveFloat, ...], Field(min_length=3, max_length=3)]
Strides = Annotated[tuple[Literal[1, 2], ...], Field(min_length=3, max_length=3)]
Kernel = Annotated[tuple[Literal[1, 3, 5], ...], Field(min_length=3, max_length=3)]


class Normalization(FrozenModel):
    """A channel's intensity normalization.

    `window`, `mean` and `std` apply to the schemes `ct` and `none`, and `tissue_share` to `mr`.
    """

    scheme: Literal["mr", "levelled", "zscore", "rescale_to_0_1", "ct", "none"]
    tissue_share: tuple[Fraction, Fraction] = (1.0, 1.0)
    window: tuple[float, float] | None = None
    mean: float = 0.0
    std: PositiveFloat = 1.0


# Channel names that select a normalization scheme in nnU-Net.
NAMED_SCHEMES = {
    "nonorm": Normalization(scheme="none"),
    "zscore": Normalization(scheme="zscore"),
    "rescale_to_0_1": Normalization(scheme="rescale_to_0_1"),
    "rgb_to_0_1": Normalization(scheme="none", std=255),
}


class SliceFilter(FrozenModel):
    """A 2D filter. `size` is the kernel side in voxels, or for equalization the tiles per side."""

    name: Literal["mean", "median", "gaussian", "adaptive_equalization"]
    size: PositiveInt = 3
    sigma: PositiveFloat = 1.0
    clip_limit: Fraction = 0.1

    @model_validator(mode="after")
    def _check_odd_size(self) -> Self:
        if self.name != "adaptive_equalization" and self.size % 2 == 0:
            raise ValueError(f"size must be odd so that the filter is centered, got {self.size}")
        return self


class Preprocessing(FrozenModel):
    """The settings that turn a scan into a network input, and that key the cache."""

    spacing_mm: Millimeters
    spacing_tolerance: Fraction = 0.05
    skip_air: bool
    crop_voxels: Voxels | None = None
    filters: tuple[SliceFilter, ...] = ()
    slice_axis: Axis = 0
    normalization: tuple[Normalization, ...]


class Stage(FrozenModel):
    """One resolution level of a U-Net."""

    features: PositiveInt
    stride: Strides
    kernel: Kernel
    blocks: PositiveInt


class NetworkPlan(FrozenModel):
    """The architecture that `CVUNetTrainer` builds. `stages` are ordered from fine to coarse."""

    kind: Literal["compact", "residual"]
    stages: tuple[Stage, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_residual_stages(self) -> Self:
        if self.kind == "residual" and (len(self.stages) < 2 or self.has_strided_stem):
            raise ValueError("kind residual requires 2 or more stages, the first with stride 1")
        return self

    @property
    def has_strided_stem(self) -> bool:
        return max(self.stages[0].stride) > 1

    @property
    def total_stride(self) -> np.ndarray:
        return np.prod([stage.stride for stage in self.stages], axis=0)


class Sampling(FrozenModel):
    """The fractions of patches centered on labels and on hard negatives (`lookalike_share`)."""

    foreground_share: Fraction
    lookalike_share: Fraction = 0.0


class Augmentation(FrozenModel):
    """The probability and the range of each random transform."""

    mirror_axes: tuple[Axis, ...] = ()
    mirror_probability: Fraction = 0.5
    rotation_probability: Fraction = 0.0
    rotation_degrees: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (0, 0, 0)
    zoom_probability: Fraction = 0.0
    zoom_range: tuple[PositiveFloat, PositiveFloat] = (0.8, 1.25)
    stretch_limit: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    gain_probability: Fraction = 0.0
    gain_range: tuple[PositiveFloat, PositiveFloat] = (0.8, 1.25)
    offset_probability: Fraction = 0.0
    offset_limit: NonNegativeFloat = 0.3
    noise_probability: Fraction = 0.0
    noise_limit: NonNegativeFloat = 0.2
    blur_probability: Fraction = 0.0
    blur_limit_voxels: NonNegativeFloat = 0.8


class Loss(FrozenModel):
    """The weights of the loss terms. A `focal_gamma` of 0 is plain cross-entropy."""

    dice_weight: NonNegativeFloat = 1.0
    cross_entropy_weight: NonNegativeFloat = 1.0
    focal_gamma: NonNegativeFloat = 0.0
    centreline_weight: NonNegativeFloat = 0.0
    peak_weight: NonNegativeFloat = 0.0


class Schedule(FrozenModel):
    """The training length and the optimizer settings.

    If `optimizer` or `learning_rate` is None, the trainer's default applies. If `steps_per_epoch`
    is None, an epoch has one patch per case.
    """

    epochs: PositiveInt
    steps_per_epoch: PositiveInt | None
    optimizer: Optimizer | None = "adamw"
    learning_rate: PositiveFloat | None = None
    weight_decay: NonNegativeFloat = 0.01
    warmup_share: Annotated[float, Field(ge=0, lt=1)] = 0.03
    decay: Literal["linear", "none"] = "linear"
    validate_every_epochs: PositiveInt = 5


class PostprocessingStep(FrozenModel):
    """An operation on the mask of `label` (None: all labels). `size` is in voxels.

    documentation/postprocessing.md defines the operations.
    """

    name: Literal["smooth", "fill_holes", "split", "remove_small", "join"]
    size: PositiveInt | None = None
    label: int | None = None

    @model_validator(mode="after")
    def _check_odd_size(self) -> Self:
        if self.name == "smooth" and self.size and self.size % 2 == 0:
            raise ValueError(f"size must be odd so that smoothing is centered, got {self.size}")
        return self


class Screening(FrozenModel):
    """The cascade's first stage. The enclosing configuration's settings apply to the second."""

    network: Literal["dense", "resnet"]
    batch_size: PositiveInt
    sampling: Sampling
    loss: Loss
    schedule: Schedule
    time_share: Annotated[float, Field(gt=0, lt=1)]
    cutoff: Fraction
    most_kept: PositiveInt

    def get_stage_settings(self) -> dict[str, Any]:
        """Return the `Configuration` fields that this stage overrides."""
        return {key: getattr(self, key) for key in ("batch_size", "sampling", "loss", "schedule")}


class Cascade(FrozenModel):
    """The settings of aneurysm detection.

    If `jitter_voxels` is None, VOIs stay centered on the skeleton. If `cutoff` is None, it is
    selected on the validation cases.
    """

    labels: tuple[int, ...] = Field(min_length=1)
    most_candidates: PositiveInt
    screening: Screening
    jitter_voxels: tuple[NonNegativeInt, NonNegativeInt] | None
    curvature_scales_voxels: tuple[Annotated[float, Field(ge=0.5)], ...] = ()
    implant_share: Fraction = 0.0
    mirror_at_prediction: bool = False
    cutoff: Fraction | None
    box_mm: PositiveFloat = 16.0


class Configuration(FrozenModel):
    """All settings of one model. `reasons` explains the planning decisions and has no effect."""

    preprocessing: Preprocessing
    network: NetworkPlan
    memory_budget_gb: PositiveFloat
    patch_size: Voxels
    batch_size: PositiveInt
    sampling: Sampling
    augmentation: Augmentation
    loss: Loss
    schedule: Schedule
    window_step: Annotated[float, Field(gt=0, le=1)] = 0.75
    postprocessing: tuple[PostprocessingStep, ...] = ()
    cascade: Cascade | None = None
    reasons: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_cascade_settings(self) -> Self:
        if self.preprocessing.crop_voxels and not self.cascade:
            raise ValueError("crop_voxels requires a cascade, as it would truncate a segmentation")
        if self.cascade and self.network.kind != "compact":
            raise ValueError(f"a cascade requires network.kind compact, got {self.network.kind}")
        return self


class Plans(VersionedModel):
    """A dataset's channels, labels and named configurations."""

    dataset: str
    channels: tuple[str, ...]
    labels: LabelSet
    configurations: dict[str, Configuration]

    @model_validator(mode="after")
    def _check_configurations(self) -> Self:
        values = self.labels.values[1:]
        for name, configuration in self.configurations.items():
            if len(configuration.preprocessing.normalization) != len(self.channels):
                raise ValueError(f"{name} requires a normalization for each of {self.channels}")
            if configuration.cascade and not set(configuration.cascade.labels) <= set(values):
                raise ValueError(f"{name}.cascade.labels must be among the label values {values}")
        return self

    def get_configuration(self, name: str) -> Configuration:
        """Return the configuration called `name`. Raise `CVUNetError` if there is none."""
        if name == CASCADE and name not in self.configurations:
            raise CVUNetError(
                f"The plans have no {CASCADE}, as no label is named aneurysm. Rename the label in "
                f"dataset.json, or run cvunet_plan_and_preprocess -d {self.dataset} -c {CASCADE}."
            )
        if name not in self.configurations:
            raise make_unknown_name_error("configuration", name, self.configurations, "the plans")
        return self.configurations[name]
