"""Time the commands that have no peer, on small, large and tenfold inputs.

Requires an idle machine with about 12 GB of memory and 12 GB of disk space.
"""

import argparse
import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench import Benchmark, Timing, add_directory_arguments, find_scan_path, time_command, time_job

LARGE_CASE_COUNT = 450


class Workload(NamedTuple):
    """A command line and the equivalent function call, both relative to the working directory."""

    command_line: str
    function: str
    arguments: Sequence[Any]
    options: Sequence[tuple[str, Any]] = ()

    def time_as_command(self) -> Timing:
        return time_command(*shlex.split(self.command_line))

    def time_as_function(self) -> Timing:
        return time_job("api.time_function", self.function, self.arguments, dict(self.options))


# In dependency order: each workload may read the outputs of earlier ones.
WORKLOADS = {
    "Import": Workload(
        "import Own --images scans --labels labels", "import_dataset", ["Own", "scans", "labels"]
    ),
    "Dataset page": Workload("inspect Own -o page", "inspect_dataset", ["Own", "page"]),
    "Plan": Workload("plan_and_preprocess -d Own", "plan_and_preprocess", ["Own"]),
    "Predict": Workload(
        "predict -i scans -o masks", "predict_folder", ["bundled", "scans", "masks"]
    ),
    "Postprocess": Workload(
        "postprocess -i masks -o clean -p paper",
        "postprocess",
        ["masks", "clean"],
        [("recipe", "paper")],
    ),
    "Evaluate": Workload(
        "evaluate -ref labels -pred masks -o raw", "evaluate", ["labels", "masks", "raw"]
    ),
    "Compare": Workload(
        "compare raw ../cleaned -o comparison", "compare", [["raw", "../cleaned"], "comparison"]
    ),
    "Ensemble": Workload(
        "ensemble -i ../first ../second -o both", "ensemble", [["../first", "../second"], "both"]
    ),
    "Select a model": Workload("find_best_configuration Own", "find_best_configuration", ["Own"]),
    "Analyze": Workload(
        "analyze -i scans -seg masks -o vessels", "analyze", ["scans", "masks", "vessels"]
    ),
    "DICOM in and out, one scan": Workload(
        "predict -i ../dicom -o sent --dicom",
        "predict_folder",
        ["bundled", "../dicom", "sent"],
        [("dicom", True)],
    ),
    "Find aneurysms, one scan": Workload(
        "predict -i ../dicom -o found -m ../../cascade",
        "predict_folder",
        ["../../cascade", "../dicom", "found"],
    ),
}
SCALING_WORKLOADS = ("Import", "Dataset page", "Plan", "Predict", "Postprocess", "Evaluate")


def enter_clean_directory(directory: Path, labels: Sequence[Path]) -> None:
    """Recreate `directory`, link the cases of `labels` into it, and change into it."""
    shutil.rmtree(directory, ignore_errors=True)
    for name in ("scans", "labels"):
        (directory / name).mkdir(parents=True)
    for label in labels:
        (directory / "labels" / label.name).symlink_to(label)
        (directory / "scans" / label.name).symlink_to(find_scan_path(label))
    os.chdir(directory)
    for kind in ("raw", "preprocessed", "results"):
        os.environ[f"cvunet_{kind}"] = str(directory / f"own_{kind}")


def prepare_inputs(title: str, root: Path) -> None:
    """Create the inputs of `title` that no earlier workload writes, once for both interfaces."""
    if title == "Compare" and not (root / "cleaned").exists():
        time_command("evaluate", "-ref", "labels", "-pred", "clean", "-o", root / "cleaned")
    elif title == "Ensemble" and not (root / "first").exists():
        time_command("predict", "-i", "scans", "-o", root / "first", "--save_probabilities")
        shutil.copytree(root / "first", root / "second")
    elif title == "Select a model":
        if not (root / "model").exists():
            time_command(
                "train", "Own", "3d_fast", 0, "--minutes", 0.4, "--npz", "-o", root / "model"
            )
        for plans in ("default", "copy"):
            shutil.copytree(root / "model", f"own_results/Own/CVUNetTrainer__{plans}__3d_fast")
    elif title.startswith("DICOM") and not (root / "dicom").exists():
        time_job("api.write_dicom_series", min(Path("scans").iterdir()), root / "dicom")


def ensure_phantoms(directory: Path, *options: object) -> list[Path]:
    """Generate a phantom dataset unless `directory` exists, and return its label files."""
    if not directory.is_dir():
        time_command("phantom", directory, "--test-cases", 0, *options)
    return sorted(directory.glob("labelsTr/*"))


def time_interfaces(bench: Benchmark, root: Path) -> dict[str, dict[str, Timing]]:
    """Time every workload as a command and as a function, on phantoms and on heads."""
    ensure_phantoms(root / "Sacs", "--aneurysms", "--cases", 8)
    time_command("plan_and_preprocess", "-d", root / "Sacs", "-c", "3d_cascade")
    options = "--minutes", 0.5, "--c", "-o", root / "cascade"
    time_command("train", root / "Sacs", "3d_cascade", "all", *options)
    inputs = {
        "2 small phantoms": ensure_phantoms(root / "Small", "--cases", 2),
        "2 heads": [case.label for case in bench.list_test_cases("ICBM")],
    }
    columns: dict[str, dict[str, Timing]] = {}
    for name, labels in inputs.items():
        shutil.rmtree(input_root := root / name.split()[-1], ignore_errors=True)
        for interface, time_workload in (
            ("command", Workload.time_as_command),
            ("function", Workload.time_as_function),
        ):
            enter_clean_directory(input_root / interface, labels)
            column = columns[f"{name}, {interface}"] = {}
            for title, workload in WORKLOADS.items():
                prepare_inputs(title, input_root)
                column[title] = time_workload(workload)
    return columns


def time_scaling_workloads(root: Path, labels: Sequence[Path]) -> dict[str, Timing]:
    enter_clean_directory(root / "scaled", labels)
    return {title: WORKLOADS[title].time_as_command() for title in SCALING_WORKLOADS}


def time_case_scaling(_: Benchmark, root: Path) -> dict[str, dict[str, Timing]]:
    """Time the scaling workloads on `LARGE_CASE_COUNT` cases, and on a tenth of them."""
    labels = ensure_phantoms(root / "Many", "--cases", LARGE_CASE_COUNT, "--size", 40, 40, 40)
    counts = LARGE_CASE_COUNT // 10, LARGE_CASE_COUNT
    return {f"{count} phantoms": time_scaling_workloads(root, labels[:count]) for count in counts}


def time_voxel_scaling(bench: Benchmark, root: Path) -> dict[str, dict[str, Timing]]:
    """Time the scaling workloads on a large scan, and on 11 stacked copies of it."""
    case, label = (
        bench.list_test_cases("Large")[0],
        root / "Tall" / "labelsTr" / "tall.nii.gz",
    )
    if not label.is_file():
        time_job(
            "api.stack_copies",
            case.scan,
            11,
            root / "Tall" / "imagesTr" / "tall_0000.nii.gz",
        )
        time_job("api.stack_copies", case.label, 11, label)
    return {
        "96 million voxels": time_scaling_workloads(root, [case.label]),
        "1,061 million": time_scaling_workloads(root, [label]),
    }


def main() -> None:
    tables = {
        "both_ways": time_interfaces,
        "many_cases": time_case_scaling,
        "many_voxels": time_voxel_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables, help="default: all")
    add_directory_arguments(parser)
    arguments = parser.parse_args()
    bench = Benchmark(arguments.raw, arguments.work)
    for name in arguments.tables:
        columns = tables[name](bench, bench.make_directory("commands"))
        print(f"\n| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        for title in next(iter(columns.values())):
            cells = (str(column[title]) for column in columns.values())
            print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
