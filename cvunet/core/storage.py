"""Atomic writes, content digests and versioned JSON records."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from cvunet.core.errors import CVUNetError

PathLike = str | os.PathLike[str]
# The version of every stored file. Incrementing it requires a tested migration.
FORMAT_VERSION = 1
DIGEST_LENGTH = 16
_PARTIAL_PREFIX = ".partial-"


def _make_partial_path(path: Path) -> Path:
    return path.with_name(f"{_PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")


def remove_path(path: Path) -> None:
    """Delete `path`. A directory is renamed first, so that the deletion appears atomic."""
    if path.is_dir() and not path.is_symlink():
        is_partial = path.name.startswith(_PARTIAL_PREFIX)
        shutil.rmtree(path if is_partial else path.rename(_make_partial_path(path)))
    else:
        path.unlink(missing_ok=True)


def remove_partial_files(directory: Path, names: Collection[str] | None = None) -> None:
    """Delete the partial files of `names` (None: all) that killed runs left in `directory`.

    No running process may be writing them.
    """
    for path in directory.glob(f"{_PARTIAL_PREFIX}*"):
        if names is None or path.name.split("-", 2)[-1] in names:
            remove_path(path)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden path for a file or directory, and rename it to `path` on success."""
    partial_path = _make_partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial_path
            partial_path.replace(path)
        finally:
            remove_path(partial_path)
    except OSError as error:
        # NumPy reports a full disk as a short write, with no error number.
        raise CVUNetError(
            f"{path} cannot be written: {error.strerror or 'the disk may be full'}. Check the free "
            "space and the permissions, and rerun."
        ) from error


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    write_bytes(path, text.encode())


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically. NaN and infinity raise `ValueError`."""
    write_text(path, _format_json(content) + "\n")


def _format_json(content: Any, indent: str = "") -> str:
    """Serialize `content` with one key per line, keeping short lists on a single line.

    `json.dumps(indent=2)` would spread every triple in a plans file over five lines.
    """
    single_line = json.dumps(content, ensure_ascii=False, allow_nan=False)
    inner_indent = indent + "  "
    if isinstance(content, dict) and content:
        lines = [
            f"{inner_indent}{_format_json(str(key))}: {_format_json(value, inner_indent)}"
            for key, value in content.items()
        ]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(content, list | tuple) and len(single_line) > 80:
        lines = [inner_indent + _format_json(item, inner_indent) for item in content]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return single_line


def read_json(path: Path) -> Any:
    """Parse `path`. Raise `CVUNetError` if it is unreadable, invalid or has conflicting keys."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if content.setdefault(key, value) != value:
                raise ValueError(f"the key '{key}' occurs twice, with different values")
        return content

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=build_object)
    except OSError as error:
        raise CVUNetError(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise CVUNetError(
            f"{path} is not valid UTF-8 JSON: {error}. Correct it, or save it as UTF-8."
        ) from error


def compute_digest(*parts: Any) -> str:
    """Return a truncated SHA-256 of the JSON serialization of `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def compute_file_digest(path: Path) -> str:
    """Return a truncated SHA-256 of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


def check_format_version(path: Path, version: object, supported: int) -> None:
    """Raise `CVUNetError` if the `version` stored in `path` is newer than `supported`."""
    if isinstance(version, int) and version > supported:
        raise CVUNetError(
            f"{path} has format version {version}, and this cvunet reads up to {supported}. "
            "Upgrade cvunet."
        )


class FrozenModel(BaseModel):
    """Typed, immutable settings. An unknown key is an error, so that typos are not ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def copy_with(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied."""
        return type(self)(**{**dict(self), **changes})


class VersionedModel(FrozenModel):
    """A model that is stored in its own JSON file, with a format version."""

    format_version: int = FORMAT_VERSION

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read and validate `path`. Raise `CVUNetError` listing every invalid setting."""
        content = read_json(path)
        if isinstance(content, dict):
            supported = cls.model_fields["format_version"].default
            check_format_version(path, content.get("format_version"), supported)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            details = [(".".join(map(str, item["loc"])), item["msg"]) for item in error.errors()]
            listing = "".join(f"\n  - {key}: {message}" for key, message in details)
            raise CVUNetError(f"{path} has invalid settings:{listing}") from error
