"""Windows that stride, whose gradients ask only the windows that overlap."""

import numpy as np

from normgen.binding.view import View
from normgen.ir.dtypes import DType
from normgen.runtime.inspection import vjp_passes
from tests.kernels import data
from tests.kernels.harness import cases, check, load
from tests.runtime.recording import RecordingDevice

POOL = """op pool(x: [N, C, H, W], P: axis = 3, Q: axis = 3,
        I: axis = (size(H) + 1) // 2, J: axis = (size(W) + 1) // 2) -> y: [N, C, I, J] like_order(x) {
    near = x[H = 2 * index(I) + index(P) - 1, W = 2 * index(J) + index(Q) - 1 else -inf]
    chosen = i8(argmax(near, (P Q)))
    y = sum(where(index((P Q)) == chosen, near, 0), P, Q)
}"""


@cases(
    "window, stride, padding, axis",
    [(3, 2, 1, "I"), (2, 2, 0, "T"), (2, 3, 0, "I"), (7, 3, 4, "I")],
    [1, 2, 3, 4, 7],
    [2, 3, 4],
    [-1, 0, 1, 4],
    "IT",
)
def test_a_strided_convolution(device, window, stride, padding, axis):
    spec = f"""op strided(x: [N, T, C], w: [K, C], I: axis = size(T) // {stride}) -> y: [N, {axis}, C] {{
        y = sum(x[T = {stride} * index({axis}) + index(K) - {padding} else 0] * w, K) + 0 * size(I)
    }}"""
    check(device, spec, data.normal((2, 41, 8), "bf16"), data.normal((window, 8)))


@cases("lay_out", [data.dense, data.channels_last], [data.dense, data.channels_last, data.transposed])
def test_max_pooling(device, lay_out):
    check(device, POOL, lay_out(data.normal((2, 16, 9, 12), "bf16")))


def test_the_chosen_positions_lie_as_the_image_does():
    image = RecordingDevice(90).allocate(View(DType.BF16, (2, 16, 8, 8), (1024, 1, 128, 16)))
    views = vjp_passes(load(POOL), image)[0].job.views
    assert (views["saved.chosen"].dtype, views["saved.chosen"].strides) == (DType.I8, views["y"].strides)
    assert np.argmin(views["y"].strides) == 1
