"""Implantation of several aneurysms and hard negatives into a whole scan."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume
from cvunet.morphology.implant_sites import ImplantSites
from cvunet.morphology.lesions import Lesion
from cvunet.morphology.masks import find_points, trace_tree
from cvunet.synthesis import aneurysm_shapes
from cvunet.synthesis.aneurysm_shapes import HARD_NEGATIVE_SHAPES, MIN_SIZE_MM, ShapeSamplers
from cvunet.synthesis.implantation import Implant, Implanter, estimate_clipping_value

# More than half the diagonal of a detection box, so that one box cannot match two aneurysms.
MIN_DISTANCE_MM = 15.0
MAX_ATTEMPTS, MAX_HARD_NEGATIVES = 400, 2


@dataclass(frozen=True)
class ImplantTarget:
    """A scan with the implant sites on its vessels."""

    image: Volume
    sites: ImplantSites
    clipping_value: float

    @classmethod
    def from_mask(cls, image: Volume, vessel_mask: np.ndarray, case_name: str) -> Self:
        """Find the sites on `vessel_mask`. Raise `CVUNetError` if it contains no vessel tree."""
        if not len(skeleton := trace_tree(vessel_mask, image.grid)):
            raise CVUNetError(f"{case_name} has no vessel tree to implant on. Check its mask.")
        sites = ImplantSites.from_skeleton(skeleton, image.grid.spacing_mm)
        return cls(image, sites, estimate_clipping_value(image.array, skeleton))

    def implant_aneurysms(
        self, count: int, sacs: ShapeSamplers, rng: np.random.Generator
    ) -> tuple[Volume, Volume, list[tuple[Lesion, str, str]]]:
        """Implant up to `count` aneurysms with shapes from `sacs`, and some hard negatives.

        Return the new scan, its aneurysm mask, and the lesion, location and shape name of each
        aneurysm. The location is "fork" or "side wall", the values that aneurysms.csv stores.
        A shape that fits at no sampled site is omitted.
        """
        grid, array = self.image.grid, self.image.array.copy()
        implanter = Implanter(array, grid.spacing_mm, self.sites, self.clipping_value)
        mask, used_points, aneurysms = np.zeros(grid.shape, np.uint8), list[np.ndarray](), []

        def is_isolated(point_mm: np.ndarray) -> bool:
            return all(np.linalg.norm(point_mm - used) >= MIN_DISTANCE_MM for used in used_points)

        def has_min_size(implant: Implant) -> bool:
            """Check the rendered size, because a small sac may lie partly inside the artery."""
            return Lesion(find_points(implant.mask), grid).diameter_mm >= MIN_SIZE_MM

        negatives = rng.choice(list(HARD_NEGATIVE_SHAPES), rng.integers(MAX_HARD_NEGATIVES + 1))
        for name in [*rng.choice(list(sacs), count), *negatives]:
            scale = aneurysm_shapes.sample_size_mm(rng) if name in sacs else 1
            spheres = scale * (HARD_NEGATIVE_SHAPES | sacs)[name](rng)
            implants = implanter.generate_implants(spheres, is_isolated, MAX_ATTEMPTS, rng)
            if implant := next(filter(has_min_size, implants), None):
                used_points.append(implant.wall.point_mm)
                array[implant.box] = _round_to_dtype(implant.voxels, array.dtype)
                if name in sacs:
                    mask[implant.box] |= implant.mask
                    is_bifurcation = self.sites.is_bifurcation[implant.wall.site_index]
                    location = "fork" if is_bifurcation else "side wall"
                    aneurysms.append((Lesion(implant.points, grid), location, name))
        return Volume(array, grid), Volume(mask, grid), aneurysms


def _round_to_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round `values` and clip them to the range of `dtype`, if it is an integer type."""
    if dtype.kind == "f":
        return values
    return np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
