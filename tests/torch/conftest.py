import pytest

from tests.devices import can_emulate

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _no_graphs_from_disk():
    """They are named by normgen's version, so those of an earlier commit would be taken."""
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    with inductor.patch(fx_graph_cache=False), autograd.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def best():
    """The device that tensors are put on: the GPU, or else the CPU."""
    torch.manual_seed(0)
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def kernels(best):
    """As `best`, but ops run their kernels either way."""
    if best == "cuda":
        yield best
        return
    if not can_emulate():
        pytest.skip("needs a GPU, or g++ on x86-64 Linux for the emulator")
    from tests.torch.places import emulated

    with emulated():
        yield best


@pytest.fixture(params=["evaluator", "kernels"])
def where(request, best):
    """Runs a test on the reference evaluator and on kernels."""
    return "cpu" if request.param == "evaluator" else request.getfixturevalue("kernels")
