"""Lets a linear layer compute its input again for backward, where the op that made it keeps all it needs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from normgen.adapters.torch import private
from normgen.adapters.torch.tensors import are_plain
from normgen.torch.compiling import boundaries
from normgen.torch.compiling.modes import needs_gradient
from normgen.torch.compiling.nodes import argument, count, example, has_usual_shapes, name_of
from normgen.torch.compiling.sites import CallSite
from normgen.torch.compiling.traits import Kind, kind_of


def linear_after(site: CallSite) -> Node | None:
    """The one reader of the op's one result, if only that reader would keep it, as with an activation."""
    region, kept = site.region, site.kept
    if (
        len(region.outputs) != 1
        or not region.stored
        or site.formula.is_random
        or site.call.definition.op.updates
    ):
        return None
    (result,) = region.stored
    if result in kept or not set(kept).issuperset(site.operands) or count(result) < boundaries.LARGE:
        return None
    linear, *others = (user for user in result.users if user not in region.members)
    if others or name_of(linear) != "linear" or kind_of(linear) is not Kind.PRODUCT:
        return None
    weight, bias = argument(linear, 1, "weight"), argument(linear, 2, "bias")
    is_plain = has_usual_shapes(linear) and example(result).dim() > 1 and result not in (weight, bias)
    has_one_dtype = all(example(of).dtype == example(linear).dtype for of in linear.all_input_nodes)
    return linear if is_plain and has_one_dtype and needs_gradient(weight, linear) else None


def recompute_input(linear: Node, call: Node) -> None:
    """`call` is that of the op."""
    op: Any = call.target

    def recomputing_linear(*tensors: Any) -> Tensor:
        if private.is_watched() or private.transforms_are_active() or not are_plain(tensors):
            return F.linear(*tensors[:3])
        return _apply(op, *tensors)

    operands = [argument(linear, place, name) for place, name in enumerate(("input", "weight", "bias"))]
    linear.op, linear.target = "call_function", recomputing_linear
    linear.args, linear.kwargs = (*operands, *call.args), {}


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, op: Callable[..., Any], x: Tensor, weight: Tensor, bias: Tensor | None, *operands: Tensor
    ) -> Tensor:
        ctx.op = op
        ctx.save_for_backward(weight, *operands)
        ctx.set_materialize_grads(False)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        weight, *operands = ctx.saved_tensors
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        _, needs_x, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        of_weight = rows.T @ ctx.op(*operands)[0].reshape(-1, weight.shape[1]) if needs_weight else None
        of_x = gradient @ weight if needs_x else None
        return None, of_x, of_weight, rows.sum(0) if needs_bias else None, *[None] * len(operands)


_apply = private.direct_apply(_Linear)
