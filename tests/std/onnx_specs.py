"""Writes an ONNX node as an op. Axes are named by position: A0, A1, ..."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx


def _axes(rank: int, letter: str = "A") -> list[str]:
    return [f"{letter}{position}" for position in range(rank)]


def _list(axes: Sequence[str]) -> str:
    return ", ".join(axes)


def layer_normalization(x, *_, axis=-1, epsilon=1e-5):
    axes = _axes(x.ndim)
    over, statistics = _list(axes[axis:]), _list(axes[:axis] + ["1"] * len(axes[axis:]))
    return f"""(x: [{_list(axes)}], scale: [{over}], bias: [{over}]) -> (
            y, mean: [{statistics}], rstd: [{statistics}]) {{
        mean = mean(x, {over})
        rstd = rsqrt(var(x, {over}) + {epsilon})
        y = (x - mean) * rstd * scale + bias
    }}"""


def rms_normalization(x, *_, axis=-1, epsilon=1e-5):
    over = _list(_axes(x.ndim)[axis:])
    return f"""(x: [..., {over}], scale: [{over}]) -> y {{
        y = x * rsqrt(mean(x * x, {over}) + {epsilon}) * scale
    }}"""


def batch_normalization(*_, epsilon=1e-5, momentum=0.9, training_mode=0):
    inputs = "(x: [N, C, ...], scale: [C], bias: [C], old_mean: [C], old_var: [C])"
    if not training_mode:
        return f"{inputs} -> y {{ y = (x - old_mean) * rsqrt(old_var + {epsilon}) * scale + bias }}"
    return f"""{inputs} -> (y, new_mean, new_var) {{
        mean = mean(x, N, ...)
        variance = var(x, N, ...)
        y = (x - mean) * rsqrt(variance + {epsilon}) * scale + bias
        new_mean = {momentum} * old_mean + (1 - {momentum}) * mean
        new_var = {momentum} * old_var + (1 - {momentum}) * variance
    }}"""


def group_normalization(*_, num_groups, epsilon=1e-5):
    return f"""(x: [N, (G K), ...], scale: [(G K)], bias: [(G K)], G = {num_groups}) -> y {{
        y = (x - mean(x, K, ...)) * rsqrt(var(x, K, ...) + {epsilon}) * scale + bias
    }}"""


def instance_normalization(*_, epsilon=1e-5):
    return f"""(x: [N, C, ...], scale: [C], bias: [C]) -> y {{
        y = (x - mean(x, ...)) * rsqrt(var(x, ...) + {epsilon}) * scale + bias
    }}"""


def lp_normalization(x, axis=-1, p=2):
    axes = _axes(x.ndim)
    length = f"l2(x, {axes[axis]})" if p == 2 else f"sum(abs(x), {axes[axis]})"
    return f"(x: [{_list(axes)}]) -> y {{ length = {length}; y = where(length == 0, 0, x / length) }}"


def mean_variance_normalization(x, axes=(0, 2, 3), epsilon=1e-9):
    names = _axes(x.ndim)
    over = _list([names[axis] for axis in axes] or names)
    return f"(x: [{_list(names)}]) -> y {{ y = (x - mean(x, {over})) / (sqrt(var(x, {over})) + {epsilon}) }}"


def _pick(axes: list[str], indexed: str, index_axes: list[str], output_axes: list[str]) -> str:
    return f"""(x: [{_list(axes)}], at: int[{_list(index_axes)}]) -> y: [{_list(output_axes)}] {{
        y = x[{indexed} = where(at < 0, at + size({indexed}), at)]
    }}"""


def gather(x, indices, axis=0):
    axes, index_axes = _axes(x.ndim), _axes(indices.ndim, "J")
    return _pick(axes, axes[axis], index_axes, axes[:axis] + index_axes + axes[axis:][1:])


def gather_elements(x, _indices, axis=0):
    axes = _axes(x.ndim)
    index_axes = ["J" if name == axes[axis] else name for name in axes]
    return _pick(axes, axes[axis], index_axes, index_axes)


# Each takes the node's inputs and attributes, and returns all of the op that follows its name.
WRITERS: dict[str, Callable[..., str]] = {
    "LayerNormalization": layer_normalization,
    "RMSNormalization": rms_normalization,
    "BatchNormalization": batch_normalization,
    "GroupNormalization": group_normalization,
    "InstanceNormalization": instance_normalization,
    "LpNormalization": lp_normalization,
    "MeanVarianceNormalization": mean_variance_normalization,
    "Gather": gather,
    "GatherElements": gather_elements,
}


def spec(node: onnx.NodeProto, inputs: Sequence[np.ndarray]) -> str:
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    return f"op node{WRITERS[node.op_type](*inputs, **attributes)}"
