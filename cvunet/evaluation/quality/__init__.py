"""Image quality scores and label checks for the dataset page."""
