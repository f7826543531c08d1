"""Render self-contained HTML pages with embedded figures. User-supplied text is escaped."""

import base64
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from cvunet import __version__
from cvunet.core.geometry import ceil_divide
from cvunet.core.storage import write_text

ACCENT_COLOR, HIGHLIGHT_COLOR = "#0072b2", "#e69f00"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # dollar signs in user-supplied names are literal
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_STYLE_LOCK = threading.RLock()


@contextmanager
def use_figure_style() -> Iterator[None]:
    """Apply the report style under a lock, because matplotlib's settings are global."""
    with _STYLE_LOCK, matplotlib.rc_context(_STYLE):
        yield


def encode_data_url(content: bytes, subtype: str) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def embed_figure(figure: Figure) -> str:
    """Return `figure` as a PNG data URL."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return encode_data_url(buffer.getvalue(), "png")


def create_panels(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Any]]:
    """Create a figure with `count` axes in at most `columns` columns, each `size` inches."""
    columns = min(count, columns)
    rows = ceil_divide(count, columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="tight")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _format_number(value: float | None, format_spec: str = ".4g") -> str:
    return "–" if value is None else format(value, format_spec)


def format_p_value(value: float | None) -> str:
    return "< 0.001" if value is not None and value < 0.001 else _format_number(value, ".3f")


def write_page(path: Path, template: str, **content: Any) -> None:
    """Render the Jinja `template` with the variables in `content`, and write it to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cvunet.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _format_number, "p": format_p_value}
    write_text(path, environment.get_template(template).render(version=__version__, **content))
