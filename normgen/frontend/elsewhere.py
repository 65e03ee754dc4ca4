"""Functions that people know from NumPy and PyTorch, and that specs lack or spell otherwise."""

import math

import numpy as np

_FORMULAS = {
    "square": "v * v",
    "reciprocal": "1 / v",
    "std": "sqrt(var(v, D))",
    "arctan": "atan(v)",
    "arctan2": "atan2(y, x)",
    "sinh": "(expm1(v) - expm1(-v)) / 2",
    "cosh": "(exp(v) + exp(-v)) / 2",
    "log10": "log(v) / log(10)",
    "exp10": "10 ** v",
    "trunc": "sign(v) * floor(abs(v))",
    "isnan": "v != v",
    "isinf": "abs(v) == inf",
    "relu6": "clamp(v, 0, 6)",
    "elu": "where(v > 0, v, expm1(v))",
    "mish": "v * tanh(softplus(v))",
    "logsigmoid": "-softplus(-v)",
    "softmin": "softmax(-v, D)",
    "swish": "silu(v)",
    "prelu": "leaky_relu(v, slope)",
    "clip": "clamp(v, low, high)",
    "absolute": "abs(v)",
    "rint": "round(v)",
    "amax": "max(v, D)",
    "amin": "min(v, D)",
    "average": "mean(v, D)",
}
INSTEAD = {
    **{name: f"write `{formula}`" for name, formula in _FORMULAS.items()},
    **dict.fromkeys(["pow", "power"], "a power is `a ** b`"),
    "norm": "the Euclidean length is `l2(v, D)`",
    **dict.fromkeys(["cat", "concatenate"], "write `concat(a, b, L = S + T)`"),
    "chunk": "write `a, b = split(v, D = F + F)`",
    "pad": "write `concat(0, v, 0, L = P + T + P)`",
    "rand": "write `uniform(seed, A, ...)`",
    "gather": "a gather is `v[K = i]`",
    "topk": "the positions are `argtop(v, A, K)`, and the values `v[A = argtop(v, A, K)]`",
    **dict.fromkeys(["rms", "standardize"], "the library has it; add the line `use std`"),
    "int": "name the width, as in `i64(v)`",
}
_OF_PYTORCH = """celu selu rrelu glu hardtanh hardswish hardsigmoid softsign softshrink tanhshrink logit
erfinv erfcx digamma logcumsumexp normalize mode frac lerp neg sgn randn scatter"""


def is_well_known(name: str) -> bool:
    """Such a name is meant as it stands, however close it is to a built-in."""
    return name in INSTEAD or name in _OF_PYTORCH.split() or name in vars(np) or name in vars(math)
