"""The names of `cvunet.__all__`: lazy import, static types, docstrings and the reference page."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cvunet

REFERENCE_PAGE = Path(__file__).parents[2] / "documentation" / "reference.md"
CLASSES_WITH_METHODS = ("Predictor", "Trainer")


def collect_functions():
    """Return every public function, constructor and method by its qualified name."""
    members = {name: getattr(cvunet, name) for name in cvunet.__all__}
    for class_name in CLASSES_WITH_METHODS:
        members |= {
            f"{class_name}.{name}": member
            for name, member in vars(members[class_name]).items()
            if name == "__init__" or not name.startswith("_")
        }
    return {name: member for name, member in members.items() if inspect.isfunction(member)}


FUNCTIONS = collect_functions()


def parse_stubs():
    """Return the syntax tree of each function stub on the reference page, by qualified name."""
    blocks = re.findall(r"```pyi\n(.*?)```", REFERENCE_PAGE.read_text("utf-8"), re.DOTALL)
    stubs = {}
    for node in ast.parse("".join(blocks)).body:
        if isinstance(node, ast.ClassDef):
            stubs |= {f"{node.name}.{method.name}": method for method in node.body}
        else:
            stubs[node.name] = node
    return stubs


def get_section(docstring, title):
    """Return the indented body of a Google-style section, or an empty string."""
    match = re.search(rf"^{title}:\n((?: +.*\n?)+)", docstring, re.MULTILINE)
    return match[1] if match else ""


def test_import_loads_neither_numpy_nor_torch():
    script = "import sys, cvunet; sys.exit(bool({'numpy', 'torch'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_type_checker_imports_match_runtime_names():
    module = ast.parse(inspect.getsource(cvunet))
    (branch,) = (node for node in module.body if isinstance(node, ast.If))
    imported = {alias.name: node.module for node in branch.body for alias in node.names}
    assert imported == {name: getattr(cvunet, name).__module__ for name in cvunet.__all__}
    assert [getattr(cvunet, name).__name__ for name in cvunet.__all__] == cvunet.__all__


def test_misspelled_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="Predicter"):
        _ = cvunet.Predicter


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_documents_arguments_result_and_errors(name):
    function = FUNCTIONS[name]
    signature, docstring = inspect.signature(function), inspect.getdoc(function) or ""
    if name.endswith(".__init__"):
        docstring = f"{inspect.getdoc(getattr(cvunet, name.partition('.')[0]))}\n\n{docstring}"
    documented = re.findall(r"^    (\w+):", get_section(docstring, "Args"), re.MULTILINE)
    assert sorted(documented) == sorted(set(signature.parameters) - {"self"})
    if signature.return_annotation is not None:
        assert get_section(docstring, "Returns")
    is_workflow = function.__module__.startswith("cvunet.workflows.")
    if is_workflow or "CVUNetError" in function.__code__.co_names:
        assert "CVUNetError" in get_section(docstring, "Raises")


def test_reference_page_gives_every_signature():
    stubs = parse_stubs()
    assert stubs.keys() == FUNCTIONS.keys()
    for name, function in FUNCTIONS.items():
        namespace = dict(vars(inspect.getmodule(function)))
        exec(ast.unparse(stubs[name]), namespace)
        assert inspect.signature(namespace[stubs[name].name]) == inspect.signature(function), name


def test_reference_page_lists_every_public_class():
    page = REFERENCE_PAGE.read_text("utf-8")
    classes = [name for name in cvunet.__all__ if inspect.isclass(getattr(cvunet, name))]
    assert [name for name in classes if f"`{name}`" not in page] == []
