"""Create a raw dataset from CSD: 45 TOF-MRA scans from IXI, labeled by Chen et al.

Scans are named like IXI588-IOP-1158-MRA.nii.gz, and labels like IXI588-IOP-1158-MRA_GT.nii.gz.
Scans with no label, as in IXI's own download, are skipped.
"""

from dataclasses import replace

from options import define_converter, write_dataset

from cvunet.cli.common import Arguments
from cvunet.datasets.dataset import apply_case_table
from cvunet.workflows.import_dataset import pair_scans_with_labels


@define_converter("CSD", __doc__, "--images CSD/raw --labels CSD/gt")
def main(arguments: Arguments) -> None:
    cases = pair_scans_with_labels(arguments.images, arguments.labels, skip_unlabelled=True)
    if not arguments.metadata:
        # An IXI name starts with the subject ID and the site.
        fields = [zip(("patient", "site"), case.name.split("-"), strict=False) for case in cases]
        cases = [replace(case, metadata=dict(row)) for case, row in zip(cases, fields, strict=True)]
    write_dataset(arguments, apply_case_table(cases, arguments.metadata), binarize=True)


if __name__ == "__main__":
    raise SystemExit(main())
