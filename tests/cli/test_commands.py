import inspect
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import COMMANDS, is_accepted

import cvunet


def run_command(command_line):
    program, *arguments = command_line.split()
    return subprocess.run(
        [Path(sys.executable).with_name(program), *arguments], capture_output=True, text=True
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_help_imports_no_numpy_and_its_examples_parse(name, monkeypatch):
    entry = COMMANDS[name]
    script = (
        f"import atexit, sys; from {entry.module} import {entry.attr} as main\n"
        "atexit.register(lambda: print(sorted(sys.modules), file=sys.stderr)); main(['--help'])"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "'numpy'" not in process.stderr
    assert "'torch'" not in process.stderr
    examples = process.stdout.split("example:\n")[1].strip().splitlines()
    for example in examples:
        assert is_accepted(name, shlex.split(example)[1:], monkeypatch)


def test_commands_run_from_import_to_evaluation(tmp_path):
    outputs = [
        run_command(command_line)
        for command_line in (
            "cvunet_phantom Demo --cases 2 --size 32 32 32 --black-blood --two-labels",
            "cvunet_import Mine --images raw/Demo/imagesTr --labels raw/Demo/labelsTr",
            "cvunet_plan_and_preprocess -d Mine --verify_dataset_integrity",
            "cvunet_train Mine 3d_fullres all --minutes 0.02 -device cpu",
            "cvunet_predict -d Mine -i raw/Demo/imagesTs -o masks --disable_tta",
            "cvunet_evaluate -ref raw/Demo/labelsTs -pred masks -o scores --pictures",
        )
    ]
    assert [process.returncode for process in outputs] == [0] * 6, [
        process.stderr for process in outputs
    ]
    assert "dark foreground" in outputs[2].stdout
    assert "3d_fast" in outputs[3].stderr
    assert "A step took" in outputs[3].stdout
    summary = json.loads((tmp_path / "scores" / "summary.json").read_text())
    assert list(summary["labels"]) == ["1", "2"]
    assert (tmp_path / "scores" / "phantom_002.png").is_file()


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("cvunet_plan_and_preprocess -d Missing", "no dataset 'Missing'"),
        ("cvunet_train Small 3d_fst 0", "Did you mean 3d_fast?"),
        ("cvunet_train Small 3d_fast 0 -tr UnetTrainer", "Did you mean UNetTrainer?"),
        ("cvunet_train Small 3d_fast 0 -p paper", "cvunet_plan_and_preprocess"),
        ("cvunet_train Small 3d_fast 0 -device cuda:99", "no device"),
        ("cvunet_predict -i raw -o out -m raw", "model.json"),
        ("cvunet_postprocess -i raw -o out --steps polish", "got 'polish'"),
        ("cvunet_evaluate -ref nowhere -pred raw -o out", "nowhere does not exist"),
        ("cvunet_compare raw -o out", "no metrics.csv"),
    ],
)
def test_user_error_prints_cause_and_returns_status_1(small_dataset, capsys, command_line, cause):
    name, *arguments = command_line.split()
    assert COMMANDS[name].load()(arguments) == 1
    assert cause in capsys.readouterr().err


# Arguments that each command requires. The other options keep their defaults.
REQUIRED_ARGUMENTS = {
    "cvunet_analyze": ("analyze", "-seg masks -o out"),
    "cvunet_compare": ("compare", "first second -o out"),
    "cvunet_ensemble": ("ensemble", "-i first second -o out"),
    "cvunet_evaluate": ("evaluate", "-ref labels -pred masks -o out"),
    "cvunet_evaluate_detection": ("evaluate_detection", "-ref labels -pred findings -o out"),
    "cvunet_export": ("export_onnx", "-o model.onnx"),
    "cvunet_find_best_configuration": ("find_best_configuration", "Data"),
    "cvunet_implant": ("implant_dataset", "Data New"),
    "cvunet_import": ("import_dataset", "New --images scans --labels masks"),
    "cvunet_inspect": ("inspect_dataset", "Data -o out"),
    "cvunet_phantom": ("make_phantom_dataset", "New"),
    "cvunet_plan_and_preprocess": ("plan_and_preprocess", "-d Data"),
    "cvunet_postprocess": ("postprocess", "-i masks -o out"),
    "cvunet_study": ("run_study", "Data -tr UNetTrainer -o out"),
    "cvunet_train": ("train", "Data 3d_fast 0"),
}


@pytest.mark.parametrize("command", REQUIRED_ARGUMENTS)
def test_command_defaults_equal_function_defaults(command, monkeypatch):
    name, command_line = REQUIRED_ARGUMENTS[command]
    function, calls = getattr(cvunet, name), []
    signature = inspect.signature(function)

    def record_call(*arguments, **options):
        calls.append(signature.bind(*arguments, **options).arguments)
        return []

    monkeypatch.setattr(sys.modules[function.__module__], name, record_call)
    assert COMMANDS[command].load()(command_line.split()) == 0
    (call,) = calls
    for parameter, value in call.items():
        if (default := signature.parameters[parameter].default) is not inspect.Parameter.empty:
            assert (None if value == {} else value) == default, parameter
