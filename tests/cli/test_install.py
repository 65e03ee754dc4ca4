"""A wheel, installed away from the checkout, has all that it needs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import files_under

CHECKOUT = Path(__file__).parents[2]
USE = """
import numpy as np, normgen
from generated.llama import add_rms_norm
x = np.ones((2, 8), np.float32)
y, h = add_rms_norm(x, x, x[0], eps=0.0)
print(normgen.__file__, y.sum(), normgen.std.rms_norm(x, x[0], eps=0.0).sum())
"""


def test_an_installed_copy_compiles_a_spec_and_imports_the_result(project, tmp_path):
    pytest.importorskip("hatchling")
    # In a process of its own, because importing pip breaks a later import of setuptools.
    if subprocess.run([sys.executable, "-c", "import pip"], capture_output=True).returncode:
        pytest.skip("needs pip")
    site = tmp_path / "site"
    search_path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])

    def run(*command: object) -> str:
        environment = {**os.environ, "PYTHONPATH": search_path}
        done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, CHECKOUT)
    for folder in ("grammar", "templates"):
        assert files_under(site / "normgen" / "_data" / folder) == files_under(CHECKOUT / folder)
    for name in ("py.typed", "tools/copy.cu"):
        assert (site / "normgen" / name).is_file()

    run(site / "bin" / "normgen", "compile", "llama", "--for", "x: bf16[8, 64]")
    assert run(sys.executable, "-c", USE).split() == [str(site / "normgen" / "__init__.py"), "16.0", "16.0"]
