"""Classification of the case table's columns by header."""

import difflib
import re
from enum import Enum, auto


class ColumnRole(Enum):
    """The role of a column in the case table."""

    SUBJECT = auto()
    PERSON_NAME = auto()
    BIRTH_DATE = auto()
    EXCLUDE = auto()
    INCLUDE = auto()
    # Columns with these roles may appear in outputs.
    ATTRIBUTE = auto()
    # These roles are not applied. Such a column is an error if it would change a split.
    POSSIBLE_IDENTIFIER = auto()
    POSSIBLE_EXCLUDE = auto()
    POSSIBLE_INCLUDE = auto()
    OTHER = auto()


_PERSON = (
    "(patient(en|e)?|paciente|paziente|pat|pt|subject|subj|sub|sujet|participant|person|individual"
    "|proband|volunteer|患者|病人)s?"
)
_ID = "(id|ids|uid|identifier|no|nr|num|number|nummer|code|key|ref|label|index|编号)"
_PREFIX = "(anon|anonymous|anonymi[sz]ed|pseudo|study|original|hospital|unique|local|research)"
_QUALIFIER = "(anon|anonymi[sz]ed|pseudonym(i[sz]ed)?|deidentified|hash(ed)?|alias|token|uuid|guid)"
_ATTRIBUTE = (
    "age(at(scan|exam|imaging|mri))?|sex|gender|weight|height|bmi|handedness|ethnicity|race"
    "|scanner|manufacturer|vendor|model|field(strength)?|modality|sequence|protocol|site|cent(re|er)"
    "|hospital|institution|country|disease|diagnosis|pathology|group|cohort|session|visit|timepoint"
    "|masks|smoking|smoker|hypertension|diabetes|aneurysms?(count)?|rupture(d|status)|quality"
    "|nihss|mrs|gcs|wfns|hunthess|fisher|(aneurysm)?(size|diameter|location)|side|split|set|fold"
)
_SUBJECT_WORDS = ("patient", "subject", "participant")
_UNIT = "(in)?(years?|yrs?|y|kg|cm|mm?|t|tesla)"
_NOT_PERSON = (
    "scanner|site|cent(re|er)|rater|reader|annotator|protocol|series|session|visit|batch|dataset"
    "|cohort|fold|vendor|device|sequence|diagnosis|class|patent"
)
# The first pattern that matches all of the header's letters determines the role.
_PATTERNS = {
    ColumnRole.SUBJECT: rf"({_PREFIX}|{_QUALIFIER})?{_PERSON}({_ID}|{_QUALIFIER})*|p?id|pseudonym"
    rf"|{_PREFIX}?{_ID}(of|de|du)?{_PERSON}"
    rf"|({_PERSON}|{_PREFIX})?(mrn|ssn|nhs|medicalrecord){_ID}?|(anon|pseudo)[a-z]*id",
    ColumnRole.PERSON_NAME: rf"({_PERSON})?((full|first|last|sur|fore|given|family)?name|initials)"
    rf"|nameof{_PERSON}|(患者)?姓名",
    ColumnRole.BIRTH_DATE: rf"({_PERSON})?(dob|birth(date|day)?|dateofbirth|born)[dmy]*",
    ColumnRole.EXCLUDE: "(is|to)?(exclu(de|ded|sion)|excl|omit(ted)?|skip(ped)?|drop(ped)?|ignored?"
    "|reject(ed)?|discard(ed)?|removed?|withdrawn|donotuse)(case|scan|flag|yn|yesno)?",
    ColumnRole.INCLUDE: "(is|to)?(inclu(de|ded|sion)|incl|use|used|usable|keep|eligible)"
    "(case|scan|flag|yn|yesno)?",
    ColumnRole.ATTRIBUTE: rf"({_PERSON})?({_ATTRIBUTE})({_UNIT}|model|type)?",
    ColumnRole.POSSIBLE_EXCLUDE: ".*(exclu|exlu|withdr|reject|discard|dropout|排除).*"
    "|omit.*|(qc|qa)fail(ed)?|fail(ed|s)?(qc|qa|quality).*|(removed?|drop(ped)?|skip)(from|in|for).*"
    "|leaveout|unusable|bad",
    ColumnRole.POSSIBLE_INCLUDE: ".*(inclu|eligib|usable).*|(qc|qa|use(for|in)|qualitycontrol).*"
    "|valid|selected|accepted",
}


def classify_column(header: str) -> ColumnRole:
    """Return the role of the column `header`, ignoring letter case, digits and punctuation."""
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", header).casefold())
    letters = "".join(words)
    if words[:1] in (["note"], ["notes"]):
        return ColumnRole.OTHER
    if words[:1] == ["show"]:
        return ColumnRole.ATTRIBUTE
    for role, pattern in _PATTERNS.items():
        if re.fullmatch(pattern, letters):
            return role
    stem = re.sub(f"{_ID}$", "", letters)
    # Require a similar length, so that "inpatient" and "participant type" are not misspellings.
    spellings = [word for word in _SUBJECT_WORDS if abs(len(word) - len(stem)) <= 1]
    is_identifier = (
        {"id", "uid", "identifier", "mrn", "pseudonym", "accession"} & set(words)
        or re.search(f"({_PERSON}|hospital|record|chart|study|family|insurance){_ID}$", letters)
        or re.fullmatch(f"(same|unique|source)?(as)?{_PERSON}", letters)
        or difflib.get_close_matches(stem, spellings, cutoff=0.8)
    )
    if is_identifier and not re.match(_NOT_PERSON, letters):
        return ColumnRole.POSSIBLE_IDENTIFIER
    return ColumnRole.OTHER
