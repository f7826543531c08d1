"""Distance-ordered homotopic thinning of a mask to its centerline.

scikit-image's thinning takes no spacing and erodes tubes of even width from their ends, which
deletes whole branches. Here a 3×3×3 neighborhood is encoded as a 27-bit integer.
"""

import numpy as np

NEIGHBORHOOD_OFFSETS = np.argwhere(np.ones((3, 3, 3))) - 1
_BIT_STRIDES = (9, 3, 1)


def _pack_bits(is_set: np.ndarray) -> np.uint32:
    return np.uint32(sum(1 << index for index in np.flatnonzero(is_set).tolist()))


_L1_NORMS = np.abs(NEIGHBORHOOD_OFFSETS).sum(axis=1)
_N6, _N18, _N26 = (_pack_bits((_L1_NORMS > 0) & (norm >= _L1_NORMS)) for norm in (1, 2, 3))
_HAS_SUCCESSOR = [_pack_bits(NEIGHBORHOOD_OFFSETS[:, axis] < 1) for axis in range(3)]


def thin_mask(points: np.ndarray, layers: np.ndarray) -> np.ndarray:
    """Return which of `points` remain after thinning in ascending order of `layers` (Pudney 1998).

    Components, cycles, line endpoints and voxels with a negative layer are preserved.
    """
    points = points - points.min(axis=0) + 1
    shape = points.max(axis=0) + 2
    strides = np.array([shape[1] * shape[2], shape[2], 1])
    indices, offsets = points @ strides, NEIGHBORHOOD_OFFSETS @ strides
    mask, pending = np.zeros(shape.prod(), bool), np.zeros(0, int)
    mask[indices] = True
    # No two voxels of a subfield are adjacent, so they can be deleted in parallel.
    subfields = points % 2 @ [4, 2, 1]
    for layer in np.unique(layers[layers >= 0]):
        pending, previous_count = np.r_[pending, np.flatnonzero(layers == layer)], 0
        while len(pending) != previous_count:
            previous_count = len(pending)
            for subfield in range(8):
                candidates = indices[pending[subfields[pending] == subfield]]
                mask[candidates[_is_simple_point(mask[candidates[:, None] + offsets])]] = False
            pending = pending[mask[indices[pending]]]
    return mask[indices]


def _is_simple_point(neighborhoods: np.ndarray) -> np.ndarray:
    """Return which `neighborhoods` have a simple center (Bertrand and Malandain 1994).

    Line endpoints are reported as not simple.
    """
    foreground = np.packbits(neighborhoods, axis=1, bitorder="little").view("<u4")[:, 0] & _N26
    open_faces = ~foreground & _N6
    is_simple = (np.bitwise_count(foreground) > 1) & (open_faces != 0)
    foreground, open_faces = foreground[is_simple], open_faces[is_simple]
    background = _flood_fill(open_faces, ~foreground & _N18, diagonal=False)
    is_connected = _flood_fill(foreground, foreground, diagonal=True) == foreground
    is_simple[is_simple] = is_connected & (background & _N6 == open_faces)
    return is_simple


def _flood_fill(seeds: np.ndarray, allowed: np.ndarray, *, diagonal: bool) -> np.ndarray:
    """Return the bits of `allowed` that are connected to the lowest set bit of `seeds`."""
    filled = seeds & -seeds
    while True:
        dilated = filled
        for stride, movable in zip(_BIT_STRIDES, _HAS_SUCCESSOR, strict=True):
            dilated = dilated | (dilated & movable) << stride | (dilated >> stride) & movable
            dilated = dilated if diagonal else dilated & allowed
        if np.array_equal(dilated := dilated & allowed, filled):
            return filled
        filled = dilated
