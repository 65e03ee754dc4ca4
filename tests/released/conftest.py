import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def programs(tmp_path_factory) -> Path:
    """What normgen 0.1.0, at commit e039f7f, had and gave: its examples, public names and results."""
    folder = tmp_path_factory.mktemp("programs")
    shutil.unpack_archive(Path(__file__).with_name("programs_of_0_1.zip"), folder)
    return folder


@pytest.fixture(scope="session")
def stored(tmp_path_factory) -> Path:
    """What normgen 0.2.0, at commit 320254a, had and wrote when it ran `record.py`. Tests only read it."""
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).with_name("stored_by_0_2.zip"), folder)
    return folder


@pytest.fixture
def users_folder(stored, tmp_path, monkeypatch):
    """A copy of `stored`, as the working directory. Its package `generated` can be imported."""
    folder = shutil.copytree(stored, tmp_path / "project")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in [name for name in sys.modules if name.partition(".")[0] == "generated"]:
        del sys.modules[name]


@pytest.fixture(params=["programs", "stored"], ids=["0.1", "0.2"])
def either_release(request) -> Path:
    """Both have `examples/`, `calls.json` and `names.json`."""
    return request.getfixturevalue(request.param)
