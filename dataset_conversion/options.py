"""The command line that all converters share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cvunet.cli.common import (
    SEED,
    Arguments,
    Parser,
    add_overwrite_option,
    create_parser,
    define_command,
)
from cvunet.datasets.dataset import Case
from cvunet.datasets.dataset_writing import resolve_new_dataset
from cvunet.workflows.import_dataset import import_cases

TEST_FRACTION = 0.2


def create_conversion_parser(
    dataset: str, description: str, example: str, *, has_test_set: bool = False
) -> Parser:
    """Create a parser with --images and --labels if `example` uses them, else with `download`.

    There is no --seed if the download defines the test set (`has_test_set`).
    """
    parser = create_parser(f"python convert_{dataset.lower()}.py", description, example)
    add = parser.add_argument
    if "--images" in example:
        add("--images", required=True, type=Path, metavar="DIR", help="the directory of scans")
        add("--labels", required=True, type=Path, metavar="DIR", help="the directory of labels")
        add("--metadata", type=Path, metavar="CSV", help="columns: case, and patient, age, sex, …")
    else:
        add("download", type=Path, help="the downloaded directory")
    add("--name", default=dataset, help=f"the new dataset's name or path (default: {dataset})")
    if not has_test_set:
        add("--seed", type=SEED, default=0, help="the seed of the 8:2 test split by patient")
    add_overwrite_option(parser)
    return parser


def define_converter(*description: Any, **options: bool) -> Callable[..., Any]:
    """Return the `define_command` decorator for `create_conversion_parser(*description)`."""
    return define_command(lambda: create_conversion_parser(*description, **options))


def write_dataset(arguments: Arguments, cases: Sequence[Case], **options: Any) -> None:
    """Import `cases` as the dataset that `arguments` names. `options` go to `import_cases`."""
    inputs = filter(None, map(vars(arguments).get, ("download", "images", "labels", "metadata")))
    directory = resolve_new_dataset(arguments.name, overwrite=arguments.overwrite, inputs=inputs)
    if "test_cases" not in options:
        options |= {"test_share": TEST_FRACTION, "seed": arguments.seed}
    import_cases(directory, cases, **{"channel_names": ["TOF-MRA"], **options})
