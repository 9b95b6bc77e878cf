"""Imports run one way, so that each folder can be read knowing only those below it."""

import ast
import importlib.util
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "src"
FROM_THE_TOP = [
    {"cli"},
    {"interpret"},
    {"restoration"},
    {"unsup.fit"},
    {"unsup.sae"},
    {"unsup.coding"},
    {"unsup.solvers"},
    {"unsup.preprocessing"},
    {"data"},
    {"training"},
    {"solve"},
    {"files"},
    {"layers", "losses", "labels"},
    {"cpu"},
    {"devices"},
    {"core"},
]
# They gather the public names, and so may import anything. Nothing else may import them.
FRONT = {"sennit", "sennit.__main__", "sennit.unsup"}


def module_name(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(path): path for path in sorted(SOURCE.rglob("*.py"))}


def depth(module):
    if module in FRONT:
        return -1
    for number, folders in enumerate(FROM_THE_TOP):
        if any(f"{module}.".startswith(f"sennit.{folder}.") for folder in folders):
            return number
    pytest.fail(f"{module} has no place in the layout.")


def imports(nodes, package):
    """The full name of everything that these statements import."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def upward_imports(module, text, package):
    own = [name for name in imports(ast.walk(ast.parse(text)), package) if name.partition(".")[0] == "sennit"]
    modules = [name if name in FILES else name.rpartition(".")[0] for name in own]
    return [found for found in modules if depth(found) < depth(module)]


def run_on_import(node):
    """The statements outside functions, less those that only a type checker reads."""
    for child in ast.iter_child_nodes(node):
        is_for_types = isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"
        if not isinstance(child, ast.FunctionDef) and not is_for_types:
            yield child
            yield from run_on_import(child)


def package_of(path):
    return module_name(path.with_name("__init__.py"))


def test_imports_run_one_way():
    found = {name: upward_imports(name, path.read_text("utf-8"), package_of(path)) for name, path in FILES.items()}
    assert {name: upward for name, upward in found.items() if upward} == {}


@pytest.mark.parametrize(
    ("text", "upward"),
    [
        ("from sennit.core.module import Module; import sennit.data.rows; from . import errors", []),
        ("from sennit.cli import train", ["sennit.cli.train"]),
        ("def f():\n    import sennit.unsup.fit.defaults", ["sennit.unsup.fit.defaults"]),
        ("from ..unsup.coding.psd import PSD", ["sennit.unsup.coding.psd"]),
        ("from sennit import Dense", ["sennit"]),
    ],
)
def test_each_way_of_importing_is_seen(text, upward):
    assert upward_imports("sennit.data.example", text, "sennit.data") == upward


def test_a_renamed_experimental_name_of_jax_cannot_break_the_import():
    eager = {
        f"{name} imports {imported}"
        for name, path in FILES.items()
        for imported in imports(run_on_import(ast.parse(path.read_text("utf-8"))), package_of(path))
        if imported.startswith("jax.experimental")
    }
    assert eager == set()
