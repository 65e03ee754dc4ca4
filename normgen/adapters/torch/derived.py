"""Calls of derived ops. They go through the same door as any other, so they can be transformed again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normgen.binding.signature import Number, Options
from normgen.caching import cached_on_owner
from normgen.errors import CallError
from normgen.ir.op import shape_axes
from normgen.runtime.definition import Definition
from normgen.runtime.groups import Group
from normgen.runtime.library import loads
from normgen.runtime.operator import Operator


@cached_on_owner
def _operator(definition: Definition) -> Operator:
    return Operator(definition)


@dataclass(frozen=True)
class Bound:
    """An op with all but its tensors."""

    definition: Definition
    parameters: Sequence[Number]
    options: Options

    def derived(self, *step: Any) -> "Bound":
        return replace(self, definition=self.definition.derived(*step))

    def __call__(self, tensors: Sequence[Any], out: Sequence[Any] | None = None) -> tuple[Tensor, ...]:
        names, options = self.definition.signature.parameters, self.options
        keywords: dict[str, Any] = dict(zip(names, self.parameters, strict=True))
        keywords |= {"out": out, "out_dtype": options.out_dtype, "deterministic": options.deterministic}
        results = _operator(self.definition)(*tensors, **keywords)
        return () if results is None else results if isinstance(results, tuple) else (results,)


class Likeness(NamedTuple):
    """What is left of a tensor whose values nothing reads."""

    shape: Sequence[int]
    dtype: torch.dtype

    def placeholder(self, device: torch.device) -> Tensor:
        """It takes the memory of one element."""
        return torch.empty_strided(self.shape, [0] * len(self.shape), dtype=self.dtype, device=device)

    def zeros(self, device: torch.device) -> Tensor:
        return torch.zeros((), dtype=self.dtype, device=device).expand(self.shape)


def pull_back(
    forward: Bound,
    wrt: tuple[str, ...],
    likenesses: Mapping[str, Likeness],
    known: Mapping[str, Tensor],
    cotangents: Mapping[str, Tensor | None],
) -> list[Tensor]:
    """The gradients of `wrt`, by the op's derivative.

    `likenesses` are of the call's inputs and outputs, `known` has some of those, and `cotangents` has an
    entry for each output that can have a gradient.
    """
    op, sharding = forward.definition.op, forward.definition.sharding
    given = {name: cotangent for name, cotangent in cotangents.items() if cotangent is not None}
    device, read = next(iter(given.values())).device, tuple(name for name in cotangents if name in known)
    lost = {each.name for each in op.inputs if each.name in likenesses} - known.keys()
    backward = forward.derived("backward", tuple(given), wrt, read)
    if lost & backward.definition.op.reads:  # a term that cancels among all outputs may remain among a few
        given = {
            name: given[name] if name in given else likenesses[name].zeros(device) for name in cotangents
        }
        backward = forward.derived("backward", tuple(given), wrt, read)
    if lost := lost & backward.definition.op.reads:
        raise CallError(f"{op.name}: a higher derivative needs `{min(lost)}`, which the call did not keep")
    inputs = [
        known[name] if name in known else likenesses[name].placeholder(device) if name in likenesses else None
        for name in forward.definition.signature.inputs
    ]
    inputs += [known[name] for name in read]
    if sharding is None:
        return list(backward([*inputs, *given.values()]))
    # What every rank has in common gets the sum of their gradients, of which each takes an equal share.
    common = {name for name, shape in op.shapes.items() if sharding.axis not in shape_axes(shape)}
    sums = [_total(of, sharding.group) if name in common else of for name, of in given.items()]
    found = zip(wrt, backward([*inputs, *sums]), strict=True)
    return [of / sharding.group.size if name in common else of for name, of in found]


def _total(tensor: Tensor, group: Group) -> Tensor:
    return _sum_of_ranks()(tensor[None], sharded={"R": group})


@cache
def _sum_of_ranks() -> Operator:
    return loads("op sum_of_ranks(x: [R, ...]) -> y: [...] { y = sum(x, R) }")["sum_of_ranks"]
