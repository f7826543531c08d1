"""Checksums of a cache entry's files, to detect corruption."""

import zlib
from pathlib import Path

from cvunet.core.errors import CVUNetError
from cvunet.core.storage import read_json, write_json

_FILE_NAME = "seal.json"
_CHUNK_BYTES = 2**22


def write_checksums(directory: Path) -> None:
    """Record the size, modification time and CRC-32 of each file in `directory`."""
    files = sorted(directory.glob("[!.]*"))
    write_json(
        directory / _FILE_NAME,
        {file.name: [_get_file_state(file), _compute_checksum(file)] for file in files},
    )


def verify_checksums(directory: Path) -> bool:
    """Return whether the files in `directory` match their recorded checksums.

    A file is read only if its size or modification time changed, as happens in a copy.
    """
    try:
        record = read_json(directory / _FILE_NAME)
        changed_names = [
            name
            for name, (state, _) in record.items()
            if _get_file_state(directory / name) != state
        ]
        if not record or any(
            _compute_checksum(directory / name) != record[name][1] for name in changed_names
        ):
            return False
    except (CVUNetError, OSError, AttributeError, TypeError, ValueError):
        return False
    if changed_names:
        updates = {
            name: [_get_file_state(directory / name), record[name][1]] for name in changed_names
        }
        write_json(directory / _FILE_NAME, record | updates)
    return True


def _get_file_state(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def _compute_checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
