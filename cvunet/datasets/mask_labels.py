"""The label set of a batch of mask files."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from cvunet.core.errors import CVUNetError
from cvunet.core.labels import LabelSet
from cvunet.core.parallel import capture_error
from cvunet.datasets.manifest import Manifest
from cvunet.io.label_maps import infer_label_set, is_segment_file


def infer_batch_labels(
    paths: Iterable[Path], preferred: LabelSet | None = None, *, extend: bool = False
) -> LabelSet | None:
    """Infer labels from segment names. Skip unreadable files, which fail as their own cases."""
    probe = capture_error(is_segment_file)
    readable = [path for path in paths if not isinstance(probe(path), CVUNetError)]
    return infer_label_set(readable, preferred, extend=extend)


def infer_output_labels(masks: Mapping[str, Path], output_directory: Path) -> LabelSet | None:
    """Infer the labels of `masks`, keeping the values of the other cases in `output_directory`."""
    entries = Manifest(output_directory).files.values()
    recorded = [each.provenance.labels for each in entries if each.case not in masks]
    # Each run extends the earlier label set, so the largest one contains all others.
    earlier = max(filter(None, recorded), key=lambda labels: labels.class_count, default=None)
    return infer_batch_labels(masks.values(), earlier, extend=True)
