"""Grouping of cases by subject.

A case has keys from its name, its DICOM header and its table row. Cases that share a key, directly
or transitively, are one subject. Keys identify people, so they are never written or logged.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from cvunet.core.console import log
from cvunet.datasets.case_files import normalize_case_name

# The kind of identifier, and its value.
SubjectKey = tuple[str, str]
# A PatientID shared by more scans than this is treated as an anonymizer's placeholder.
MAX_SCANS_PER_PATIENT_ID = 8
_BIDS_SUBJECT = re.compile(
    r"(.*[_ -])?sub(-[a-z]*\d[a-z\d]*(?=[_. ]|-[a-z]|$)|_?\d+(?=[_ -][a-z]|$)"
    r"|-[a-z]+(?=_[a-z]+-|_(angio|tof|mra|cta)[a-z]*\d?$|_angio|$))"
    r"|.+?(?=[_ -]ses(sion)?(-[a-z\d]|_?\d))"
)
# If the prefix has no digit, as in mra_session1_p01, the subject ID follows the session.
_SESSION_BEFORE_SUBJECT = re.compile(
    r"(?!.*sub-)(?P<prefix>\D*?)[_ -]?(?<![a-z])ses(sion)?[-_]?\d+[_ -](?!run|acq|echo)"
    r"(?P<subject>[a-z]*[-_]?\d+)(?![a-z\d])"
)


def normalize_identifier(text: str) -> str:
    """Normalize letter case, separators, and the zeros that spreadsheets drop or add."""
    if number := re.fullmatch(r"(\d+)([.,]0+)?", text):
        return str(int(number[1]))
    return " ".join(re.findall(r"\d+|[^\W\d_]+", normalize_case_name(text))) or text


def get_name_keys(case: str) -> set[SubjectKey]:
    """Return the subject key in a case name: `sub-01` for `sub-01_ses-2`, `P7` for `P7_ses2`."""
    name = normalize_case_name(case)
    match = _SESSION_BEFORE_SUBJECT.match(name) or _BIDS_SUBJECT.match(name)
    subject = match and " ".join(match.groupdict().values() or [match[0]])
    return {("name", normalize_identifier(subject))} if subject else set()


def group_by_keys(keys: Mapping[str, Collection[SubjectKey]]) -> dict[str, str]:
    """Map each member to the first member of its connected component."""
    members_by_key = defaultdict(list)
    for member, member_keys in keys.items():
        for key in member_keys:
            members_by_key[key].append(member)
    roots: dict[str, str] = {}
    for root in keys:
        pending = [root]
        while pending:
            if (member := pending.pop()) not in roots:
                roots[member] = root
                pending += [other for key in keys[member] for other in members_by_key.pop(key, [])]
    return {member: roots[member] for member in keys}


def select_dicom_keys(
    dicom_keys: Mapping[str, str | None], identified: Collection[str]
) -> dict[str, set[SubjectKey]]:
    """Return each case's PatientID key, omitting placeholder IDs written by an anonymizer.

    Args:
        dicom_keys: The digest of PatientID by case, or None.
        identified: The cases that have a subject key from another source.
    """
    cases_by_key = defaultdict(list)
    for case, key in dicom_keys.items():
        cases_by_key[key].append(case)
    selected: dict[str, set[SubjectKey]] = {case: set() for case in dicom_keys}
    for key, cases in cases_by_key.items():
        is_universal = len(cases) == len(dicom_keys) > 1
        is_suspect = is_universal or len(cases) > MAX_SCANS_PER_PATIENT_ID
        if key is None or (is_suspect and all(case in identified for case in cases)):
            continue
        if is_suspect or len(cases) > max(2, len(dicom_keys) / 2):
            log.warning(
                "%d cases (%s, …) have the same DICOM PatientID, possibly from an anonymizer. %s "
                "Give each case's subject in a 'patient' column of the case table.",
                len(cases),
                cases[0],
                "It is not used to group them." if is_universal else "They count as one subject.",
            )
        if not is_universal:
            selected |= {case: {("dicom", key)} for case in cases}
    return selected
