import re
import shlex
import shutil
from pathlib import Path

import pytest
from dicom_files import write_classic_series
from helpers import COMMANDS, is_accepted

import cvunet
from cvunet.io.images import read_volume

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("documentation/*.md"))]
REDUCED_VALUES = {"--minutes": "0.03", "--cases": "2", "--copies": "1"}
GPU_ONLY_ARGUMENTS = {"3d_fullres", "cvunet_study"}


def extract_commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("cvunet_")]


def list_cpu_commands(page):
    return [command for command in extract_commands(page) if not GPU_ONLY_ARGUMENTS & {*command}]


def get_input_factories(dataset, model):
    """Return a function that creates each file or dataset that the manual assumes."""

    def make_copier(source):
        return lambda name: shutil.copytree(source, name)

    def create_study(name):
        shutil.copytree(dataset, f"cvunet_data/raw/{name}")
        cvunet.plan_and_preprocess(name)
        shutil.copytree(model, f"results/{name}/CVUNetTrainer__default__3d_fast")

    def write_predictions(name):
        cvunet.predict_folder(cvunet.Predictor(model), scan, name, save_probabilities=True)

    scan, labels = min(dataset.glob("imagesTr/*")), dataset / "labelsTr"
    return {
        "scans": make_copier(dataset / "imagesTr"),
        "scan.nii.gz": lambda name: shutil.copy(scan, name),
        "exported_study": lambda name: write_classic_series(Path(name), read_volume(scan)),
        "people.csv": lambda name: Path(name).write_text("case,age\nphantom_000,54\n"),
        "MyVessels": lambda name: cvunet.make_phantom_dataset(
            name, 1, test_cases=0, spacing_mm=(0.5,) * 3
        ),
        **dict.fromkeys(["labels", "masks", "labelsTs"], make_copier(labels)),
        **dict.fromkeys(["MyStudy", "CSD"], create_study),
        **dict.fromkeys(["model_folder", "unet_folder", "swin_folder"], make_copier(model)),
        **dict.fromkeys(
            ["model_directory", "unet_directory", "swin_directory"], make_copier(model)
        ),
        **dict.fromkeys(["masks_unet", "masks_swin"], write_predictions),
        **dict.fromkeys(
            ["evaluation_unet", "evaluation_swin"],
            lambda name: cvunet.evaluate(labels, labels, name),
        ),
    }


@pytest.mark.parametrize("page", list(filter(list_cpu_commands, PAGES)), ids=lambda page: page.name)
def test_page_commands_run_in_order(page, small_dataset, trained_model, monkeypatch):
    monkeypatch.delenv("cvunet_raw")
    factories = get_input_factories(small_dataset, trained_model)
    if page.name == "aneurysms.md":
        aneurysms = cvunet.make_phantom_dataset(
            "./aneurysms", 6, test_cases=0, shape=(56, 72, 64), aneurysms=True
        )
        factories = get_input_factories(aneurysms, trained_model)
    elif page.name == "training.md":  # it trains into the directory of the copied model
        monkeypatch.delenv("cvunet_results")
    for name, *arguments in list_cpu_commands(page):
        for index, argument in enumerate(arguments):
            previous = arguments[index - 1] if index else name
            if (create := factories.pop(argument, None)) and previous not in (
                "-o",
                "cvunet_import",
            ):
                create(argument)
            arguments[index] = REDUCED_VALUES.get(previous, argument)
        assert COMMANDS[name].load()(arguments) == 0, (name, arguments)
        if "-o" in arguments:
            output = Path(arguments[arguments.index("-o") + 1])
            assert output.is_file() or any(output.iterdir())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_commands_parse_and_links_resolve(page, monkeypatch):
    for name, *arguments in extract_commands(page):
        assert is_accepted(name, arguments, monkeypatch), (name, arguments)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            slugs = [heading.lower().replace(" ", "-") for heading in headings]
            assert anchor in [re.sub(r"[^\w-]", "", slug) for slug in slugs], (file, anchor)


def test_reference_lists_every_command_with_public_function():
    rows = re.findall(
        r"\| `(cvunet_\w+)` \| `(\w+)`", (ROOT / "documentation/reference.md").read_text("utf-8")
    )
    assert {command for command, _ in rows} == set(COMMANDS)
    assert {function for _, function in rows} <= set(cvunet.__all__)
