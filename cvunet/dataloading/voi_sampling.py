"""The cascade's training VOIs, each a pure function of the seed and the sample index."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from cvunet.core import geometry
from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import crop_with_padding, get_box_start, shift_box
from cvunet.core.labels import IGNORED
from cvunet.core.plans import Configuration
from cvunet.dataloading import augmentation
from cvunet.dataloading.candidate_cache import CandidateCase
from cvunet.dataloading.patch_sampling import choose_item, compute_low_discrepancy_value
from cvunet.morphology.implant_sites import ImplantSites
from cvunet.morphology.lesions import POSITIVE_FRACTION
from cvunet.morphology.masks import get_values_at
from cvunet.synthesis import aneurysm_shapes
from cvunet.synthesis.implantation import Implant, Implanter, estimate_clipping_value

# Extracting a VOI costs nearly as much as training on it, so each block of VOIs is used
# REPEAT_COUNT times, with different flips.
REPEAT_COUNT, BLOCK_SIZE = 2, 384
MAX_IMPLANT_ATTEMPTS = 8
# Memory-mapping a file costs as much as extracting a VOI from it.
MAX_OPEN_FILES = 160
# Scales the log SD of implant sizes, so that rare sizes are also sampled.
IMPLANT_SIZE_SD_FACTOR = 1.3
# The fraction of hard negatives that are mined false positives, if there are any.
MINED_FRACTION = 0.5
# Multiplied by `implant_share`: the fraction of the other hard negatives that are implanted.
IMPLANTED_NEGATIVE_FRACTION = 0.5
MIN_IMPLANT_LESION_DISTANCE_MM = 5.0


@dataclass(frozen=True)
class _VoiLocation:
    """The center of a VOI in `case`, and the implant to insert there, if any."""

    case: CandidateCase
    center: np.ndarray
    implant: Implant | None = None
    implant_is_lesion: bool = False


class VoiSampler:
    """Samples positive, hard negative and negative VOIs, some with synthetic implants.

    If `jitter` is None, VOIs are centered on the skeleton and labeled by their overlap with a
    lesion, as in the `paper` recipe. `false_positives` maps case names to the centers of
    screening's false positives, in descending order of score.
    """

    def __init__(
        self,
        cases: Sequence[CandidateCase],
        configuration: Configuration,
        jitter: int | None,
        seed: Sequence[int],
        false_positives: Mapping[str, np.ndarray] | None = None,
        *,
        has_ignored: bool = False,
    ) -> None:
        assert configuration.cascade
        self._has_unlabeled = has_ignored
        self.has_ignored = has_ignored or any(case.treated for case in cases)
        self._configuration, self._jitter, self._seed = configuration, jitter, seed
        self._implant_fraction = configuration.cascade.implant_share
        self._spacing_mm = np.array(configuration.preprocessing.spacing_mm)
        self._lesions = [(case, index) for case in cases for index in range(len(case.lesions))]
        self._tree_cases = [case for case in cases if len(case.tree)]
        if not self._lesions:
            raise CVUNetError("No training case of this fold has an aneurysm in the search region.")
        if not self._tree_cases:
            raise CVUNetError(
                "No vessel tree was found in any training case. The cascade requires bright "
                "arteries in the first channel, or a model given with --vessel-model."
            )
        self._load_image = lru_cache(MAX_OPEN_FILES)(
            lambda case: np.asarray(case.cached.load_array("image"))
        )
        self._get_voi = lru_cache(2 * BLOCK_SIZE)(self._sample_voi)
        self._sites, self._clipping_values = {}, {}
        for case in self._tree_cases:
            self._sites[case] = ImplantSites.from_skeleton(case.tree, self._spacing_mm)
            image = case.cached.load_array("image")
            self._clipping_values[case] = estimate_clipping_value(image[0], case.tree)
        mined = {case: (false_positives or {}).get(case.cached.case.name, ()) for case in cases}
        self._false_positives = [(case, centers) for case, centers in mined.items() if len(centers)]

    def __call__(self, index: int) -> tuple[np.ndarray, np.ndarray, bool]:
        """Return the image and aneurysm mask of sample `index`, and whether it is a positive."""
        settings = self._configuration.augmentation
        block_index = index // (BLOCK_SIZE * (REPEAT_COUNT if settings.mirror_axes else 1))
        patch, is_positive = self._get_voi(block_index * BLOCK_SIZE + index % BLOCK_SIZE)
        rng = np.random.default_rng([*self._seed, 0, index])
        patch = augmentation.mirror_patch(patch, settings, rng, class_map=None)
        image = augmentation.augment_intensity(patch.image, settings, rng)
        return image, patch.classes, is_positive

    def _sample_voi(self, index: int) -> tuple[augmentation.Patch, bool]:
        rng = np.random.default_rng([*self._seed, 1, index])
        quantile, sampling = compute_low_discrepancy_value(index), self._configuration.sampling
        if quantile < sampling.foreground_share:
            return self._extract_voi(self._sample_positive(rng), rng), True
        if quantile < sampling.foreground_share + sampling.lookalike_share:
            return self._extract_voi(self._sample_hard_negative(rng), rng), False
        return self._extract_voi(self._sample_negative(rng), rng), False

    def _extract_voi(self, location: _VoiLocation, rng: np.random.Generator) -> augmentation.Patch:
        """Crop the VOI at `location` with random jitter and affine, and insert its implant."""
        case, size = location.case, np.array(self._configuration.patch_size)
        settings, jitter = self._configuration.augmentation, self._jitter or 0
        center = np.rint(location.center).astype(int) + rng.integers(-jitter, jitter + 1, 3)
        affine = augmentation.sample_affine(settings, self._spacing_mm, rng)
        box = augmentation.compute_source_box(start := center - size // 2, size, affine)
        image = crop_with_padding(self._load_image(case), box, np.float32)
        origin, mask = get_box_start(box), np.zeros(image.shape[1:], np.uint8)
        if self._has_unlabeled:
            mask[crop_with_padding(case.cached.load_array("classes"), box) == IGNORED] = IGNORED
        for lesion in case.treated:
            _fill_points(mask, lesion.points - origin, IGNORED)
        lesion_points = [lesion.points - origin for lesion in case.lesions]
        if implant := location.implant:
            offset = get_box_start(implant.box) - origin
            target = geometry.clip_box(shift_box(implant.box, -origin), mask.shape)
            image[0][target] = crop_with_padding(implant.voxels, shift_box(target, -offset))
            if location.implant_is_lesion:
                lesion_points.append(implant.points - origin)
        # Each lesion's central voxel is passed as a centerline, so interpolation cannot erase it.
        centerlines = np.ones((len(lesion_points), 4), int)
        for row, points in zip(centerlines, lesion_points, strict=True):
            row[:3] = points[np.abs(points - points.mean(axis=0)).sum(axis=1).argmin()]
            _fill_points(mask, points, 1)
        return augmentation.extract_patch(image, mask, centerlines, start - origin, size, affine)

    def _sample_positive(self, rng: np.random.Generator) -> _VoiLocation:
        """Sample an implant or a real lesion. Lesions are equally likely regardless of size."""
        if rng.random() < self._implant_fraction and (location := self._sample_implant(True, rng)):
            return location
        case, index = choose_item(self._lesions, rng)
        if self._jitter is None:
            centers = case.centers[case.lesion_fractions[index] >= POSITIVE_FRACTION]
            if len(centers):
                return _VoiLocation(case, choose_item(centers, rng))
        return _VoiLocation(case, choose_item(case.lesions[index].points, rng))

    def _sample_hard_negative(self, rng: np.random.Generator) -> _VoiLocation:
        """Sample a false positive, a non-lesion implant, or a large artery, bend or bifurcation."""
        if self._false_positives and rng.random() < MINED_FRACTION:
            case, centers = choose_item(self._false_positives, rng)
            return _VoiLocation(case, centers[int(len(centers) * rng.random() ** 2)])
        use_implant = rng.random() < IMPLANTED_NEGATIVE_FRACTION * self._implant_fraction
        if use_implant and (location := self._sample_implant(False, rng)):
            return location
        case = choose_item(self._tree_cases, rng)
        center = self._sites[case].points[self._sites[case].sample_index(rng)]
        if case.overlaps_treated(center[None])[0]:
            return self._sample_negative(rng)
        return _VoiLocation(case, center)

    def _sample_negative(self, rng: np.random.Generator) -> _VoiLocation:
        case = choose_item(self._tree_cases, rng)
        centers = case.negative_centers
        if self._has_unlabeled:
            centers = centers[get_values_at(case.cached.load_array("classes"), centers) != IGNORED]
        if not len(centers):
            return _VoiLocation(case, rng.integers(case.cached.load_array("classes").shape))
        return _VoiLocation(case, choose_item(centers, rng))

    def _sample_implant(self, is_lesion: bool, rng: np.random.Generator) -> _VoiLocation | None:
        """Sample an implant location, or return None after `MAX_IMPLANT_ATTEMPTS` failures."""
        case, spacing_mm = choose_item(self._tree_cases, rng), self._spacing_mm
        image, sites = self._load_image(case)[0], self._sites[case]
        implanter = Implanter(image, spacing_mm, sites, self._clipping_values[case])
        shapes = aneurysm_shapes.HARD_NEGATIVE_SHAPES
        if is_lesion:
            shapes = aneurysm_shapes.TRAINING_SACS
        spheres = shapes[rng.choice(list(shapes))](rng)
        spheres *= aneurysm_shapes.sample_size_mm(rng, IMPLANT_SIZE_SD_FACTOR) if is_lesion else 1

        def is_allowed(point_mm: np.ndarray) -> bool:
            return is_far_from_lesions(case, point_mm / spacing_mm, MIN_IMPLANT_LESION_DISTANCE_MM)

        implants = implanter.generate_implants(spheres, is_allowed, MAX_IMPLANT_ATTEMPTS, rng)
        if not (implant := next(implants, None)):
            return None
        point: np.ndarray = choose_item(implant.points, rng)
        center = point if is_lesion else implant.wall.point_mm / spacing_mm
        return _VoiLocation(case, center, implant, is_lesion)


def is_far_from_lesions(case: CandidateCase, point: np.ndarray, margin_mm: float) -> bool:
    """Return whether voxel `point` is over `margin_mm` from all lesions, treated ones included."""
    return all(
        np.linalg.norm((lesion.points - point) * lesion.grid.spacing_mm, axis=1).min() > margin_mm
        for lesion in (*case.lesions, *case.treated)
    )


def _fill_points(mask: np.ndarray, points: np.ndarray, value: int) -> None:
    mask[tuple(points[geometry.is_inside(points, mask.shape)].T)] = value
