"""The `build` line that stands for a call means that call."""

from normgen import frontend
from normgen.binding.call_text import call_text_of
from normgen.binding.view import View
from normgen.ir.dtypes import DType
from normgen.tools.examples import compiled_calls

SPEC = "op f(x: [N, C, H], residual: [N, C, H]) -> y { y = x + residual }\n"


def test_a_row_major_input_beside_a_channels_last_one_stays_row_major():
    views = {"x": View.channels_last(DType.F16, (2, 8, 5)), "residual": View.dense(DType.F16, (2, 8, 5))}
    line = call_text_of(frontend.check(SPEC)["f"], views, {})
    (call,) = compiled_calls(frontend.check(f"{SPEC}build {line}")["f"])
    assert {tensor.name: call.view(tensor) for tensor in call.inputs} == views
