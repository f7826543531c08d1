"""Parsing of label names: the role, the side and the mirror partner that a name implies."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

Role = Literal["lesion", "treated", "other"]
Side = Literal["left", "right", "midline"]

_OPPOSITE_WORDS = {"l": "r", "r": "l", "left": "right", "right": "left", "lt": "rt", "rt": "lt"}
SIDE_BY_WORD = {word: "left" if word[0] == "l" else "right" for word in _OPPOSITE_WORDS}
_LESION_WORDS = {"aneurysm", "aneurysms"}
_TREATED_WORDS = {"treated", "coiled", "clipped", "stented", "embolized", "embolised"}
# Words that can accompany "aneurysm" in a name without changing the label's role.
_QUALIFIER_WORDS = {
    *("untreated", "unruptured", "ruptured", "saccular", "fusiform", "sac", "small", "large"),
    *("giant", "intracranial", "cerebral", "brain", "label", "mask", "ica", "mca", "aca", "pca"),
    *("acom", "pcom", "ba", "basilar", "va", "pica", "aica", "sca", "a", "m", "p", *SIDE_BY_WORD),
}


def split_words(name: str) -> list[str]:
    """Split `name` into lowercase words: 'R-PCA', 'pca_right' and 'RightPCA' each have two."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def normalize_name(name: str) -> tuple[str, ...]:
    """Return a key that ignores letter case, separators, plurals and how the side is written."""
    words = [
        SIDE_BY_WORD.get(word) or re.sub("(?<=...)s$", "", re.sub("ies$", "y", word))
        for word in split_words(name)
    ]
    sides = [word for word in words if word in SIDE_BY_WORD]
    return (*sides, "".join(word for word in words if word not in SIDE_BY_WORD))


def match_role(name: str) -> Role | None:
    """Return the role that the words of `name` imply, or None if it is ambiguous."""
    text = re.sub(r"\b(?:non|not|un) ?(?=treated|ruptured)", "un", " ".join(split_words(name)))
    words = {word for word in text.split() if not word.isdecimal()} - _QUALIFIER_WORDS
    if words and words <= _LESION_WORDS:
        return "lesion"
    if words & _TREATED_WORDS and words <= _LESION_WORDS | _TREATED_WORDS:
        is_aneurysm = words & _LESION_WORDS or text in _TREATED_WORDS
        return "treated" if is_aneurysm and "untreated" not in text else None
    without_negations = re.sub(r"\b(?:non|not|no|without|excluding) ?(?:an )?aneurysm", "", text)
    return None if re.search("an[eé]?[uv]r[yi]s?m", without_negations) else "other"


def pair_mirrored_names(names: Sequence[str], sides: Mapping[int, Side]) -> dict[int, int | None]:
    """Map the index of each name with a side to its mirror partner's, or to None if it has none.

    `sides` holds declared sides by index, which override the names. A declared left and a declared
    right name are partners if they differ in one word, and no other declared name does.
    """
    words = [split_words(name) for name in names]
    partners: dict[int, int | None] = {}
    for index, name in enumerate(words):
        mirrored = [_OPPOSITE_WORDS.get(word, word) for word in name]
        has_side_word = mirrored != name
        if name and not has_side_word:
            # The first letter is a side only if the mirrored name exists: 'LMCA' and 'RMCA'.
            mirrored[0] = _OPPOSITE_WORDS.get(name[0][0], name[0][0]) + name[0][1:]
        partner = words.index(mirrored) if mirrored != name and mirrored in words else None
        if index not in sides and (has_side_word or partner is not None):
            partners[index] = None if partner in sides else partner

    def is_pair(first: int, second: int) -> bool:
        return (
            {sides[first], sides[second]} == {"left", "right"}
            and len(words[first]) == len(words[second])
            and sum(map(str.__ne__, words[first], words[second])) == 1
        )

    matches = {index: [other for other in sides if is_pair(index, other)] for index in sides}
    for index, others in matches.items():
        if sides[index] != "midline":
            is_unique = len(others) == 1 and matches[others[0]] == [index]
            partners[index] = others[0] if is_unique else None
    return partners
