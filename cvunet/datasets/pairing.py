"""Pairing of cases with label, mask or findings files, by name and never by sort order."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from cvunet.core.errors import raise_errors
from cvunet.datasets.case_files import normalize_case_name

# Words that describe a file's content, and do not identify its case.
_CONTENT_WORDS = {
    *("image", "images", "img", "scan", "raw", "volume", "vol", "angio", "nii", "gz", "nrrd"),
    *("label", "labels", "lab", "lbl", "mask", "masks", "seg", "segmentation", "gt", "truth"),
    *("ground", "groundtruth", "manual", "annotation", "vessel", "vessels", "pred", "prediction"),
}
# A label's name may omit the modality, but different modalities (p1_cta, p1_mra) never pair.
_MODALITIES = {"mra": "MR", "tof": "MR", "cta": "CT"}


class Pairing(NamedTuple):
    """`pairs` maps case names to files; `missing` cases have no file, `unmatched` files no case."""

    pairs: dict[str, Path]
    missing: list[str]
    unmatched: list[Path]


def pair_cases(
    cases: Iterable[str], files: Mapping[str, Path], errors: list[object] | None = None
) -> Pairing:
    """Pair each name in `cases` with at most one of `files`, which are keyed by stem.

    Equal names pair first. The rest pair if they differ only in letter case, a channel suffix,
    separators or words such as `seg`, and no other case matches the file equally well.
    Ambiguities are appended to `errors`, or raised as `CVUNetError` if it is None.
    """
    cases = list(cases)
    pairs = {case: files[case] for case in cases if case in files}
    remaining = {stem: path for stem, path in files.items() if stem not in pairs}
    ambiguous: set[str] = set()
    messages = [] if errors is None else errors
    for compute_key in (normalize_case_name, _strip_channel, _strip_content_words, _strip_modality):
        cases_by_key: dict[object, list[str]] = {}
        stems_by_key: dict[object, list[str]] = {}
        for groups, names in ((cases_by_key, cases), (stems_by_key, remaining)):
            for name in names:
                groups.setdefault(compute_key(name), []).append(name)
        for key, stems in stems_by_key.items():
            matches = [
                (case, stem)
                for case in cases_by_key.get(key, ())
                for stem in stems
                if not _has_modality_conflict(case, stem)
            ]
            unpaired = {case for case, _ in matches} - pairs.keys() - ambiguous
            if not unpaired:
                continue
            paths = [remaining.pop(stem) for stem in sorted({stem for _, stem in matches})]
            if len(matches) == 1:
                pairs[unpaired.pop()] = paths[0]
                continue
            ambiguous |= unpaired
            messages.append(
                f"The cases {sorted({case for case, _ in matches})} and the files "
                f"{[path.name for path in paths]} cannot be paired unambiguously. "
                "Give each file the name of its case."
            )
    if errors is None:
        raise_errors("The pairing of cases and files", messages)
    return Pairing(
        {case: pairs[case] for case in cases if case in pairs},
        [case for case in cases if case not in pairs and case not in ambiguous],
        list(remaining.values()),
    )


def _strip_channel(name: str) -> str:
    return normalize_case_name(name).removesuffix("_0000")


def _strip_content_words(name: str) -> tuple[str, ...]:
    # Strip a channel suffix only after a digit: in case_0000, 0000 is the case number.
    name = re.sub(r"(\d.*)_0000(?=$|\D+$)", r"\1", normalize_case_name(name))
    words = re.findall(r"\d+|[^\W\d_]+|[^\w\s.()-]", name)
    return tuple(word for word in words if word not in _CONTENT_WORDS)


def _strip_modality(name: str) -> tuple[str, ...]:
    return tuple(word for word in _strip_content_words(name) if word not in _MODALITIES)


def _has_modality_conflict(case: str, stem: str) -> bool:
    first, second = (
        {_MODALITIES[word] for word in _strip_content_words(name) if word in _MODALITIES}
        for name in (case, stem)
    )
    return bool(first and second and first != second)
