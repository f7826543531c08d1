"""Create a raw dataset from the ADAM challenge: ID/pre/TOF.nii.gz, ID/aneurysms.nii.gz.

Label 2 is a treated aneurysm. IDs that differ only in a final B or F are treated as one patient's
baseline and follow-up scans.
"""

import re

from options import define_converter, write_dataset

from cvunet.cli.common import Arguments
from cvunet.core.errors import CVUNetError
from cvunet.datasets.dataset import Case


@define_converter("ADAM", __doc__, "ADAM_release")
def main(arguments: Arguments) -> None:
    subjects = {path.parents[1] for path in arguments.download.glob("[!.]*/pre/TOF.nii.gz")}
    subjects |= {path.parent for path in arguments.download.glob("[!.]*/aneurysms.nii.gz")}
    if not subjects:
        raise CVUNetError(f"{arguments.download} has no ID/pre/TOF.nii.gz. Unzip each subject.")
    cases = []
    for subject in sorted(subjects):
        scan, label = subject / "pre" / "TOF.nii.gz", subject / "aneurysms.nii.gz"
        patient = re.sub(r"(?<=\d)[BF]$", "", subject.name)
        cases.append(Case(subject.name, (scan,), label, {"patient": patient}))
    label_names = {"aneurysm": 1, "treated aneurysm": 2}
    label_roles = {"aneurysm": "lesion", "treated aneurysm": "treated"}
    write_dataset(arguments, cases, label_names=label_names, label_roles=label_roles)


if __name__ == "__main__":
    raise SystemExit(main())
