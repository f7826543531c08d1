"""Compare cvunet with MONAI and nnU-Net on the CPU. Requires an idle Linux or macOS machine.

The peers are installed into the work directory. Slow results, such as trained models, are cached
there. All rows take about an hour and a half on 2 cores.
"""

import argparse

from bench import Benchmark, add_directory_arguments, time_job
from rows import ROWS

COLUMNS = ("Workload", "cvunet", "Peer", "Speedup", "Accuracy", "Target")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="default: all")
    add_directory_arguments(parser)
    arguments = parser.parse_args()
    bench = Benchmark(arguments.raw, arguments.work)
    print(f"{'Synthetic' if bench.is_synthetic else 'Real'} scans, {bench.core_count} cores")
    device = time_job("cvunet_jobs.describe_device").results["device"]
    print(f"cvunet on {device}, the peers in float32\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    for name in arguments.rows:
        for row in ROWS[name](bench):
            verdict = row.target if row.is_met else f"{row.target}: **missed**"
            cells = row.workload, row.timing, row.peer, row.speedup, row.accuracy, verdict
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
