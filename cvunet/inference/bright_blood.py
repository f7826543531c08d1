"""Rejection of scans that are not bright-blood MR angiograms, for models limited to those."""

import numpy as np
from scipy import ndimage

from cvunet.core.errors import CVUNetError
from cvunet.core.geometry import Volume, find_bounding_box, get_box_shape
from cvunet.inference.domain_shift import BRIGHT_BLOOD_BALANCE, ChannelStatistics

# A ridge `balance` below this means that dark ridges dominate, so the scan is not an angiogram.
MIN_BALANCE = 0.85
# A component is a vessel tree if it spans this length, or this fraction of a small scan.
MIN_TREE_MM, MIN_TREE_FRACTION = 60.0, 0.4
_REMEDY = (
    "This model supports only bright-blood MR angiograms. Train one on a few labeled scans of this "
    "kind (cvunet_import, cvunet_plan_and_preprocess, cvunet_train), and name it with -d or -m."
)


def check_bright_blood(statistics: ChannelStatistics, name: str) -> bool:
    """Raise `CVUNetError` if the scan `name` is not MR or has mostly dark ridges.

    Returns:
        Whether the contrast is ambiguous, since fat resembles blood. See `check_vessel_tree`.
    """
    if statistics.modality not in (None, "MR") or statistics.contrast is None:
        raise CVUNetError(f"{name} looks like {statistics.modality}. {_REMEDY}")
    if statistics.contrast.balance < MIN_BALANCE:
        raise CVUNetError(
            f"{name} looks like a black-blood or anatomical scan: its thin structures are "
            f"dark. {_REMEDY}"
        )
    return statistics.contrast.balance < BRIGHT_BLOOD_BALANCE


def check_vessel_tree(label_map: Volume, name: str) -> None:
    """Raise `CVUNetError` if no component of `label_map` is large enough to be a vessel tree."""
    from cvunet.morphology.masks import label_components  # slow to import, and seldom needed

    box, grid = find_bounding_box(label_map.array), label_map.grid
    components = ndimage.find_objects(label_components(label_map.array[box])[0]) if box else []
    spans_mm = [np.linalg.norm(get_box_shape(bounds) * grid.spacing_mm) for bounds in components]
    if max(spans_mm, default=0) < min(MIN_TREE_MM, MIN_TREE_FRACTION * grid.extent_mm.max()):
        raise CVUNetError(
            f"{name} shows no tree of bright vessels, as in a black-blood or anatomical scan. "
            f"{_REMEDY}"
        )
