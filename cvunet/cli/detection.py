"""Commands that size and evaluate a detection trial."""

from cvunet.cli import common
from cvunet.cli.common import POSITIVE_FRACTION, Arguments, Parser, define_command, get_options
from cvunet.evaluation.targets import SENSITIVITY_TARGET, SPECIFICITY_TARGET, Target

DEFAULT_TARGETS = {"sensitivity": SENSITIVITY_TARGET, "specificity": SPECIFICITY_TARGET}


def _add_targets(parser: Parser) -> None:
    for name, target in DEFAULT_TARGETS.items():
        for flag, default, description in (
            (f"--{name}", target.value, f"target for patient {name}"),
            (f"--{name}-margin", target.margin, "maximum half-width of its 95%% interval"),
        ):
            text = f"{description} (default: {default})"
            parser.add_argument(
                flag, type=POSITIVE_FRACTION, default=default, metavar="P", help=text
            )


def _create_evaluate_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_evaluate_detection",
        "Score findings against aneurysm masks: OUT/summary.json and OUT/report.html.",
        "-ref labelsTs -pred findings -o evaluation",
        "-ref labelsTs -pred findings -o evaluation --rule adam",
    )
    add = parser.add_argument
    add("-ref", required=True, metavar="DIR", help="the reference masks; empty for negative cases")
    add("-pred", required=True, metavar="DIR", help="CASE.findings.json for each reference")
    common.add_output_option(parser)
    add("--rule", choices=["box", "adam"], default="box", help="matching rule (default: box)")
    add("-l", dest="labels", nargs="+", type=int, metavar="VALUE", help="aneurysm label values")
    help_text = "a value to ignore, besides the dataset's treated aneurysms and 2 with --rule adam"
    add("--ignore-label", type=common.POSITIVE_INT, metavar="VALUE", help=help_text)
    help_text = "CSV or .xlsx with the columns case, location, x_lps_mm, y_lps_mm, z_lps_mm"
    add("--locations", metavar="TABLE", help=help_text)
    add("--predicted-only", action="store_true", help="skip references without a findings file")
    _add_targets(parser)
    common.add_workers_option(parser)
    return parser


@define_command(_create_evaluate_parser)
def run_evaluate_detection(arguments: Arguments) -> None:
    """Run `cvunet_evaluate_detection`."""
    from cvunet.workflows.evaluate_detection import evaluate_detection

    options = get_options(arguments, exclude=["ref", "pred"])
    for name in DEFAULT_TARGETS:
        options[name] = Target(options[name], options.pop(f"{name}_margin"))
    evaluate_detection(arguments.ref, arguments.pred, **options)


def _create_sample_size_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_sample_size",
        "Print how many examinations with and without an aneurysm a trial needs.",
        "--sensitivity 0.87 --sensitivity-margin 0.06 --specificity 0.92 "
        "--specificity-margin 0.04 --dropout 0.1",
    )
    _add_targets(parser)
    help_text = "expected fraction of unusable examinations (default: 0)"
    parser.add_argument("--dropout", type=common.FRACTION, default=0.0, metavar="P", help=help_text)
    return parser


@define_command(_create_sample_size_parser)
def run_sample_size(arguments: Arguments) -> None:
    """Run `cvunet_sample_size`: print Wald's sample sizes, then the exact ones."""
    from cvunet.evaluation.trial_statistics import sample_size

    def print_sizes(dropout: float, exact: bool, indent: str = "") -> None:
        for group, target, margin in (
            ("with an aneurysm", arguments.sensitivity, arguments.sensitivity_margin),
            ("without", arguments.specificity, arguments.specificity_margin),
        ):
            size = sample_size(target, margin, dropout, exact=exact)
            print(f"{indent}Examinations {group}: {size}")

    print_sizes(arguments.dropout, exact=False)
    print("The sizes above use Wald's interval. The exact (Clopper-Pearson) one needs:")
    print_sizes(0, exact=True, indent="  ")
    if arguments.dropout:
        print("To reach the exact sizes after dropout, enroll:")
        print_sizes(arguments.dropout, exact=True, indent="  ")
