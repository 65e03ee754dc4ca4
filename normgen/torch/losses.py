"""`linear_loss`: a linear layer and a loss, a few rows at a time."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from normgen.adapters.torch import private
from normgen.adapters.torch.eager import gradients_over
from normgen.adapters.torch.tensors import are_plain
from normgen.caching import cached_on_owner
from normgen.errors import CallError
from normgen.ir.graph import walk
from normgen.ir.nodes import Load
from normgen.ir.op import Op, Shape, is_group, shape_axes
from normgen.ir.verify import mentioned_axes
from normgen.passes.axes import batch_axes
from normgen.runtime.inspection import definition_in
from normgen.runtime.library import loads
from normgen.runtime.operator import Operator

# Each chunk reads, rounds and writes the weight's whole gradient, so more would cost time and digits.
_CHUNKS = 4
_ROWS = 128  # of a product's tile. A chunk has a multiple of them.
_ALIGNED_BYTES = 16


@torch.compiler.disable
def linear_loss(
    op: Operator, hidden: Tensor, weight: Tensor, /, *inputs: Any, bias: Tensor | None = None, **keywords: Any
) -> Any:
    """`op(F.linear(hidden, weight, bias), *inputs, **keywords).sum()` in f32, without holding all the logits.

    The op's first input is `[..., V]`, and its first output has one number for each row. Inputs that have
    the rows' axes are cut with them. An op with more outputs gives a tuple, in which those carry no gradient.
    """
    if not isinstance(op, Operator):
        raise CallError(
            f"`linear_loss` takes an op, not {type(op).__name__}; `normgen.torch.trace` makes one"
        )
    signature = definition_in(op).signature
    axis = row_axis(signature.op)
    if unsuitable := keywords.keys() & {"out", "sharded"}:
        raise CallError(f"`linear_loss` takes no `{unsuitable.pop()}=`")
    others = signature.bind([hidden, *inputs], keywords).arrays[1:]
    keywords = {name: value for name, value in keywords.items() if name not in signature.inputs}
    _check(hidden, weight, bias, others)
    if torch.is_autocast_enabled(device := hidden.device.type) and hidden.dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(device)
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    loss = _Loss(op, keywords, axis, hidden.shape[:-1])
    tensors: list[Any] = [hidden, weight, bias, *others]
    is_seen = private.is_watched() or private.transforms_are_active() or not are_plain(tensors)
    results = loss.whole(*tensors) if is_seen else _InChunks.apply(loss, torch.is_grad_enabled(), *tensors)
    return results[0] if len(results) == 1 else results


def missing_width(width: int, dtype: torch.dtype) -> int:
    """cuBLAS takes up to three times as long unless each row of a result starts at a multiple of 16 bytes."""
    return -width % (_ALIGNED_BYTES // dtype.itemsize) if dtype.itemsize == 2 else 0


@cached_on_owner
def row_axis(op: Op) -> str:
    """The axis or group along which the logits are cut. Raises unless the op treats each row by itself."""
    logits = op.inputs[0].shape
    fault = f"{op.name}: `linear_loss` needs an op"
    if len(logits) < 2 or len(logits[0]) != 1 or any(map(is_group, shape_axes(logits[1:]))):
        raise CallError(f"{fault} whose first input is `[..., V]`")
    if not op.outputs or set(shape_axes(op.outputs[0].shape)) != set(shape_axes(logits[:-1])):
        raise CallError(f"{fault} whose first output has one number for each row")
    if op.updates:
        raise CallError(f"{fault} that writes no state, since it runs once for each chunk of rows")
    (axis,) = logits[0]
    leaves = (node for node in walk(op.values) if not node.operands and not isinstance(node, Load))
    counted = {name for leaf in leaves for name in mentioned_axes(leaf)}
    is_factor = any(axis in slot and len(slot) > 1 for shape in op.shapes.values() for slot in shape)
    if axis not in batch_axes(op) or axis in counted or is_factor:
        raise CallError(
            f"{fault} that treats each row by itself, but this one reduces, gathers or counts along `{axis}`"
        )
    return axis


def _check(hidden: Any, weight: Any, bias: Any, others: Sequence[Any]) -> None:
    given = [hidden, weight, *(of for of in (bias, *others) if of is not None)]
    if not all(isinstance(of, Tensor) for of in given):
        raise CallError("`linear_loss` takes PyTorch tensors")
    if hidden.dim() < 1 or weight.dim() != 2 or hidden.shape[-1] != weight.shape[1]:
        shapes = f"{list(hidden.shape)} and {list(weight.shape)}"
        raise CallError(f"`linear_loss`: `hidden` must be [..., H] and `weight` [V, H], not {shapes}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise CallError(f"`linear_loss`: `bias` must be [{len(weight)}], not {list(bias.shape)}")


@dataclass(frozen=True)
class _Loss:
    """All of a call but its tensors."""

    op: Operator
    keywords: dict[str, Any]
    axis: str
    leading: torch.Size  # the logits' dimensions before the last

    @property
    def declared(self) -> Op:
        return definition_in(self.op).op

    @property
    def rows(self) -> torch.Size:
        """The dimensions that `axis` stands for."""
        others = len(self.declared.inputs[0].shape) - 2
        return self.leading[: len(self.leading) - others] if is_group(self.axis) else self.leading[:1]

    def outputs(self, logits: Tensor, *others: Any) -> tuple[Tensor, ...]:
        results = self.op(logits, *others, **self.keywords)
        return results if isinstance(results, tuple) else (results,)

    def whole(self, hidden: Tensor, weight: Tensor, bias: Any, *others: Any) -> tuple[Tensor, ...]:
        first, *rest = self.outputs(F.linear(hidden, weight, bias), *others)
        return _total(first), *(output.detach() for output in rest)

    def place(self, shape: Shape, tensor: Tensor, rank: int) -> int | None:
        """The first of a tensor's dimensions that count rows, where `rank` of them do."""
        if (self.axis,) not in shape:
            return None
        place = shape.index((self.axis,))
        follows_group = any(map(is_group, shape_axes(shape[:place])))
        return tensor.dim() - (len(shape) - place - 1) - rank if follows_group else place

    def flattened(self, shape: Shape, tensor: Any) -> tuple[Any, int | None]:
        """With one dimension for the rows, and the place of that."""
        if tensor is None or (place := self.place(shape, tensor, len(self.rows))) is None:
            return tensor, None
        end = place + len(self.rows)
        if tensor.shape[place:end] != self.rows:
            sizes = f"{list(tensor.shape)}, and the logits have the rows {list(self.rows)}"
            raise CallError(f"{self.declared.name}: an input of `linear_loss` is {sizes}")
        return tensor.reshape(*tensor.shape[:place], prod(self.rows), *tensor.shape[end:]), place


def _total(losses: Tensor) -> Tensor:
    return losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))


class _InChunks(torch.autograd.Function):
    """The sum's gradients are found along with it, and backward only scales them."""

    @staticmethod
    def forward(ctx: Any, loss: _Loss, differentiates: bool, *tensors: Any) -> tuple[Tensor, ...]:
        needs = [differentiates and need for need in ctx.needs_input_grad[2:]]
        chunks = _Chunks(loss, tensors, needs)
        count = prod(loss.rows)
        step = max(-(-count // (_CHUNKS * _ROWS)), 1) * _ROWS
        # A checkpoint around this call must not see what a chunk keeps for a moment.
        with (
            saved_tensors_hooks(Tensor.detach, Tensor.detach)
            if private.saved_tensor_hooks(True)
            else nullcontext()
        ):
            outputs = [chunks.run(start, min(step, count - start)) for start in range(0, max(count, 1), step)]
        firsts, *others = zip(*outputs, strict=True)
        rest = [
            chunks.joined(of.shape, parts)
            for of, parts in zip(loss.declared.outputs[1:], others, strict=True)
        ]
        ctx.loss, ctx.gradients = loss, chunks.gradients()
        ctx.save_for_backward(*tensors)
        total = _total(torch.cat([first.flatten() for first in firsts]))
        ctx.mark_non_differentiable(*rest, *[total] * (not chunks.has_gradients))
        ctx.set_materialize_grads(False)
        return total, *rest

    @staticmethod
    def backward(ctx: Any, scale: Any, *_: Any) -> tuple[Any, ...]:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if scale is None:
            return (None,) * (2 + len(tensors))
        if torch.is_grad_enabled():  # a higher derivative needs all the logits
            inputs = [of.view_as(of) if need else of for of, need in zip(tensors, needs, strict=True)]
            needy = [of for of, need in zip(inputs, needs, strict=True) if need]
            total = ctx.loss.whole(*inputs)[0]
            found = iter(torch.autograd.grad(total, needy, scale, create_graph=True, allow_unused=True))
            return None, None, *(next(found) if need else None for need in needs)
        gradients, in_place = ctx.gradients, not private.keeps_graph() and are_plain([scale])
        if in_place:  # so that autograd can take them as they are
            del ctx.gradients
        pairs = zip(gradients, tensors, strict=True)
        return (
            None,
            None,
            *(None if of is None else _scaled(of, scale, in_place).view_as(given) for of, given in pairs),
        )


def _scaled(gradient: Tensor, scale: Tensor, in_place: bool) -> Tensor:
    """PyTorch's own product with a tensor of one element takes three times as long."""
    return _scaling()(gradient, scale, out=gradient) if in_place else gradient * scale


@cache
def _scaling() -> Operator:
    return loads("op scale_gradient(x: [...], scale: []) -> y { y = x * scale }")["scale_gradient"]


class _Chunks:
    """Runs some rows at a time, and adds up their gradients. `tensors` are those of `_Loss.whole`."""

    def __init__(self, loss: _Loss, tensors: Sequence[Any], needs: Sequence[bool]) -> None:
        hidden, weight, bias, *others = tensors
        shapes = [declared.shape for declared in loss.declared.inputs]
        self._loss, self._needs, self._width = loss, needs, len(weight)
        self.has_gradients = False
        missing = missing_width(len(weight), weight.dtype)
        self._weight = F.pad(weight, (0, 0, 0, missing)) if missing else weight
        self._bias = F.pad(bias, (0, missing)) if missing and bias is not None else bias
        self._hidden, _ = loss.flattened(shapes[0], hidden)
        self._others = list(map(loss.flattened, shapes[1:], others))
        self._of_hidden = self._hidden.new_zeros(self._hidden.shape) if needs[0] else None
        self._of_weight: Tensor | None = None
        self._of_bias = _zeros_for_sum(self._bias) if needs[2] else None
        self._of_others = [
            None if not need else _zeros_for_sum(tensor) if place is None else tensor.new_zeros(tensor.shape)
            for (tensor, place), need in zip(self._others, needs[3:], strict=True)
        ]

    def gradients(self) -> list[Tensor | None]:
        unpadded = (of if of is None else of[: self._width] for of in (self._of_weight, self._of_bias))
        return [self._of_hidden, *unpadded, *self._of_others]

    def run(self, start: int, count: int) -> list[Tensor]:
        """The op's outputs for these rows. The logits' gradient takes their place, and padding stays zero."""
        hidden = self._hidden.narrow(0, start, count)
        padded = F.linear(hidden, self._weight, self._bias)
        inputs = [logits := padded[..., : self._width]]
        inputs += [of if place is None else of.narrow(place, start, count) for of, place in self._others]
        needs = zip(inputs, [any(self._needs[:3]), *self._needs[3:]], strict=True)
        with torch.enable_grad():
            outputs = self._loss.outputs(
                *(of if of is None else of.detach().requires_grad_(need) for of, need in needs)
            )
        if outputs[0].requires_grad:
            self.has_gradients = True
            first, *names = (declared.name for declared in self._loss.declared.inputs)
            found = gradients_over(first, outputs[0], torch.ones_like(outputs[0]))
            if first in found:
                if found[first].data_ptr() != logits.data_ptr():
                    logits.copy_(found[first])
                self._add_products(padded.flatten(0, -2), hidden.flatten(0, -2), start, count)
            for name, total, (_, place) in zip(names, self._of_others, self._others, strict=True):
                if total is not None:
                    (total if place is None else total.narrow(place, start, count)).add_(found[name])
        return [output.detach() for output in outputs]

    def _add_products(self, of_logits: Tensor, hidden: Tensor, start: int, count: int) -> None:
        if self._of_hidden is not None:
            torch.mm(of_logits, self._weight, out=self._of_hidden.narrow(0, start, count).flatten(0, -2))
        if self._of_bias is not None:
            self._of_bias += of_logits.sum(0, dtype=self._of_bias.dtype)
        if not self._needs[1]:
            return
        if hidden.dtype is torch.float16:  # whose range a sum could leave before it is scaled
            product = _product_in_f32(of_logits.T, hidden)
            self._of_weight = product if self._of_weight is None else self._of_weight.add_(product)
        elif self._of_weight is None:
            self._of_weight = of_logits.T @ hidden
        else:
            self._of_weight.addmm_(of_logits.T, hidden)

    def joined(self, shape: Shape, parts: Sequence[Tensor]) -> Tensor:
        """An output for all the rows."""
        if (place := self._loss.place(shape, parts[0], 1)) is None:
            return parts[0]
        whole = torch.cat(list(parts), place)
        return whole.view(*whole.shape[:place], *self._loss.rows, *whole.shape[place + 1 :])


def _zeros_for_sum(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32))


def _product_in_f32(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else left.float() @ right.float()
