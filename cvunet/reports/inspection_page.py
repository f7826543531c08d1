"""The HTML report of a dataset: distributions, participants, quality scores and label checks."""

import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator

from cvunet.datasets.dataset import RawDataset
from cvunet.evaluation.metrics import summarize_sample
from cvunet.evaluation.quality.case_inspection import InspectedCase
from cvunet.evaluation.quality.flags import MEASURES, MIN_PEER_COUNT
from cvunet.reports import pages

LABEL_COLORS = ("#ff5a36", "#2fb8ff", "#f0e442", "#00c08b", "#e58ac0", "#e69f00", "#9d8cff")
CARD_MEASURES = ("noise", "sharpness", "ghosting", "motion", "contrast", "vessel_volume_ml")
MAX_CATEGORIES = 10
_SEXES = {"f": "female", "female": "female", "m": "male", "male": "male"}
# A number with a decimal point or comma, optionally in years, as in DICOM's 054Y.
_QUANTITY = re.compile(r"(-?\d+(?:[.,]\d+)?)\s*(?:y|yrs?|years?)?", re.IGNORECASE)
_CATEGORICAL = ("sex", "scanner", "disease", "site", "centre", "center")


def write_inspection_page(
    path: Path, dataset: RawDataset, cases: Sequence[InspectedCase], images: Sequence[str | None]
) -> None:
    """Write the report. `images` has one thumbnail data URL, or None, per case."""
    included = [case for case in cases if not case.excluded]
    measured: dict[str, list[Any]] = {}
    for key, measure in MEASURES.items():
        if values := [value for case in included if (value := case.measures.get(key)) is not None]:
            measured[measure.title] = values
    columns = _parse_metadata(included)
    with pages.use_figure_style():
        distributions, participants = _draw_histograms(measured), _draw_histograms(columns)
    pages.write_page(
        path,
        "inspection.html",
        dataset=dataset,
        patient_count=len({case.patient for case in included}),
        legend=zip(dataset.labels.names[1:], dataset.labels.values[1:], cycle(LABEL_COLORS)),
        cases=cases,
        thumbnails=images,
        has_too_few_cases=len(cases) <= MIN_PEER_COUNT,
        measures=MEASURES,
        card_measures=CARD_MEASURES,
        distributions=distributions,
        statistics={title: _describe_values(values) for title, values in measured.items()},
        participants=participants,
        column_summaries={key: _format_column(columns[key], len(included)) for key in columns},
    )


def render_thumbnail(gray: np.ndarray, classes: np.ndarray) -> str:
    """Return a JPEG data URL of `gray` beside a copy with the `classes` overlaid."""
    rgb = np.repeat(gray[..., None].astype(np.float32), 3, axis=2)
    palette = np.array(list(map(to_rgb, LABEL_COLORS)))
    colors = palette[(classes.astype(int) - 1) % len(palette)]
    overlay = np.where(classes[..., None] > 0, 0.25 * rgb + 0.75 * colors, rgb)
    buffer = io.BytesIO()
    imsave(buffer, np.hstack([rgb, overlay]).clip(0, 1), format="jpeg", pil_kwargs={"quality": 85})
    return pages.encode_data_url(buffer.getvalue(), "jpeg")


def _parse_metadata(cases: Sequence[InspectedCase]) -> dict[str, list[Any]]:
    """Return the columns of cases.csv, as floats if numeric and otherwise as category names."""
    names = dict.fromkeys(name for case in cases for name in case.metadata)
    columns: dict[str, list[Any]] = {}
    for name in names:
        cells = [case.metadata[name] for case in cases if name in case.metadata]
        numbers = [match[1] for cell in cells if (match := _QUANTITY.fullmatch(cell))]
        is_quantity = len(numbers) == len(cells) or (name == "age" and numbers)
        if is_quantity and name not in _CATEGORICAL:
            columns[name] = [float(number.replace(",", ".")) for number in numbers]
        else:
            spellings = dict(_SEXES) if name == "sex" else {}
            columns[name] = [spellings.setdefault(cell.casefold(), cell) for cell in cells]
    return columns


def _draw_histograms(columns: Mapping[str, list[Any]]) -> str | None:
    """Draw a bar chart or histogram per column. Return a data URL, or None without columns."""
    if not columns:
        return None
    figure, all_axes = pages.create_panels(len(columns), 5, (2.5, 2.0))
    for axes, (title, values) in zip(all_axes, columns.items(), strict=True):
        if isinstance(values[0], str):
            names, counts = zip(*Counter(values).most_common(MAX_CATEGORIES)[::-1], strict=True)
            tick_labels = [name[:16] for name in names]
            axes.barh(range(len(names)), counts, color=pages.ACCENT_COLOR, tick_label=tick_labels)
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        else:
            # Binning fails if the range of the values is only rounding error.
            pad = 0.05 * (max(np.ptp(values), abs(values[0]) / 100) or 1)
            span = min(values) - pad, max(values) + pad
            axes.hist(values, bins=13, range=span, color=pages.ACCENT_COLOR, edgecolor="white")
            axes.xaxis.set_major_locator(MaxNLocator(3))
            axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.set_title(title[:30])
    return pages.embed_figure(figure)


def _describe_values(values: Sequence[float]) -> dict[str, Any]:
    summary = summarize_sample(values)
    # Round, so that the SD of constant values is displayed as 0.
    summary["sd"] = summary["sd"] and round(summary["sd"], 9)
    return {**summary, "median": np.median(values), "min": min(values), "max": max(values)}


def _format_column(values: list[Any], case_count: int) -> str:
    """Format the category counts, or the mean, SD and range, and the number of missing values."""
    if isinstance(values[0], str):
        counts = Counter(values).most_common()
        parts = [f"{name}: {count}" for name, count in counts[:MAX_CATEGORIES]]
        if rest := counts[MAX_CATEGORIES:]:
            parts.append(f"others: {sum(count for _, count in rest)}")
    else:
        summary = _describe_values(values)
        sd_text = "" if summary["sd"] is None else f" ± {summary['sd']:.3g}"
        parts = [f"mean {summary['mean']:.4g}{sd_text}", f"{min(values):g} to {max(values):g}"]
    return "; ".join(parts + [f"missing: {case_count - len(values)}"] * (len(values) < case_count))
