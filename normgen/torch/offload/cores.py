"""Recognises the heart of a norm: a call of one of PyTorch's, or a mean of squares written by hand."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from normgen.torch.offload.nodes import (
    Unmatched,
    arguments,
    before_widening,
    example,
    is_real,
    name_of,
    number,
    same_sizes,
    widenings,
)


@dataclass(frozen=True)
class Core:
    """Formulas call the tensor that is normalised `h`, and the result of a built-in norm `normed`."""

    kind: str
    node: Node
    source: Node
    shape: str  # of the source, as an op declares it
    dims: tuple[int, ...] = ()  # reduced, counted from the end; none for the norms over channels
    lines: tuple[str, ...] = ()  # none if it is written by hand
    inputs: dict[str, tuple[Node, str]] = field(default_factory=dict)  # with their shapes
    casts: tuple[Node, ...] = ()  # between the source and a built-in norm
    state: tuple[Node, ...] = ()
    parameters: tuple[str, ...] = ()


def core_at(node: Node) -> Core | None:
    """None if the node is nothing like a norm. Raises Unmatched for a norm that has no exact formula."""
    name = name_of(node)
    if name in ("mean", "var"):
        return _by_hand(node)
    if name not in _BUILT_IN:
        return None
    read, functional_parameters, native_parameters = _BUILT_IN[name]
    is_functional = node.target is getattr(torch.nn.functional, name)
    names = functional_parameters if is_functional else native_parameters
    eps = None if name == "rms_norm" else 1e-5
    return read(node, arguments(node, names, eps=eps, momentum=0.1, use_input_stats=True))


def axis_names(dims: tuple[int, ...]) -> str:
    return ", ".join(f"A{-dim}" for dim in dims)


def reduction(node: Node) -> tuple[Node, tuple[int, ...]]:
    """The operand and dimensions of a `mean` or `var` that is also normgen's function of that name."""
    if name_of(node) == "mean":
        given = arguments(node, "input dim keepdim")
    else:
        given = arguments(node, "input dim unbiased keepdim correction")
        if given["unbiased"] is not False and given["correction"] != 0:
            raise Unmatched("its variance does not divide by the count")
    operand = example(given["input"])
    dims = given["dim"] if isinstance(given["dim"], list | tuple) else [given["dim"]]
    if given["keepdim"] is not True or not operand.dim() or {type(dim) for dim in dims} != {int}:
        raise Unmatched("a statistic does not keep its dimensions")
    if any(same_sizes([operand.shape[dim]], [1]) for dim in dims):
        raise Unmatched("a statistic is taken over a dimension of size one")
    return given["input"], tuple(sorted(dim % operand.dim() - operand.dim() for dim in dims))


def _trailing_shape(dims: tuple[int, ...]) -> str:
    return f"[..., {axis_names(tuple(range(dims[0], 0)))}]"


def _by_hand(node: Node) -> Core | None:
    try:
        operand, dims = reduction(node)
        base = _squared(operand) if name_of(node) == "mean" else operand
    except Unmatched:
        return None
    if not is_real(base):
        return None
    source, kind = before_widening(base), "RMS norm" if name_of(node) == "mean" else "layer norm"
    if name_of(source) == "sub" and len(source.args) == 2 and all(map(is_real, source.args)):
        centred: Any = source.args
        if name_of(centred[1]) == "mean":
            source, kind = before_widening(centred[0]), "layer norm"
    return Core(kind, node, source, _trailing_shape(dims), dims)


def _squared(node: Node) -> Any:
    match name_of(node), node.args:
        case "square", (base,):
            return base
        case "pow", (base, exponent) if number(exponent) == 2:
            return base
        case "mul", (base, other) if base is other:
            return base
    return None


def _built_in(
    node: Node, given: dict[str, Any], lines: list[str], shape: str, vector: str, **rest: Any
) -> Core:
    """`lines` define `unit`, the value before the weight and bias."""
    names = ("weight", "bias", "running_mean", "running_var")
    inputs = {name: (given[name], vector) for name in names if given.get(name) is not None}
    scale, shift = " * weight" * ("weight" in inputs), " + bias" * ("bias" in inputs)
    kind = name_of(node).replace("_", " ").replace("rms", "RMS")
    example(given["input"])
    lines = [*lines, f"normed = unit{scale}{shift}"]
    source, casts = before_widening(given["input"]), tuple(widenings(given["input"]))
    return Core(kind, node, source, shape, lines=tuple(lines), inputs=inputs, casts=casts, **rest)


def _standardise(axes: str, eps: Any) -> list[str]:
    return [
        f"mean = mean(h, {axes})",
        f"variance = var(h, {axes})",
        f"unit = (h - mean) * rsqrt(variance + {number(eps)!r})",
    ]


def _last_dims(given: dict[str, Any]) -> tuple[int, ...]:
    if not isinstance(given["normalized_shape"], list | tuple):
        raise Unmatched("its normalized shape is computed")
    return tuple(range(-len(given["normalized_shape"]), 0))


def _layer_norm(node: Node, given: dict[str, Any]) -> Core:
    dims = _last_dims(given)
    lines = _standardise(axis_names(dims), given["eps"])
    return _built_in(node, given, lines, _trailing_shape(dims), f"[{axis_names(dims)}]", dims=dims)


def _rms_norm(node: Node, given: dict[str, Any]) -> Core:
    dims, eps = _last_dims(given), given["eps"]
    if eps is None:
        eps = torch.finfo(torch.promote_types(example(given["input"]).dtype, torch.float32)).eps
    lines = [f"unit = h * rsqrt(mean(h * h, {axis_names(dims)}) + {number(eps)!r})"]
    return _built_in(node, given, lines, _trailing_shape(dims), f"[{axis_names(dims)}]", dims=dims)


def _group_norm(node: Node, given: dict[str, Any]) -> Core:
    lines, groups = _standardise("K, ...", given["eps"]), f"G = {number(given['num_groups'])}"
    return _built_in(node, given, lines, "[N, (G K), ...]", "[(G K)]", parameters=(groups,))


def _instance_norm(node: Node, given: dict[str, Any]) -> Core:
    if given["use_input_stats"] is not True or given["running_mean"] or given["running_var"]:
        raise Unmatched("it is an instance norm with running statistics")
    return _built_in(node, given, _standardise("...", given["eps"]), "[N, C, ...]", "[C]")


def _batch_norm(node: Node, given: dict[str, Any]) -> Core:
    if given["training"] is not True:
        raise Unmatched("batch norm in evaluation is elementwise, and Inductor fuses it with its neighbours")
    lines = _standardise("N, ...", given["eps"])
    state = tuple(filter(None, (given["running_mean"], given["running_var"])))
    if len(state) == 1:
        raise Unmatched("it has only one of the running statistics")
    if state:
        rate = number(given["momentum"])
        lines += [
            "count = size(N, ...)",
            f"running_mean <- (1 - {rate!r}) * running_mean + {rate!r} * mean",
            f"running_var <- (1 - {rate!r}) * running_var + {rate!r} * variance * count / (count - 1)",
        ]
    return _built_in(node, given, lines, "[N, C, ...]", "[C]", state=state)


# The reader, then the parameters of the function in torch.nn.functional, then of the one in torch.
_BUILT_IN = {
    "layer_norm": (
        _layer_norm,
        "input normalized_shape weight bias eps",
        "input normalized_shape weight bias eps cudnn_enable",
    ),
    "rms_norm": (_rms_norm, "input normalized_shape weight eps", "input normalized_shape weight eps"),
    "group_norm": (
        _group_norm,
        "input num_groups weight bias eps",
        "input num_groups weight bias eps cudnn_enabled",
    ),
    "instance_norm": (
        _instance_norm,
        "input running_mean running_var weight bias use_input_stats momentum eps",
        "input weight bias running_mean running_var use_input_stats momentum eps cudnn_enabled",
    ),
    "batch_norm": (
        _batch_norm,
        "input running_mean running_var weight bias training momentum eps",
        "input weight bias running_mean running_var training momentum eps cudnn_enabled",
    ),
}
