"""The manifest of an output directory: the files that cvunet wrote, and their provenance.

A command claims its file names before any work, writes into a staging directory, and commits:

    report = Claim(["summary.json"])
    with claim_outputs(directory, "evaluation", [report], overwrite=overwrite) as outputs:
        write_json(outputs.staging / "summary.json", compute_summary())
        outputs.commit(report)

During a run, the manifest is a journal of one JSON object per line, so a commit costs the same at
any case count. It is compacted to a single object when the run ends.
"""

import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from cvunet.core import storage
from cvunet.core.errors import CVUNetError, raise_errors
from cvunet.core.storage import FORMAT_VERSION, FrozenModel, compute_file_digest, remove_path
from cvunet.datasets.case_files import MANIFEST_NAME, format_list
from cvunet.datasets.provenance import CaseInput, Provenance

# The result kind shared by predict, ensemble and postprocess.
PREDICTION_KIND = "prediction"
_STAGING_PREFIX, _STAGING_LOCK = ".partial-staging-", ".lock"


class Entry(FrozenModel):
    """The manifest's record of one file.

    Attributes:
        kind: The result type. A command replaces only files of its own kind.
        case: None for a file of the whole directory, such as a table.
        digests: Digest of the content that cvunet wrote; during a commit, also the previous one.
        stale: A later run was to replace the file, and failed or was interrupted.
    """

    kind: str
    case: str | None = None
    digests: tuple[str, ...]
    provenance: Provenance = Provenance()
    stale: bool = False


class _Update(FrozenModel):
    """One line of the journal. A null entry removes the file from the manifest."""

    format_version: int = FORMAT_VERSION
    files: dict[str, Entry | None] = {}  # noqa: RUF012  (pydantic copies defaults)
    validation_cases: dict[str, str] | None = None


class Manifest:
    """A snapshot of a directory's manifest, empty if it has none. Reading needs no lock."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.path = directory, directory / MANIFEST_NAME
        self.reload()

    def reload(self) -> None:
        """Replay the journal from disk."""
        self.files: dict[str, Entry] = {}
        self.validation_cases: dict[str, str] | None = None
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else ():
            # Skip truncated and corrupt lines. Their files are treated as user files.
            with suppress(ValueError, AttributeError):
                content = json.loads(line)
                version = content.get("format_version")
                storage.check_format_version(self.path, version, FORMAT_VERSION)
                self._apply_update(_Update.model_validate(content))

    def is_unmodified(self, name: str) -> bool:
        """Return whether the file exists with the content that cvunet wrote."""
        entry, path = self.files.get(name), self.directory / name
        return entry is not None and path.is_file() and compute_file_digest(path) in entry.digests

    def is_stale(self, name: str) -> bool:
        """Return whether the file is marked stale and the user has not edited it since."""
        return name in self.files and self.files[name].stale and self.is_unmodified(name)

    def get_provenance(self, name: str) -> Provenance:
        """Return an input file's provenance, which is empty for another tool's file.

        Raises:
            CVUNetError: If the file is stale.
        """
        if self.is_stale(name):
            raise CVUNetError(
                f"{self.directory / name} is stale: a later run that was to replace it failed or "
                "was interrupted. Rerun the command that writes it."
            )
        return self.files[name].provenance if name in self.files else Provenance()

    def _apply_update(self, update: _Update) -> None:
        for name, entry in update.files.items():
            if entry is None:
                self.files.pop(name, None)
            elif not Path(name).anchor and ".." not in Path(name).parts:
                self.files[name] = entry
        if update.validation_cases is not None:
            self.validation_cases = update.validation_cases


class ManifestCache(dict[Path, Manifest]):
    """The manifests of input directories, each read once."""

    def __missing__(self, directory: Path) -> Manifest:
        return self.setdefault(directory, Manifest(directory))

    def get_provenance(self, path: Path) -> Provenance:
        """Return the provenance of `path`. Raise `CVUNetError` if the file is stale."""
        return self[path.parent].get_provenance(path.name)

    def create_input(
        self, mask: Path, scans: Sequence[Path] = (), series: str | None = None
    ) -> CaseInput:
        """Return the `CaseInput` for `mask`, with the source scan that its manifest records."""
        entry = self[mask.parent].files.get(mask.name)
        return CaseInput(scans, mask, entry.provenance.source if entry else None, series)


@dataclass(frozen=True)
class Claim:
    """File names that are committed together, in this order.

    With `case_input`, files that were computed from another scan are not replaced.
    """

    names: Sequence[str]
    case: str | None = None
    case_input: CaseInput | None = None


def _get_file_state(path: Path) -> tuple[int, ...] | None:
    """Return the inode, size and modification time of `path`, or None if it is missing."""
    status = path.lstat() if os.path.lexists(path) else None
    return None if status is None else (status.st_ino, status.st_size, status.st_mtime_ns)


def _get_file_id(path: Path) -> tuple[int, int]:
    """Return an ID that is equal for links to one file and for case-insensitive spellings."""
    status = path.stat()
    return status.st_dev, status.st_ino


class OutputDirectory(Manifest):
    """Write access to a directory for one kind of result. Use it through `claim_outputs`."""

    staging: Path

    def __init__(
        self, directory: Path, kind: str, *, inputs: Iterable[Path] = (), overwrite: bool = False
    ) -> None:
        super().__init__(directory)
        self.kind, self.overwrite = kind, overwrite
        self.lock = FileLock(directory / ".cvunet-manifest.lock")
        self._input_ids = {_get_file_id(path) for path in inputs if path.exists()}
        self._checked_states: dict[str, tuple[int, ...] | None] = {}
        self._names_by_case: dict[str | None, list[str]] = defaultdict(list)
        for name, entry in self.files.items():
            if entry.kind == kind:
                self._names_by_case[entry.case].append(name)

    def check_claims(self, claims: Iterable[Claim]) -> None:
        """Raise `CVUNetError` if a claimed file must not be replaced. Writes nothing."""
        conflicts = []
        for claim in claims:
            states = {name: _get_file_state(self.directory / name) for name in claim.names}
            self._checked_states |= states
            existing = [name for name, state in states.items() if state]
            for path in (self.directory / name for name in existing):
                if path.is_dir() or self._is_input(path):
                    cause = "a directory" if path.is_dir() else "an input"
                    raise CVUNetError(f"{path} is {cause} and is never replaced. Use another -o.")
            if not self.overwrite and (conflict := self._find_conflict(claim, existing)):
                conflicts.append(conflict)
        if conflicts:
            listing = format_list(conflicts, "\n  - ")
            raise CVUNetError(
                f"Files in {self.directory} would be replaced:\n  - {listing}\nUse another -o, "
                "move them, or pass --overwrite (overwrite=True in Python)."
            )

    def commit(self, claim: Claim, provenance: Provenance | None = None) -> None:
        """Move the claim's staged files into the directory, and remove its case's older files."""
        entries = {
            name: self._create_entry(self.staging / name, claim.case, provenance)
            for name in claim.names
            if (self.staging / name).is_file()
        }
        with self.lock:
            errors = [
                f"{self.directory / name} changed during this run, so it is not replaced."
                for name in (() if self.overwrite else claim.names)
                if _get_file_state(self.directory / name) not in (None, self._checked_states[name])
            ]
            raise_errors(str(self.directory), errors)
            previous = {
                name: self.files[name]
                for name in (*self._names_by_case[claim.case], *claim.names)
                if name in self.files and self._is_disposable(name)
            }
            obsolete = [name for name in (*previous, *claim.names) if name not in entries]
            # Write-ahead record: after a kill, the old and the new digest both count as stale.
            pending = previous | {
                name: entry.copy_with(digests=(*entry.digests, *previous.get(name, entry).digests))
                for name, entry in entries.items()
            }
            self._append_stale_entries(pending)
            for name in obsolete:
                (self.directory / name).unlink(missing_ok=True)
            for name in entries:
                (self.directory / name).parent.mkdir(exist_ok=True)
                (self.staging / name).replace(self.directory / name)
            self._append_update(dict.fromkeys(obsolete) | entries)

    def list_cases(self) -> set[str]:
        """Return the cases that had files of this kind when the run started."""
        return {case for case in self._names_by_case if case is not None}

    def list_files(self, case: str | None) -> dict[str, Entry]:
        """Return the entries of this kind that a case had when the run started."""
        return {name: self.files[name] for name in self._names_by_case[case] if name in self.files}

    def mark_stale(self, cases: Iterable[str]) -> None:
        """Mark the cases' files as superseded, until a commit replaces them."""
        files = {name: entry for case in cases for name, entry in self.list_files(case).items()}
        if files:
            self._append_stale_entries(files)

    def rename_file(self, name: str, new_name: str) -> None:
        """Rename a recorded file, unless `new_name` exists."""
        if not os.path.lexists(self.directory / new_name):
            self._append_update({new_name: self.files[name]})
            (self.directory / name).rename(self.directory / new_name)
            self._append_update({name: None})

    def discard_cases(self, cases: Iterable[str | None] | None = None) -> None:
        """Remove the unmodified files of `cases`, or of all cases if None."""
        for case in list(self._names_by_case) if cases is None else cases:
            if self.list_files(case):
                self.commit(Claim((), case))

    def record_files(self, names: Iterable[str], case: str | None = None) -> None:
        """Record the existing files among `names`, which cvunet wrote without a commit."""
        paths = {name: path for name in names if (path := self.directory / name).is_file()}
        self._append_update({name: self._create_entry(paths[name], case, None) for name in paths})

    def record_validation_cases(self, digests: Mapping[str, str]) -> None:
        """Store the input digest of each case that a fold was validated on."""
        self._append_update({}, validation_cases=digests)

    @contextmanager
    def open(self) -> Iterator["OutputDirectory"]:
        """Remove the partial files of killed runs, and create the `staging` directory."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with self.lock:
            self._remove_abandoned_staging()
            names = {*self._checked_states, *self.files, MANIFEST_NAME}
            storage.remove_partial_files(self.directory, names)
            self._compact_journal()
            self.staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=self.directory))
            (staging_lock := FileLock(self.staging / _STAGING_LOCK)).acquire()
        try:
            yield self
        finally:
            with self.lock:
                staging_lock.release()
                remove_path(self.staging)
                self._compact_journal()

    def _remove_abandoned_staging(self) -> None:
        for staging in self.directory.glob(f"{_STAGING_PREFIX}*"):
            # A concurrent run holds its lock, and another user's run denies access.
            with suppress(Timeout, PermissionError):
                with FileLock(staging / _STAGING_LOCK, timeout=0):
                    pass
                remove_path(staging)

    def _is_input(self, path: Path) -> bool:
        return path.exists() and _get_file_id(path) in self._input_ids

    def _find_conflict(self, claim: Claim, existing: Sequence[str]) -> str | None:
        """Return why one of the `existing` files must not be replaced, or None."""
        for name in existing:
            path, entry = self.directory / name, self.files.get(name)
            if entry is None:
                return f"{path} was not written by cvunet, or by a version before manifests."
            if entry.kind != self.kind or entry.case != claim.case:
                return f"{path} has another result kind ({entry.kind})."
            if not self.is_unmodified(name):
                return f"{path} was edited after cvunet wrote it."
        if claim.case_input:
            sources = {
                self.files[name].provenance.source: self.directory / name
                for name in (*self._names_by_case[claim.case], *existing)
                if (self.directory / name).exists()
            }
            for source, path in sources.items():
                if source and not claim.case_input.matches_source(source):
                    origin = "study" if source.study_digest else "scan"
                    return f"{path} is the result of another {origin} with the same case name."
        return None

    def _is_disposable(self, name: str) -> bool:
        """Return whether a recorded file is missing, or is unmodified and not an input."""
        path = self.directory / name
        return not os.path.lexists(path) or (self.is_unmodified(name) and not self._is_input(path))

    def _create_entry(self, path: Path, case: str | None, provenance: Provenance | None) -> Entry:
        digests, provenance = (compute_file_digest(path),), provenance or Provenance()
        return Entry(kind=self.kind, case=case, digests=digests, provenance=provenance)

    def _append_stale_entries(self, files: Mapping[str, Entry]) -> None:
        self._append_update({name: entry.copy_with(stale=True) for name, entry in files.items()})

    def _append_update(self, files: Mapping[str, Entry | None], **fields: object) -> None:
        update = _Update(files=files, **fields)
        with self.lock, self.path.open("a", encoding="utf-8") as journal:
            # The leading newline ends a line that a killed run left truncated.
            journal.write(f"\n{_serialize_update(update)}")
            self._apply_update(update)

    def _compact_journal(self) -> None:
        if self.path.exists():
            self.reload()
            files = dict(sorted(self.files.items()))
            update = _Update(files=files, validation_cases=self.validation_cases)
            storage.write_text(self.path, _serialize_update(update) + "\n")


def _serialize_update(update: _Update) -> str:
    content = update.model_dump(mode="json", exclude_defaults=True)
    return json.dumps({"format_version": FORMAT_VERSION, **content})


@contextmanager
def claim_outputs(
    directory: Path,
    kind: str,
    claims: Iterable[Claim],
    *,
    inputs: Iterable[Path] = (),
    overwrite: bool = False,
) -> Iterator[OutputDirectory]:
    """Check that the claimed files may be written, and open the directory for commits.

    Args:
        directory: The output directory, created if needed.
        kind: The kind of result, such as "evaluation".
        claims: Every file that the run may write.
        inputs: Files that are never replaced, even with `overwrite`.
        overwrite: Replace files that cvunet did not write, that were edited, or that came from
            another scan.

    Raises:
        CVUNetError: On entry, if a claimed file must not be replaced.
    """
    outputs = OutputDirectory(directory, kind, inputs=inputs, overwrite=overwrite)
    outputs.check_claims(claims)
    with outputs.open():
        yield outputs


def discard_outputs(directory: Path, kind: str, cases: Iterable[str] | None = None) -> None:
    """Remove the unmodified files of one kind, for `cases` or all, before they are recomputed."""
    with claim_outputs(directory, kind, ()) as outputs:
        outputs.discard_cases(cases)
