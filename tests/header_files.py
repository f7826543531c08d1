"""Minimal NRRD and MetaImage files with given header fields."""

NRRD_HEADER = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\n{}\n\n"
NRRD_AXES = "space: LPS\nspace directions: (2,0,0) (0,3,0) (0,0,4)\nspace origin: (1,1,1)"
MHA_HEADER = "NDims = 3\nDimSize = 2 2 2\nElementType = MET_UCHAR\n{}\nElementDataFile = LOCAL\n"
MHA_AXES = "TransformMatrix = 1 0 0 0 1 0 0 0 1\nElementSpacing = 2 3 4\nOffset = 1 1 1"


def save_with_fields(path, fields):
    header = NRRD_HEADER if path.suffix == ".nrrd" else MHA_HEADER
    path.write_bytes(header.format(fields).encode() + bytes(range(8)))
    return path
