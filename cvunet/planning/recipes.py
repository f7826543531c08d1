"""The registry of recipes: functions from a fingerprint to plans."""

from collections.abc import Callable
from typing import NamedTuple

from cvunet.core.fingerprint import Fingerprint
from cvunet.core.plans import Configuration, Plans, PostprocessingStep
from cvunet.planning.cascade_recipes import make_default_cascade, make_paper_cascade
from cvunet.planning.default_recipe import DEFAULT_GPU_MEMORY_GB, make_default_plans
from cvunet.planning.paper_recipe import PAPER_GPU_MEMORY_GB, POSTPROCESSING, make_paper_plans


class Recipe(NamedTuple):
    """Planners and defaults. If `postprocessing` is None, cross-validation selects the steps."""

    make_plans: Callable[[Fingerprint, float], Plans]
    make_cascade: Callable[[Fingerprint, Configuration], Configuration]
    gpu_memory_gb: float
    postprocessing: tuple[PostprocessingStep, ...] | None


RECIPES = {
    "default": Recipe(make_default_plans, make_default_cascade, DEFAULT_GPU_MEMORY_GB, None),
    "paper": Recipe(make_paper_plans, make_paper_cascade, PAPER_GPU_MEMORY_GB, POSTPROCESSING),
}
