"""Writers of a run's log.csv and progress.png."""

from collections.abc import Sequence
from pathlib import Path

from cvunet.core.storage import write_atomically
from cvunet.io.tables import write_table
from cvunet.training.state import EpochRecord


def write_log(directory: Path, history: Sequence[EpochRecord]) -> None:
    """Write log.csv in `directory`, with one row per epoch."""
    write_table(directory / "log.csv", list(map(dict, history)), EpochRecord.model_fields)


def draw_progress(directory: Path, history: Sequence[EpochRecord]) -> None:
    """Plot the loss, validation Dice and learning rate to progress.png in `directory`."""
    from matplotlib.figure import Figure

    panels = {"loss": "Training loss", "validation_dice": "Validation Dice"}
    if all(record.validation_dice is None for record in history):
        del panels["validation_dice"]
    panels["learning_rate"] = "Learning rate"
    figure = Figure(figsize=(4 * len(panels), 3.2), layout="tight")
    for axes, (field, title) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        points = [(record.epoch, getattr(record, field)) for record in history]
        axes.plot(*zip(*(each for each in points if each[1] is not None), strict=True), marker=".")
        axes.set(title=title, xlabel="Epoch")
        axes.grid(alpha=0.3)
    with write_atomically(directory / "progress.png") as partial_path:
        figure.savefig(partial_path, dpi=90)
