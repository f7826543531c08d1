"""DICOM: file detection, series selection, volume assembly, and encoding of results."""
