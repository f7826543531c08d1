#!/usr/bin/env python3
"""Install the locked environment into .venv with uv, then run the demo or the tests in it.

This script runs on whichever Python 3 the machine has; uv finds or fetches the project's version.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
SCRIPTS_DIRECTORY_NAME = "Scripts" if os.name == "nt" else "bin"
PROJECT_ENVIRONMENT, UV_ENVIRONMENT = ROOT / ".venv", ROOT / ".uv"
UV_REQUIREMENT = "uv>=0.14"
DEMO_COMMANDS = """
cvunet_phantom Phantoms --cases 8
cvunet_plan_and_preprocess -d Phantoms
cvunet_train Phantoms 3d_fast all --minutes 1.5
cvunet_predict -d Phantoms -i cvunet_data/raw/Phantoms/imagesTs -o masks
cvunet_evaluate -ref cvunet_data/raw/Phantoms/labelsTs -pred masks -o evaluation --pictures
cvunet_analyze -i cvunet_data/raw/Phantoms/imagesTs -seg masks -o analysis
"""


def run_program(environment: Path, program: str, *arguments: str, cwd: Path = ROOT) -> None:
    """Run a program of a virtual environment, and exit with its status if it fails."""
    executable = environment / SCRIPTS_DIRECTORY_NAME / program
    status = subprocess.call([str(executable), *arguments], cwd=cwd)
    if status:
        sys.exit(status)


def install_environment() -> None:
    if not shutil.which("uv", path=str(UV_ENVIRONMENT / SCRIPTS_DIRECTORY_NAME)):
        print(f"Installing uv into {UV_ENVIRONMENT} ...", flush=True)
        venv.create(UV_ENVIRONMENT, clear=True, with_pip=True)
        run_program(UV_ENVIRONMENT, "python", "-m", "pip", "install", "--quiet", UV_REQUIREMENT)
    os.environ["UV_PROJECT_ENVIRONMENT"] = str(PROJECT_ENVIRONMENT)
    run_program(UV_ENVIRONMENT, "uv", "sync", "--frozen", "--no-active")


def run_demo() -> None:
    (ROOT / "cvunet_demo").mkdir(exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix="run_", dir=ROOT / "cvunet_demo"))
    for kind in ("raw", "preprocessed", "results"):
        os.environ[f"cvunet_{kind}"] = str(directory / "cvunet_data" / kind)
    for command in DEMO_COMMANDS.strip().splitlines():
        print(f"\n$ {command}", flush=True)
        run_program(PROJECT_ENVIRONMENT, *command.split(), cwd=directory)
    print("\nThe scores above are on synthetic scans. Outputs to open:")
    for pattern in ("evaluation/*.png", "analysis/*.html"):
        print(f"  {min(directory.glob(pattern))}")


def run_tests(*pytest_options: str) -> None:
    # Small networks run faster in two processes than in two threads.
    os.environ["OMP_NUM_THREADS"] = "1"
    # Many tests start a subprocess, which would otherwise compile cvunet again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    run_program(PROJECT_ENVIRONMENT, "pytest", "-n", "2", "--dist", "loadfile", *pytest_options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["demo", "test", "setup"])
    parser.add_argument("options", nargs=argparse.REMAINDER, help="passed on to pytest")
    arguments = parser.parse_args()
    install_environment()
    if arguments.job == "demo":
        run_demo()
    elif arguments.job == "test":
        run_tests(*arguments.options)


if __name__ == "__main__":
    main()
