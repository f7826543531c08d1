"""Parsing of NRRD and MetaImage headers, whose missing fields SimpleITK replaces with defaults."""

import re
from pathlib import Path

NRRD_EXTENSIONS = (".nrrd", ".nhdr")
METAIMAGE_EXTENSIONS = (".mha", ".mhd")


def read_header_fields(path: Path) -> dict[str, str]:
    """Return the header fields by lowercase name, or an empty dictionary for another format."""
    fields: dict[str, str] = {}
    is_nrrd = path.suffix.lower() in NRRD_EXTENSIONS
    if not is_nrrd and path.suffix.lower() not in METAIMAGE_EXTENSIONS:
        return fields
    with path.open("rb") as file:
        for line in file:
            text = line.decode(errors="replace").strip()
            if (is_nrrd and not text) or "elementdatafile" in fields:
                break
            if match := re.match(r"([^#:=]+?)\s*(?::=|:|=)\s*(.*)", text):
                fields[match[1].lower()] = match[2]
    return fields
