"""Short ways to write a spec and to read its errors."""

import re

import pytest

from normgen import frontend
from normgen.errors import SpecError

SIGNATURE = "x: [..., D], w: [D], eps = 1e-6"

# Every construct of the language, once.
TOUR = """\
# Norms
op add_norm(x: [..., D], residual: [..., D], weight: [D] = 1, eps = 1e-5) -> (y, h: like(residual)) {
    h = cast(x + residual, residual)  # the stream
    y = (h - mean(h, D)) * rsqrt(var(h, D) + eps) * weight
}

op track(x: f16[N, (G K), *space], peak: f32[(G K)], seed: int, G = 4, p = 0.5) -> (y, s: f32[N, G, 1]) {
    s = l2(x, K, *space) ** 2 / size(K, *space)
    y = where(x > 0 and not x >= 6, dropout(bf16(x), p, seed), -inf)
    peak <- maximum(peak, max(abs(x), N, *space))
}

op embed(table: [V, D], ids: int[...]) -> y: [..., D] { y = table[V = ids else 0] }

norm image {
    kind: group
    groups: 8
    affine: weight, bias
    activation: silu
}
norm columns { kind: rms; axes: [0, -1]; residual: true; weight_offset: 1 }
gather pick { dim: 1 }

build add_norm(x: bf16[?, 4096], weight: none, eps = 1e-6)
build image(x: f16[16, 320, 64, 64] channels_last, weight: f32, groups = 16)
"""


def op_text(body, signature=SIGNATURE, outputs="y"):
    return f"op f({signature}) -> {outputs} {{\n{body}\n}}\n"


def checked(body, signature=SIGNATURE, outputs="y"):
    return frontend.check(op_text(body, signature, outputs))["f"]


def value_of(expression, signature=SIGNATURE):
    return checked(f"y = {expression}", signature, "y: like(x)").outputs[0].value


def meaning(ops):
    """Everything in the ops that reaches a kernel, in a form that compares."""
    return [
        (op.name, op.inputs, op.parameters, op.outputs, op.updates, [vars(build) for build in op.builds])
        for op in ops.values()
    ]


def refusal(text):
    with pytest.raises(SpecError) as caught:
        frontend.check(text)
    return str(caught.value)


def marked(text):
    """The code of each error, with the text that its carets point at."""
    found = re.findall(r"error\[(E\d+)\].*\n.*\n.*\n *\d+ \| ?(.*)\n *\| ( *)(\^+)", refusal(text))
    return [(code, line[len(indent) : len(indent) + len(carets)]) for code, line, indent, carets in found]
