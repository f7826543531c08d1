"""Performance targets of a diagnostic trial. The defaults are those of the aneurysm trial."""

from dataclasses import dataclass

from cvunet.core.errors import CVUNetError


@dataclass(frozen=True)
class Target:
    """A target proportion, and the largest acceptable half-width of its 95% interval."""

    value: float
    margin: float

    def __post_init__(self) -> None:
        if not (0 < self.value < 1 and 0 < self.margin < 1):
            raise CVUNetError(f"`value` and `margin` must be fractions in (0, 1), got {self}.")


SENSITIVITY_TARGET, SPECIFICITY_TARGET = Target(0.87, 0.06), Target(0.92, 0.04)
