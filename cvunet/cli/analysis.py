"""Commands that evaluate, compare, inspect and measure."""

from pathlib import Path

from cvunet.cli import common
from cvunet.cli.common import DATASET_HELP, Arguments, Parser, define_command, get_options


def _create_evaluate_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_evaluate",
        "Score predictions against references: OUT/metrics.csv and OUT/summary.json.",
        "-ref labelsTs -pred masks -o evaluation --pictures",
    )
    add = parser.add_argument
    add("-ref", required=True, metavar="DIR", help="the reference label maps")
    add("-pred", required=True, metavar="DIR", help="the predictions, named as their references")
    common.add_output_option(parser)
    add("-l", dest="labels", nargs="+", type=int, metavar="VALUE", help="default: every label")
    add_label_source = parser.add_mutually_exclusive_group().add_argument
    add_label_source(
        "--label-names",
        nargs="+",
        type=common.parse_label_name,
        metavar="NAME=VALUE",
        help="the value of each label; segments of that name are mapped to it",
    )
    add_label_source("-djfile", type=Path, help="the dataset.json of references outside a dataset")
    add("--predicted-only", action="store_true", help="skip references without a prediction")
    add("--pictures", action="store_true", help="plot each case's errors in OUT/CASE.png")
    common.add_workers_option(parser)
    return parser


@define_command(_create_evaluate_parser)
def run_evaluate(arguments: Arguments) -> None:
    """Run `cvunet_evaluate`."""
    from cvunet.core.labels import LabelSet
    from cvunet.datasets.dataset_json import read_description
    from cvunet.workflows.evaluate import evaluate

    options = get_options(arguments, exclude=["ref", "pred", "djfile", "label_names", "pictures"])
    if arguments.djfile:
        options["label_set"] = read_description(arguments.djfile).labels
    elif arguments.label_names:
        options["label_set"] = LabelSet.from_names(dict(arguments.label_names))
    if arguments.pictures:
        from cvunet.reports.overlap_views import write_overlap_figure

        options["write_picture"] = write_overlap_figure
    evaluate(arguments.ref, arguments.pred, **options)


def _create_compare_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_compare",
        "Compare models statistically: OUT/report.html, statistics.json, table.csv and table.tex.",
        "evaluations/unet evaluations/swin -o comparison",
    )
    add = parser.add_argument
    add("evaluations", nargs="+", metavar="EVALUATION", help="cvunet_evaluate's output directories")
    common.add_output_option(parser)
    add("--names", nargs="+", metavar="NAME", help="one per model (default: the directory names)")
    return parser


@define_command(_create_compare_parser)
def run_compare(arguments: Arguments) -> None:
    """Run `cvunet_compare`."""
    from cvunet.workflows.compare import compare

    compare(**get_options(arguments))


def _create_inspect_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_inspect",
        "Describe a dataset and check its scans and labels: OUT/report.html, OUT/inspection.csv.",
        "MyStudy -o inspection",
    )
    parser.add_argument("dataset", help=DATASET_HELP)
    common.add_output_option(parser)
    common.add_workers_option(parser)
    return parser


@define_command(_create_inspect_parser)
def run_inspect(arguments: Arguments) -> int:
    """Run `cvunet_inspect`. Return 1 if a case that is not excluded has an error."""
    from cvunet.workflows.inspect_dataset import inspect_dataset

    cases = inspect_dataset(**get_options(arguments))
    return int(any(case.error and not case.excluded for case in cases))


def _create_analyze_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_analyze",
        "Measure vessel masks: OUT/vessels.csv, and for each case a page with a 3D view\n"
        "(CASE.html), its branches (.branches.csv), graph (.graphml) and surface (.ply).",
        "-i scans -seg masks -o analysis",
        "-i scans -seg masks -findings aneurysms -o analysis",
    )
    add = parser.add_argument
    add("-i", dest="input", metavar="IN", help="the scans; without them, pages show only the masks")
    add("-seg", required=True, metavar="DIR", help="the masks, named as their cases, or one mask")
    common.add_output_option(parser)
    add("-findings", metavar="DIR", help="mark the aneurysm findings in this directory")
    common.add_series_option(parser)
    common.add_workers_option(parser)
    return parser


@define_command(_create_analyze_parser)
def run_analyze(arguments: Arguments) -> None:
    """Run `cvunet_analyze`."""
    from cvunet.workflows.analyze import analyze

    analyze(arguments.input, arguments.seg, **get_options(arguments, exclude=["input", "seg"]))
