"""Commands that create and plan datasets."""

from argparse import ArgumentTypeError

from cvunet.cli import common
from cvunet.cli.common import (
    DATASET_HELP,
    NON_NEGATIVE_INT,
    POSITIVE_FLOAT,
    POSITIVE_INT,
    SEED,
    Arguments,
    Parser,
    define_command,
    get_options,
)


def _parse_label_role(text: str) -> tuple[str, str]:
    name, _, role = text.rpartition("=")
    if not (name and role):
        raise ArgumentTypeError(f"expected NAME=ROLE, such as sac=lesion, got '{text}'")
    return name, role


def _add_new_dataset_options(parser: Parser, seeded: str) -> None:
    """Add the options for writing a dataset. `seeded` completes the help text of `--seed`."""
    parser.add_argument("name", help="the new dataset's name or path")
    parser.add_argument(
        "--seed", type=SEED, default=0, help=f"random seed of {seeded} (default: 0)"
    )
    common.add_overwrite_option(
        parser, "replace a dataset of this name; only cvunet's files are deleted"
    )
    common.add_workers_option(parser)


def _create_import_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_import",
        "Create a raw dataset from directories of scans and label maps, paired by case name.",
        "MyStudy --images scans --labels masks --test-share 0.2",
    )
    add = parser.add_argument
    add("--images", required=True, metavar="DIR", help="scan files, or a DICOM directory per case")
    add("--labels", required=True, metavar="DIR", help="a label map per scan")
    add("--channel-names", nargs="+", metavar="NAME", help="default: MRA or CTA, by intensity")
    add(
        "--label-names",
        nargs="+",
        type=common.parse_label_name,
        metavar="NAME=VALUE",
        help="e.g. MCA=1",
    )
    add(
        "--label-roles",
        nargs="+",
        type=_parse_label_role,
        metavar="NAME=ROLE",
        help="lesion, treated or other, and left, right or midline; e.g. sac=lesion,left",
    )
    add("--metadata", metavar="TABLE", help="CSV or .xlsx: case, and patient, age, exclude, …")
    add(
        "--test-share",
        type=common.make_number_type(float, maximum=0.9),
        default=0.0,
        metavar="FRACTION",
        help="fraction held out for testing, by patient; 0.2 gives 8:2 (default: 0)",
    )
    add("--binarize", action="store_true", help="map every value above 0 to 'vessel'")
    add("--skip-unlabelled", action="store_true", help="skip scans without a label map")
    common.add_series_option(parser)
    _add_new_dataset_options(parser, "the test split")
    return parser


@define_command(_create_import_parser)
def run_import(arguments: Arguments) -> None:
    """Run `cvunet_import`."""
    from cvunet.workflows.import_dataset import import_dataset

    arguments.label_names = dict(arguments.label_names or ())
    arguments.label_roles = dict(arguments.label_roles or ())
    import_dataset(**get_options(arguments))


def _create_phantom_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_phantom",
        "Create a raw dataset of synthetic angiograms with exact labels.",
        "Phantoms --cases 8 --seed 1",
        "Sacs --cases 40 --aneurysms",
    )
    add = parser.add_argument
    add("--cases", type=POSITIVE_INT, default=8, help="training case count (default: 8)")
    add("--test-cases", type=NON_NEGATIVE_INT, metavar="N", help="default: a quarter of --cases")
    add("--black-blood", action="store_true", help="make vessels darker than tissue")
    add("--two-labels", action="store_true", help="label large and small vessels separately")
    add("--aneurysms", action="store_true", help="label aneurysms; every second case has none")
    add("--varied", action="store_true", help="full-size heads, each with a random protocol")
    axes = ("X", "Y", "Z")
    add("--size", nargs=3, type=POSITIVE_INT, metavar=axes, help="in voxels (default: 96 112 80)")
    help_text = "in mm (default: 0.8; 0.5 with --aneurysms)"
    add("--spacing", nargs=3, type=POSITIVE_FLOAT, metavar=axes, help=help_text)
    _add_new_dataset_options(parser, "the phantoms")
    return parser


@define_command(_create_phantom_parser)
def run_phantom(arguments: Arguments) -> None:
    """Run `cvunet_phantom`, converting sizes from (x, y, z) to the array order (z, y, x)."""
    from cvunet.workflows.phantom import make_phantom_dataset

    make_phantom_dataset(
        shape=arguments.size and tuple(arguments.size[::-1]),
        spacing_mm=arguments.spacing and tuple(arguments.spacing[::-1]),
        **get_options(arguments, exclude=["size", "spacing"]),
    )


def _create_implant_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_implant",
        "Create a raw dataset with synthetic aneurysms from a dataset with vessel labels.",
        "MyStudy Implanted --copies 5 --aneurysms 3",
    )
    add = parser.add_argument
    add("dataset", help=DATASET_HELP)
    add("--copies", type=POSITIVE_INT, default=5, help="per scan, plus the original (default: 5)")
    add("--test-copies", type=POSITIVE_INT, metavar="N", help="per test scan (default: --copies)")
    add("--aneurysms", type=POSITIVE_INT, default=3, metavar="N", help="per copy (default: 3)")
    _add_new_dataset_options(parser, "the implants")
    return parser


@define_command(_create_implant_parser)
def run_implant(arguments: Arguments) -> None:
    """Run `cvunet_implant`."""
    from cvunet.workflows.implant import implant_dataset

    implant_dataset(**get_options(arguments))


def _create_plan_parser() -> Parser:
    parser = common.create_parser(
        "cvunet_plan_and_preprocess",
        "Check and fingerprint a dataset, derive its plans and folds, and preprocess it.",
        "-d MyStudy",
        "-d MyStudy --recipe paper",
    )
    add = parser.add_argument
    add("-d", dest="datasets", nargs="+", required=True, metavar="DATASET", help=DATASET_HELP)
    add("-c", dest="configurations", nargs="+", metavar="CONFIG", help="preprocess only these")
    common.add_plans_option(parser)
    add(
        "-gpu_memory_target",
        dest="gpu_memory_gb",
        type=POSITIVE_FLOAT,
        metavar="GB",
        help="memory budget of 3d_fullres (default: 8; 24 with --recipe paper)",
    )
    add("--verify_dataset_integrity", action="store_true", help="no effect; it is always verified")
    add("--no_pp", dest="preprocess", action="store_false", help="write only the plans and folds")
    add("--clean", action="store_true", help="recompute the fingerprint without its cache")
    common.add_overwrite_option(parser, "replace the plans file even if it was edited")
    help_text = "thread count for the fingerprint (default: as -np)"
    add("-npfp", dest="fingerprint_workers", type=POSITIVE_INT, metavar="N", help=help_text)
    help_text = "thread count, or one per configuration (default: derived from the core count)"
    add("-np", dest="workers", nargs="+", type=POSITIVE_INT, metavar="N", help=help_text)
    return parser


@define_command(_create_plan_parser)
def run_plan_and_preprocess(arguments: Arguments) -> None:
    """Run `cvunet_plan_and_preprocess` on each dataset."""
    from cvunet.workflows.plan_and_preprocess import plan_and_preprocess

    options = get_options(arguments, exclude=["datasets", "verify_dataset_integrity"])
    for dataset in arguments.datasets:
        plan_and_preprocess(dataset, **options)
