"""File formats: images, DICOM, tables, arrays and findings."""
