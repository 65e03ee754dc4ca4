"""Imports point one way."""

import ast
import re
from pathlib import Path

import pytest

from normgen.schedule.families.registry import FAMILIES

ROOT = Path(__file__).parents[1] / "normgen"
# Each may import only those before it.
LAYERS = """errors forks caching diagnostics resources ir frontend passes schedule codegen pipeline binding
store device explain runtime std adapters torch jax tools lsp cli __main__""".split()  # noqa: SIM905
SCHEDULE = "int_expr geometry pattern profiles target loop_ir lowering families costs search".split()  # noqa: SIM905
FRAMEWORKS = {
    "torch": ("adapters/torch/", "torch/"),
    "jax": ("jax/",),
    "cupy": ("adapters/cupy.py", "device/nvrtc.py", "tools/workbench.py"),
}
FILES = sorted(path for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py")


def imports_of(path: Path) -> set[str]:
    """Those in functions and for the type checker too."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
    return found


@pytest.mark.parametrize("package, layers", [("normgen", LAYERS), ("normgen.schedule", SCHEDULE)])
def test_no_layer_imports_a_later_one(package, layers):
    folder, wrong = ROOT.parent.joinpath(*package.split(".")), []
    for path in (path for path in FILES if folder in path.parents and path != folder / "__init__.py"):
        own = layers.index(path.relative_to(folder).parts[0].removesuffix(".py"))
        later = tuple(f"{package}.{layer}." for layer in layers[own + 1 :])
        wrong += [(path, name) for name in imports_of(path) if f"{name}.".startswith(later)]
    assert not wrong


def test_no_file_outside_the_families_names_one():
    names = "|".join(FAMILIES)
    naming = re.compile(
        rf"families(\.| import )({names})\b|\b({names}) family|\.family (==|!=|is|in|not) ", re.I
    )
    templates = [path for path in ROOT.with_name("templates").rglob("*") if path.is_file()]
    naming_files = [path for path in [*FILES, *templates] if naming.search(path.read_text())]
    assert {path.parent.name for path in naming_files} == {"families"}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_framework_is_imported_only_where_it_belongs(framework):
    users = [path for path in FILES if any(name.split(".")[0] == framework for name in imports_of(path))]
    places = [path.relative_to(ROOT).as_posix() for path in users]
    assert places and all(place.startswith(FRAMEWORKS[framework]) for place in places)


def test_only_files_named_private_use_pytorchs_private_names():
    def uses_one(path):
        imported = (name for name in imports_of(path) if name.startswith("torch."))
        return any(re.search(r"\btorch(\.\w+)*\._[A-Za-z]", text) for text in (path.read_text(), *imported))

    assert {path.name for path in FILES if uses_one(path)} == {"private.py"}
