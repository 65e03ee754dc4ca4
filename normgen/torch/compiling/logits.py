"""Runs a linear layer and its loss through `linear_loss`, where large logits have no other reader."""

import inspect
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from normgen.errors import Error
from normgen.runtime.operator import Operator, restore
from normgen.store.results import remembered
from normgen.torch.compiling.definitions import checked, differentiable
from normgen.torch.compiling.effects import MEMORY, Memory, memory_of
from normgen.torch.compiling.modes import MODES, modes_of
from normgen.torch.compiling.nodes import (
    EXAMPLE,
    argument,
    bytes_of,
    count,
    example,
    function_of,
    has_usual_shapes,
    hints,
    name_of,
    only_user,
)
from normgen.torch.compiling.subgraph import Subgraph
from normgen.torch.compiling.traits import TRAITS, Kind, Traits, kind_of, operator_of, traits_of
from normgen.torch.losses import linear_loss, row_axis
from normgen.torch.private import without_dispatch_modes
from normgen.torch.translation.recorder import Recorder
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.writer import write

LARGE_LOGITS = 1 << 27  # bytes
_RESHAPES = {"view", "reshape", "flatten", "contiguous"}
_POINTWISE = {"to", "mul", "div", "add", "sub", "neg", "tanh", "sigmoid", "clamp"}


def fuse_losses(nodes: Sequence[Node], written: Memory) -> None:
    """`nodes` are one segment."""
    inside = set(nodes)
    for linear in (node for node in nodes if name_of(node) == "linear" and bytes_of(node) >= LARGE_LOGITS):
        slices, steps, loss = _way_to_loss(linear)
        is_plain = has_usual_shapes(linear) and not memory_of(linear.all_input_nodes) & written
        if loss is not None and loss in inside and is_plain and (settings := _settings(loss)):
            with suppress(Error):  # the translator refuses it, so it runs on whole logits
                key = Subgraph([linear, *sorted([*slices, *steps]), loss]).key
                text = remembered("losses", key, partial(_text, linear, steps, settings))
                _replace(linear, slices, loss, settings, _operator(text))


def is_fused_loss(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "normgen_linear_loss"


def _way_to_loss(linear: Node) -> tuple[list[Node], list[Node], Node | None]:
    """The slices of rows, then the work on each logit, and the loss, if nothing else reads any of these."""
    slices, steps, node = list[Node](), list[Node](), linear
    width, rank = example(linear).shape[-1], example(linear).dim()
    while (user := only_user(node)) and user.args[:1] == (node,) and kind_of(user) is Kind.FUSIBLE:
        if user.target is F.cross_entropy:
            return slices, steps, user if example(node).dim() == 2 else None
        shape = getattr(example(user), "shape", ())
        if not (shape and statically_known_true(shape[-1] == width) and example(user).is_floating_point()):
            break
        if (
            operator_of(user) in _POINTWISE
            and len(traits_of(user).operators) == len(user.all_input_nodes) == 1
        ):
            steps.append(user)
        elif (
            example(node).dim() == rank
            and _slices_rows(user)
            and example(node).shape == example([linear, *slices][-1]).shape
        ):
            slices.append(user)
        elif name_of(user) not in _RESHAPES or count(user) != count(node):
            break
        node = user
    return [], [], None


def _slices_rows(node: Node) -> bool:
    if node.target is not operator.getitem or len(node.all_input_nodes) > 1:
        return False
    subscripts = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    reaches_last = len(subscripts) == example(node).dim() or any(of is Ellipsis for of in subscripts)
    are_slices = all(isinstance(of, slice) or of is Ellipsis for of in subscripts)
    return are_slices and (not reaches_last or subscripts[-1] in (slice(None), Ellipsis))


def _settings(loss: Node) -> dict[str, Any] | None:
    """The loss's arguments by name, if it sums over rows that each have a label."""
    bound = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    is_usual = (
        given["weight"] is given["size_average"] is given["reduce"] is None and len(loss.all_input_nodes) == 2
    )
    has_labels = is_usual and not example(given["target"]).is_floating_point()
    return dict(given) if has_labels and given["reduction"] in ("mean", "sum") else None


def _text(linear: Node, steps: Sequence[Node], settings: dict[str, Any]) -> str:
    """Of the op that gives each row's loss in f32, or in f64."""
    logits, labels = example(linear), example(settings["target"])
    options = {name: settings[name] for name in ("ignore_index", "label_smoothing")}
    with modes_of(linear).for_replay(), without_dispatch_modes():
        recorder = Recorder(rounds=False)
        some_logits = torch.empty(3, *hints(logits.shape[-1:]), dtype=logits.dtype, device="meta")
        x = recorder.input("logits", some_logits, logits.device)
        target = recorder.input("labels", torch.empty(3, dtype=labels.dtype, device="meta"), labels.device)

        def losses(x: Tensor) -> Tensor:
            for step in steps:
                args, kwargs = map_arg((step.args, step.kwargs), {step.all_input_nodes[0]: x}.get)
                x = function_of(step)(*args, **kwargs)
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            return F.cross_entropy(wide, target, reduction="none", **options)

        value = recorder.value(recorder.run(partial(losses, x)))
        text = write(recorder, "cross_entropy", [value], for_people=True).text
    row_axis(checked(text))
    if not differentiable(text)[0]:
        raise Untranslatable("PyTorch gives the logits a gradient of zeros, and the op would give none")
    return text


@lru_cache(64)
def _operator(text: str) -> Operator:
    return restore(text, True, "")


def _replace(
    linear: Node, slices: Sequence[Node], loss: Node, settings: dict[str, Any], op: Operator
) -> None:
    subscripts: list[Any] = [node.args[1] for node in slices]
    dtype = example(loss).dtype
    ignored, is_mean = settings["ignore_index"], settings["reduction"] == "mean"

    def normgen_linear_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
        for subscript in subscripts:
            hidden = hidden[subscript]
        total = linear_loss(op, torch.atleast_2d(hidden).flatten(0, -2), weight, labels, bias=bias)
        return (_mean(total, (labels != ignored).sum()) if is_mean else total).to(dtype)

    function: Callable[..., Tensor] = normgen_linear_loss
    operands = (argument(linear, at, name) for at, name in enumerate(("input", "weight", "bias")))
    with loss.graph.inserting_before(loss):
        fused = loss.graph.call_function(function, (*operands, settings["target"]))
    fused.meta |= {key: loss.meta[key] for key in (EXAMPLE, MEMORY, MODES)} | {TRAITS: Traits(Kind.OPAQUE)}
    loss.replace_all_uses_with(fused)
    node = loss
    while node is not linear:
        node, unused = node.all_input_nodes[0], node
        loss.graph.erase_node(unused)
    loss.graph.erase_node(linear)


def _mean(total: Tensor, rows: Tensor) -> Tensor:
    """As in PyTorch, that of no rows is NaN, and yet its gradient is zero."""
    return torch.where(rows > 0, total, torch.nan) / rows
