"""Redaction of the patient's name, ID and birth date that a DICOM header contains."""

import re
import threading
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pydicom

from cvunet.core.storage import compute_digest

# Identifiers shorter than this match only as whole words, to avoid false substring matches.
MIN_SUBSTRING_LENGTH = 5
MIN_IDENTIFYING_LENGTH = 3
_SEPARATOR = r"[\W_]*"
# Placeholder values that anonymizers write for every patient.
_PLACEHOLDER = re.compile(
    r"(anon(ym\w*)?|unknown|none|null|na|noid|id|patient(id|name)?|removed|deidentified|0+|x+)?"
)
_parser_lock = threading.RLock()


@contextmanager
def disable_validation() -> Iterator[None]:
    """Suppress pydicom's warnings, which quote values and paths that may identify the patient."""
    with (
        _parser_lock,
        pydicom.config.disable_value_validation(),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@dataclass(frozen=True, repr=False)
class Identifiers:
    """A patient's identifiers. They are never written to a file or a message."""

    names: tuple[str, ...]
    ids: tuple[str, ...]
    birth_date: str

    @classmethod
    def from_dataset(cls, dataset: pydicom.Dataset) -> "Identifiers":
        names = "PatientName", "OtherPatientNames", "PatientBirthName"
        ids = [dataset.get("PatientID"), dataset.get("OtherPatientIDs")]
        ids += [item.get("PatientID") for item in dataset.get("OtherPatientIDsSequence") or ()]
        return cls(
            tuple(str(dataset.get(keyword) or "") for keyword in names),
            tuple(str(value or "") for value in ids),
            re.sub(r"\D", "", str(dataset.get("PatientBirthDate") or "")),
        )

    def compute_subject_key(self) -> str | None:
        """Return a digest of PatientID, or None if it is empty or a placeholder."""
        is_placeholder = _PLACEHOLDER.fullmatch("".join(_split_words(self.ids[0])))
        return None if is_placeholder else compute_digest(self.ids[0].strip().casefold())

    def redact(self, text: str, *, single_words: bool = True) -> str:
        """Replace the identifiers in `text`; with `single_words`, each word of a name too."""
        text = self._compile_pattern(single_words).sub("…", unicodedata.normalize("NFC", text))
        return "".join(filter(str.isprintable, text))

    def is_found_in(self, text: str) -> bool:
        """Return whether `text` contains `MIN_IDENTIFYING_LENGTH` or more identifier characters."""
        matches = self._compile_pattern().findall(unicodedata.normalize("NFC", text))
        return len("".join(matches)) >= MIN_IDENTIFYING_LENGTH

    def _compile_pattern(self, single_words: bool = True) -> re.Pattern[str]:
        decomposed = (unicodedata.normalize("NFD", name) for name in self.names)
        unaccented = [re.sub("[\u0300-\u036f]", "", name) for name in decomposed]
        names = [_split_words(name) for name in (*self.names, *unaccented)]
        ids = [_split_words(value) for value in self.ids]
        phrases = [*names, *(words[::-1] for words in names), *ids]
        if single_words:
            phrases += [[word] for words in names for word in words]
            phrases += [[word] for words in ids for word in words if not word.isalpha()]
            phrases += [[digits] for digits in re.findall(r"\d{5,}", " ".join(self.ids))]
        if match := re.fullmatch(r"([12]\d{3})(\d\d)(\d\d)", self.birth_date):
            year, month, day = match.groups()
            phrases += [[year, month, day], [day, month, year], [month, day, year]]
        patterns = [
            _SEPARATOR.join(words)
            if len(text) >= MIN_SUBSTRING_LENGTH
            else rf"(?<![^\W_]){_SEPARATOR.join(words)}(?![^\W_])"
            for words in sorted(phrases, key=lambda words: -len("".join(words)))
            if len(text := "".join(words)) > 1 and not _PLACEHOLDER.fullmatch(text)
        ]
        return re.compile("|".join(patterns) or "(?!)", re.IGNORECASE)


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())
