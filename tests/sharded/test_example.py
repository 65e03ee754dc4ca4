import subprocess
import sys

import pytest

from tests.sharded.processes import ROOT, environment


@pytest.mark.thorough
def test_the_example_runs():
    command = [sys.executable, ROOT / "examples" / "sharded.py"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("of the unsharded one") == 4
