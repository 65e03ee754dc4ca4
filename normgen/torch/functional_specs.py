"""The ops behind `normgen.torch` that the built-in library lacks, each read on first use.

They are attributes of this module, such as `layer_norm_2`, because torch.compile evaluates an attribute
where it would trace into a function.
"""

import normgen
from normgen.runtime.operator import Operator

_FIXED = {
    "batch_norm_stateless": "norm batch_norm_stateless { kind: batch; mode: stateless }",
    "instance_norm_tracking": """
        op instance_norm_tracking(x: [N, C, ...], weight: [C] = 1, bias: [C] = 0,
                                  running_mean: [C], running_var: [C], momentum = 0.1, eps = 1e-5) -> y {
            mean = mean(x, ...)
            variance = var(x, ...)
            y = (x - mean) * rsqrt(variance + eps) * weight + bias
            unbiased = variance * size(...) / (size(...) - 1)
            running_mean <- (1 - momentum) * running_mean + momentum * mean(mean, N)
            running_var <- (1 - momentum) * running_var + momentum * mean(unbiased, N)
        }
    """,
}


def _text(name: str) -> str | None:
    family, _, number = name.rpartition("_")
    if not number.isdigit():
        return _FIXED.get(name)
    if family == "gather":
        return f"gather {name} {{ dim: {number} }}"
    if family in ("layer_norm", "rms_norm"):
        kind, axes = family.removesuffix("_norm"), list(range(-int(number), 0))
        return f"norm {name} {{ kind: {kind}; axes: {axes} }}"
    return None


def __getattr__(name: str) -> Operator:
    text = _text(name)
    if text is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, normgen.loads(text)[name])
