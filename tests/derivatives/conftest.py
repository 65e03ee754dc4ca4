import pytest

pytest.importorskip("torch")

from tests.torch.conftest import _no_graphs_from_disk, best, kernels, where  # noqa: F401
