"""Label sets and label maps. Networks use classes 0, 1, 2, …; files may hold any values."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, Self, get_args

import numpy as np
from pydantic import Field, model_validator

from cvunet.core import label_names
from cvunet.core.errors import CVUNetError, make_unknown_name_error
from cvunet.core.label_names import Role, Side, match_role, normalize_name, split_words
from cvunet.core.storage import FrozenModel

MAX_CLASSES = 254
# The class of an unlabeled voxel, which is excluded from every loss and metric.
IGNORED = 255

RoleDeclarations = Mapping[str, str | Sequence[str]]


class Label(FrozenModel):
    """A foreground class. If it has several `values`, output masks use the first."""

    name: str
    values: tuple[int, ...] = Field(min_length=1)
    # Serialized only if `name` does not imply them, so that stored cache keys stay valid.
    role: Role | None = Field(default=None, exclude_if=lambda role: role is None)
    side: Side | None = Field(default=None, exclude_if=lambda side: side is None)

    def get_role(self) -> Role | None:
        """Return the declared role, else the role that `name` implies, or None if ambiguous."""
        return self.role or match_role(self.name)


class Region(Label):
    """A scored label or nnU-Net region (a union of labels). `number` identifies it in tables."""

    number: int

    def compute_mask(self, label_map: np.ndarray) -> np.ndarray:
        return reduce(np.logical_or, (label_map == value for value in self.values))


class LabelSet(FrozenModel):
    """Disjoint foreground classes, and the optional regions that they form.

    Overlapping `regions` are learned as their disjoint partition, so that every region can be
    reconstructed from a mask.
    """

    foreground: tuple[Label, ...]
    ignore_value: int | None = None
    regions: tuple[Region, ...] = ()

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if not 1 <= (count := len(self.foreground)) <= MAX_CLASSES:
            raise CVUNetError(f"Expected 1 to {MAX_CLASSES} foreground labels, got {count}.")
        values = [0, self.ignore_value, *self.expand_values(self.values)]
        if len(set(values)) < len(values):
            raise CVUNetError(f"Two labels share a value in {values[2:]}. Make the values unique.")
        return self

    @classmethod
    def from_names(
        cls,
        values_by_name: Mapping[str, Any],
        region_order: Sequence[int] = (),
        roles: RoleDeclarations | None = None,
    ) -> "LabelSet":
        """Build a label set from `labels`, `regions_class_order` and `roles` of a dataset.json."""
        labels, ignore_value = [], None
        for name, entry in values_by_name.items():
            try:
                values = tuple(map(_parse_integer, entry if isinstance(entry, list) else [entry]))
            except (TypeError, ValueError):
                raise CVUNetError(
                    f"The label '{name}' has the value {entry!r}, which is not a whole number. "
                    'Write labels as {"background": 0, "vessel": 1}.'
                ) from None
            keyword = name.strip().casefold()
            if keyword == "ignore" and len(values) == 1:
                ignore_value = values[0]
            elif any(values) and (keyword == "background" or 0 in values):
                raise CVUNetError(f"Only the background has the value 0, but '{name}' is {entry}.")
            elif any(values):
                labels.append(Label(name=name.strip(), values=tuple(dict.fromkeys(values))))
        labels = _declare_roles(labels, roles or {})
        if all(len(label.values) == 1 for label in labels):
            labels.sort(key=lambda label: label.values)
            return cls(foreground=tuple(labels), ignore_value=ignore_value)
        is_valid_order = len(set(region_order)) == len(region_order) == len(labels)
        numbers = region_order if is_valid_order else range(1, len(labels) + 1)
        pairs = zip(labels, numbers, strict=True)
        regions = [Region(**dict(label), number=number) for label, number in pairs]
        foreground = _partition_regions(regions)
        return cls(foreground=foreground, ignore_value=ignore_value, regions=regions)

    @property
    def scored_regions(self) -> Sequence[Region]:
        """Return `regions`, or one region per class if there are none."""
        labels = [Region(**dict(label), number=label.values[0]) for label in self.foreground]
        return self.regions or labels

    def expand_values(self, values: Iterable[int]) -> list[int]:
        """Return all file values of the classes whose first value is in `values`."""
        requested = set(values)
        labels = [label for label in self.foreground if label.values[0] in requested]
        return [value for label in labels for value in label.values]

    @property
    def values(self) -> list[int]:
        """Return the file value of each class, background first."""
        return [0, *(label.values[0] for label in self.foreground)]

    @property
    def names(self) -> list[str]:
        return ["background", *(label.name for label in self.foreground)]

    @property
    def class_count(self) -> int:
        return len(self.foreground) + 1

    @property
    def aneurysm_values(self) -> list[int]:
        """Return the class values with the role `lesion`. Call `check_roles` first."""
        return [label.values[0] for label in self.foreground if label.get_role() == "lesion"]

    @property
    def treated_values(self) -> list[int]:
        """Return the class values with the role `treated`, which detection ignores."""
        return [label.values[0] for label in self.foreground if label.get_role() == "treated"]

    def check_roles(self) -> None:
        """Raise `CVUNetError` if a label has an ambiguous name and no declared role."""
        if names := [label.name for label in self.foreground if label.get_role() is None]:
            raise CVUNetError(
                f"The role of the labels {names} cannot be determined from their names. Declare "
                f'each as "lesion", "treated" or "other": add "roles": {{"{names[0]}": "lesion"}} '
                "to dataset.json, or pass --label-roles to cvunet_import."
            )

    def get_declarations(self) -> dict[str, list[str]]:
        """Return the `roles` entry of a dataset.json that reproduces this label set."""
        declarations = {}
        for label in self.scored_regions:
            role = label.role if label.get_role() == "other" else label.get_role()
            if keywords := [str(keyword) for keyword in (role, label.side) if keyword]:
                declarations[label.name] = keywords
        return declarations

    def find_value(self, name: str) -> int | None:
        """Return the value of the label or region called `name`, or None if there is none."""
        values = [(label.name, label.values[0]) for label in self.foreground]
        values += [(region.name, region.number) for region in self.regions] + [("background", 0)]
        if self.ignore_value is not None:
            values.append(("ignore", self.ignore_value))
        exact = [value for known, value in values if known == name.strip()]
        similar = {value for key, value in values if normalize_name(key) == normalize_name(name)}
        return exact[0] if exact else similar.pop() if len(similar) == 1 else None

    def to_classes(self, label_map: np.ndarray, source: object) -> np.ndarray:
        """Convert file values to classes. Raise `CVUNetError` naming `source` for unknown ones."""
        classes = np.zeros(label_map.shape, np.uint8)
        is_labeled = label_map != 0
        present, inverse = np.unique(label_map[is_labeled], return_inverse=True)
        labels = enumerate(self.foreground, start=1)
        class_by_value = {value: index for index, label in labels for value in label.values}
        if self.ignore_value is not None:
            class_by_value[self.ignore_value] = IGNORED
        if unknown := sorted(set(present.tolist()) - set(class_by_value)):
            raise CVUNetError(
                f"{source} contains the values {unknown[:10]}, but the labels are "
                f"{sorted({0, *class_by_value})}. Add them to dataset.json or correct the file."
            )
        lookup = np.array([class_by_value[value] for value in present.tolist()], np.uint8)
        classes[is_labeled] = lookup[inverse]
        return classes

    def to_values(self, classes: np.ndarray) -> np.ndarray:
        """Convert `classes` to file values."""
        if self.values == list(range(self.class_count)):
            return classes
        dtype = find_min_integer_type(min(self.values), max(self.values))
        return np.array(self.values, dtype)[classes]

    def find_mirror_partners(self) -> dict[int, int | None]:
        """Map each class with a side to the opposite side's class, or to None if it has none."""
        sides = {index: label.side for index, label in enumerate(self.foreground, 1) if label.side}
        return label_names.pair_mirrored_names(self.names, sides)

    def compute_mirror_permutation(self) -> list[int]:
        """Return the class that each class becomes under a left–right flip."""
        partners = self.find_mirror_partners()
        return [partners.get(index) or index for index in range(self.class_count)]


ANEURYSM_LABELS = LabelSet(foreground=(Label(name="aneurysm", values=(1,)),))


def _declare_roles(labels: Sequence[Label], roles: RoleDeclarations) -> list[Label]:
    """Apply `roles`, omitting any that a name implies, so that equal label sets compare equal."""
    by_name = {label.name: label for label in labels}
    for name, entry in roles.items():
        similar = [known for known in by_name if normalize_name(known) == normalize_name(name)]
        matches = [name.strip()] if name.strip() in by_name else similar
        if len(matches) != 1:
            raise make_unknown_name_error("label", name, by_name, "labels, but roles lists it")
        text = " ".join(map(str, entry)) if isinstance(entry, list | tuple) else str(entry)
        keywords = {"lesion" if word == "aneurysm" else word for word in split_words(text)}
        if "treated" in keywords:
            keywords.discard("lesion")
        role, side = (keywords & set(get_args(kind)) for kind in (Role, Side))
        if not keywords or keywords - role - side or len(role) > 1 or len(side) > 1:
            raise CVUNetError(
                f"roles['{name}'] must be one of {get_args(Role)}, one of {get_args(Side)}, or a "
                f"list of one of each, got {entry!r}."
            )
        label = by_name[matches[0]]
        implied_sides = set(map(label_names.SIDE_BY_WORD.get, split_words(label.name)))
        by_name[label.name] = label.copy_with(
            role=next(iter(role - {match_role(label.name)}), None),
            side=next(iter(side - implied_sides), None),
        )
    return list(by_name.values()) if roles else list(labels)


def _partition_regions(regions: Sequence[Region]) -> list[Label]:
    """Split `regions` into disjoint classes, each named after its smallest enclosing regions."""
    groups: dict[tuple[Region, ...], list[int]] = {}
    for value in sorted({value for region in regions for value in region.values}):
        enclosing = tuple(region for region in regions if value in region.values)
        groups.setdefault(enclosing, []).append(value)
    labels = []
    for enclosing, values in groups.items():
        sets = {region: set(region.values) for region in enclosing}
        smallest = [key for key in enclosing if not any(sets[other] < sets[key] for other in sets)]
        # nnU-Net writes the regions in order, so the last region's number takes precedence.
        values.sort(key=lambda value: value != enclosing[-1].number)
        role = next((region.role for region in smallest if region.role), None)
        side = next((region.side for region in smallest if region.side), None)
        name = " and ".join(region.name for region in smallest)
        labels.append(Label(name=name, values=values, role=role, side=side))
    return sorted(labels, key=lambda label: label.values)


def compute_foreground_mask(classes: np.ndarray) -> np.ndarray:
    """Return the mask of the voxels of `classes` that are neither background nor `IGNORED`."""
    mask = classes != 0
    if classes.max(initial=0) == IGNORED:
        mask &= classes != IGNORED
    return mask


def clear_ignored_voxels(
    reference: np.ndarray, prediction: np.ndarray, ignore_value: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return both label maps, set to 0 wherever `reference` equals `ignore_value`."""
    if ignore_value is None:
        return reference, prediction
    is_labeled = reference != ignore_value
    return reference * is_labeled, prediction * is_labeled


def find_min_integer_type(lowest: int, highest: int) -> type:
    """Return the smallest integer dtype that holds `lowest` and `highest`."""
    for dtype in (np.uint8, np.int16, np.uint16, np.int32):
        if np.iinfo(dtype).min <= lowest and highest <= np.iinfo(dtype).max:
            return dtype
    raise CVUNetError(f"Label values from {lowest} to {highest} do not fit in 32 bits.")


def compute_argmax_class(foreground: np.ndarray) -> np.ndarray:
    """Return the most probable class; the background has 1 minus the sum of `foreground`."""
    if len(foreground) == 1:
        return (foreground[0] > 0.5).view(np.uint8)
    max_probability = 1 - foreground.sum(axis=0, dtype=np.float32)
    classes = np.zeros(max_probability.shape, np.uint8)
    for index, probability in enumerate(foreground, start=1):
        classes[probability > max_probability] = index
        np.maximum(max_probability, probability, out=max_probability)
    return classes


def list_label_values(label_map: np.ndarray) -> list[int]:
    """Return the sorted nonzero values of `label_map`."""
    return np.unique(label_map[label_map != 0]).tolist()


def _parse_integer(entry: Any) -> int:
    if not float(entry).is_integer():
        raise ValueError(entry)
    return int(float(entry))
