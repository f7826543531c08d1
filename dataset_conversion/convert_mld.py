"""Create a raw dataset from MLD: black-blood T1 VISTA scans with ITK-SNAP labels of the middle
cerebral artery (MCA) and the lenticulostriate arteries (LSA).
"""

from options import create_conversion_parser, write_dataset

from cvunet.cli.common import POSITIVE_INT, Arguments, Parser, define_command
from cvunet.datasets.dataset import apply_case_table
from cvunet.workflows.import_dataset import pair_scans_with_labels


def create_parser() -> Parser:
    parser = create_conversion_parser("MLD", __doc__, "--images MLD/images --labels MLD/labels")
    parser.add_argument("--mca", type=POSITIVE_INT, default=1, help="the MCA's value (default: 1)")
    parser.add_argument("--lsa", type=POSITIVE_INT, default=2, help="the LSA's value (default: 2)")
    return parser


@define_command(create_parser)
def main(arguments: Arguments) -> None:
    cases = pair_scans_with_labels(arguments.images, arguments.labels)
    cases = apply_case_table(cases, arguments.metadata)
    label_names = {"MCA": arguments.mca, "LSA": arguments.lsa}
    write_dataset(arguments, cases, channel_names=["T1 VISTA"], label_names=label_names)


if __name__ == "__main__":
    raise SystemExit(main())
