"""What stays the same from call to call: bits, and kernels."""

import numpy as np
import pytest

from normgen.device import nvrtc
from tests.emulator import device as emulated
from tests.kernels import data
from tests.kernels.data import indices, normal
from tests.kernels.harness import cases, check, run, same_bits
from tests.kernels.specs import EMBED, GATHER_LAST, GROUP_NORM, LAYER_NORM, RMS_NORM, STATELESS_BATCH_NORM

CALLS = {
    "rows": lambda: (LAYER_NORM, [normal((1025, 30)), normal(30), normal(30)], {}),
    "channels": lambda: (STATELESS_BATCH_NORM, [normal((2, 8, 96, 96)), normal(8), normal(8)], {}),
    "groups": lambda: (GROUP_NORM, [data.channels_last(normal((2, 40, 24, 24))), normal(40)], {"groups": 4}),
    "scattered rows": lambda: (EMBED, [normal((5, 64)), indices(2000, 5)], {"deterministic": True}),
    "scattered elements": lambda: (
        GATHER_LAST,
        [normal((3, 9)), indices((3, 2000), 9)],
        {"deterministic": True},
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_every_run_gives_the_same_bits(device, call):
    spec, inputs, keywords = CALLS[call]()
    runs = []
    for _ in range(3):
        result = check(device, spec, *inputs, **keywords)
        runs.append({"the output": result.outputs[0], **result.gradients})
        device.vary_timing()
    assert not [name for later in runs[1:] for name in later if not same_bits(later[name], runs[0][name])]


@cases("rows, width", [(600, 256)], [4096], [30, 4096])
def test_a_deterministic_row_does_not_depend_on_its_batch(device, rows, width):
    x, weight = normal((rows, width), "bf16"), normal(width, "bf16")
    keywords = {"deterministic": True, "out_dtype": np.float32}
    (whole,) = run(device, RMS_NORM, x, weight, **keywords)
    chunks = [x[:1], *(x[start : start + 255] for start in range(1, rows, 255))]
    parts = [run(device, RMS_NORM, data.dense(chunk), weight, **keywords)[0] for chunk in chunks]
    assert same_bits(np.concatenate(parts), whole)


@pytest.fixture
def compiled(monkeypatch):
    """Grows by one with each kernel that is compiled."""
    calls = []
    for module, name in [(nvrtc, "compile_kernel"), (emulated, "EmulatedKernel")]:
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, real=real: calls.append(given) or real(*given))
    return calls


@pytest.mark.parametrize(
    "spec, shapes",
    [
        ("norm counted_rows { kind: rms }", [(40, 64), (33, 64), (64, 64), (3, 17, 64)]),
        (
            "norm counted_images { kind: batch; mode: stateless }",
            [(6, 64, 8, 8), (5, 64, 8, 8), (8, 64, 8, 6)],
        ),
    ],
    ids=["rows", "images"],
)
def test_a_new_batch_size_in_the_same_class_compiles_nothing(device, compiled, spec, shapes):
    check(device, spec, normal(shapes[0]), normal(64))
    assert compiled
    compiled.clear()
    for shape in shapes[1:]:
        check(device, spec, normal(shape), normal(64), eps=1e-3)
    assert not compiled


def test_one_op_at_two_widths(device):
    for width in [128, 256, 128]:
        check(device, LAYER_NORM, normal((37, width)), normal(width), normal(width))


def test_calls_that_differ_only_in_alignment(device):
    for lay_out in [data.dense, data.shifted, data.dense]:
        check(device, RMS_NORM, normal((37, 128), "bf16"), lay_out(normal(128, "bf16")))
