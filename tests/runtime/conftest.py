import numpy as np
import pytest


class _Host:
    """NumPy, with the methods of the `device` fixture."""

    @staticmethod
    def put(values: np.ndarray) -> np.ndarray:
        return values

    @staticmethod
    def get(array: np.ndarray) -> np.ndarray:
        return array


@pytest.fixture(params=["numpy", "kernels"])
def place(request):
    """Runs a test on the reference evaluator and on kernels."""
    return _Host if request.param == "numpy" else request.getfixturevalue("device")


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
