"""Imports point one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1] / "normgen"
# Each may import only those before it.
LAYERS = """errors forks caching diagnostics resources ir frontend passes schedule codegen pipeline binding
store device runtime std adapters torch jax tools cli __main__""".split()  # noqa: SIM905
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


def test_no_layer_imports_a_later_one():
    wrong = []
    for path in FILES:
        own = LAYERS.index(path.relative_to(ROOT).parts[0].removesuffix(".py"))
        later = {f"normgen.{layer}" for layer in LAYERS[own + 1 :]}
        wrong += [(path, name) for name in imports_of(path) if ".".join(name.split(".")[:2]) in later]
    assert not wrong


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_framework_is_imported_only_where_it_belongs(framework):
    users = [path for path in FILES if any(name.split(".")[0] == framework for name in imports_of(path))]
    places = [path.relative_to(ROOT).as_posix() for path in users]
    assert places and all(place.startswith(FRAMEWORKS[framework]) for place in places)


def test_calls_reach_pytorchs_private_names_through_one_file():
    paths = [*ROOT.glob("adapters/torch/*.py"), *ROOT.glob("torch/*.py")]
    assert [path.name for path in paths if "torch._" in path.read_text()] == ["private.py"]
