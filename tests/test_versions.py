"""A dependency that is too old is named, with the release that would do."""

import importlib
import tomllib
from pathlib import Path

import pytest

import normgen
from normgen.device import nvrtc
from normgen.runtime import versions


def test_the_extras_declare_what_is_checked():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for package, (major, minor) in versions.OLDEST.items():
        assert extras[package] == [f"{package}>={major}.{minor}"]
    assert "nvidia-cuda-nvrtc-cu12>={}.{}".format(*nvrtc.OLDEST) in extras["cu12"]


@pytest.mark.parametrize(
    ("package", "adapter", "old", "oldest"),
    [("torch", "normgen.adapters.torch", "2.7.1+cu126", "2.8"), ("jax", "normgen.jax", "0.9.2", "0.10")],
)
def test_an_old_framework(monkeypatch, package, adapter, old, oldest):
    framework, module = pytest.importorskip(package), importlib.import_module(adapter)
    monkeypatch.setattr(framework, "__version__", old)
    with pytest.raises(ImportError) as raised:
        importlib.reload(module)
    assert f"needs {package} {oldest} or later, and this is {old}" in str(raised.value)


def test_an_old_nvrtc(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("cupy.cuda").nvrtc, "getVersion", lambda: (12, 0))
    nvrtc._load.cache_clear()
    with pytest.raises(normgen.DeviceError, match=r"needs NVRTC 12\.1 or later, and this is 12\.0"):
        nvrtc.version()
