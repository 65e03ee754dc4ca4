"""A call on DTensors: each rank runs the op on its own shards, with `sharded=` if it has to."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from normgen.adapters.torch.autograd import with_modes
from normgen.adapters.torch.derived import Bound
from normgen.adapters.torch.distributed import on_named_group
from normgen.adapters.torch.local import Distribution, FromLocal, ToLocal, placed
from normgen.adapters.torch.tensors import are_plain, view_of
from normgen.binding.shapes import bind_axes, dimensions
from normgen.binding.signature import Arguments, Number, Options
from normgen.binding.view import View
from normgen.caching import cached_on_owner
from normgen.errors import CallError
from normgen.ir.graph import walk
from normgen.ir.nodes import Index, Reduce, Scatter, Size
from normgen.ir.op import Op, Shape, is_group
from normgen.ir.sizes import Extents
from normgen.passes.shard.partition import obstacle_to_sharding
from normgen.runtime.backward import Backward
from normgen.runtime.definition import Definition


class _Split(NamedTuple):
    """What one dimension of the mesh divides."""

    axis: str
    place: int  # among the dimensions of a group


def call(bound: Bound, tensors: Sequence[Any]) -> list[torch.Tensor]:
    definition = bound.definition
    op, signature, given = definition.op, definition.signature, definition.signature.by_name(tensors)
    mesh = _common_mesh(bound, given)
    extents = bind_axes(
        op, {n: view_of(of) for n, of in given.items()}, dict(signature.sizes(bound.parameters))
    )
    splits, parameters = _choose_splits(op, given, extents, mesh.shape), list(bound.parameters)
    for dim, split in enumerate(splits):
        if split and split.axis in signature.sizing:
            parameters[signature.sizing[split.axis]] //= mesh.shape[dim]
        if split and _is_crossed(op, split.axis):
            definition = on_named_group(definition, split.axis, mesh.get_group(dim).group_name)

    def distribution(name: str, shape: Sequence[int]) -> Distribution:
        dims = [split and _dimension_of(split, op.shapes[name], extents) for split in splits]
        of_value = tuple(Replicate() if dim is None else Shard(dim) for dim in dims)
        pairs = zip(splits, of_value, strict=True)
        of_gradient = tuple(Partial() if split and of.is_replicate() else of for split, of in pairs)
        return Distribution(mesh, tuple(shape), of_value, of_gradient)

    distributions = {name: distribution(name, tensor.shape) for name, tensor in given.items()}
    states = {
        name: placed(of, distributions[name].of_value) for name, of in given.items() if name in op.updates
    }
    local = {
        name: states[name].to_local() if name in states else ToLocal.apply(tensor, distributions[name])
        for name, tensor in given.items()
    }
    on_shards = replace(bound, definition=definition, parameters=parameters)
    results = on_shards([local.get(name) for name in signature.inputs])
    with torch.no_grad():
        for name in (name for name in states if states[name] is not given[name]):
            given[name].copy_(placed(states[name], given[name].placements))
    if not results:
        return []
    outputs = [
        distribution(each.name, View.holding(view_of(of).dtype, dimensions(each.shape, extents)).shape)
        for each, of in zip(op.outputs, results, strict=True)
    ]
    kept = _kept(on_shards, local)
    read = [tensor for name, tensor in given.items() if name in kept]
    read_results = [place for place, each in enumerate(op.outputs) if each.name in kept]
    return list(FromLocal.apply(outputs, read, read_results, *results))


def _kept(bound: Bound, local: dict[str, torch.Tensor]) -> list[str]:
    """The tensors that backward reads. A compiler sees for itself which are overwritten."""
    signature = bound.definition.signature
    tensors = [local.get(name) for name in signature.inputs]
    options = with_modes(signature, Arguments(tensors, [], bound.options)).options
    if options.wrt is None or not are_plain(tensors):
        return []
    views = tuple((name, view_of(tensor)) for name, tensor in local.items())
    sizes = tuple(
        of if name in signature.sizing else 0
        for name, of in zip(signature.parameters, bound.parameters, strict=True)
    )
    return _kept_by_job(bound.definition, views, sizes, options)


@cached_on_owner
def _kept_by_job(
    definition: Definition, views: tuple[tuple[str, View], ...], sizes: tuple[Number, ...], options: Options
) -> list[str]:
    backward = Backward(definition, definition.forward_job(dict(views), sizes, options))
    return [*backward.kept, *backward.held] if backward.differentiable else []


def _common_mesh(bound: Bound, given: dict[str, Any]) -> Any:
    op, mesh = bound.definition.op, next(of.device_mesh for of in given.values() if isinstance(of, DTensor))
    if bound.definition.sharding is not None:
        raise CallError(f"{op.name}: a DTensor says itself how it is split; drop `sharded=`")
    for name, tensor in given.items():
        if not isinstance(tensor, DTensor):
            raise CallError(f"{op.name}: `{name}` is a plain tensor among DTensors; use `DTensor.from_local`")
        if tensor.device_mesh != mesh:
            raise CallError(f"{op.name}: `{name}` is on {tensor.device_mesh}, but another input is on {mesh}")
    return mesh


def _choose_splits(
    op: Op, given: dict[str, Any], extents: Extents, mesh: Sequence[int]
) -> list[_Split | None]:
    """A cache stays where it is if it can, and else the first input. What cannot be split is collected."""
    declared = sorted(
        (each for each in op.inputs if each.name in given), key=lambda of: not op.is_put(of.name)
    )
    chosen: list[_Split | None] = []
    for dim, ranks in enumerate(mesh):
        sharded = (each for each in declared if type(given[each.name].placements[dim]) is Shard)
        wanted = (_splits_of(of.shape, extents)[given[of.name].placements[dim].dim] for of in sharded)
        exchanges = any(split and _is_crossed(op, split.axis) for split in chosen)
        chosen.append(None)
        for split in filter(None, wanted):
            parts = ranks * prod(count for count, of in zip(mesh, chosen, strict=False) if of == split)
            is_even = is_group(split.axis) or bool(extents[split.axis][0] % parts == 0)
            if _can_split(op, split, is_even) and not (exchanges and _is_crossed(op, split.axis)):
                chosen[-1] = split
                break
    return chosen


def _splits_of(shape: Shape, extents: Extents) -> list[_Split | None]:
    """For each dimension of an array."""
    return [
        _Split(slot[0], place) if slot else None
        for slot in shape
        for place in range(len(extents[slot[0]]) if slot and is_group(slot[0]) else 1)
    ]


def _dimension_of(split: _Split, shape: Shape, extents: Extents) -> int | None:
    splits = _splits_of(shape, extents)
    return splits.index(split) if split in splits else None


@cached_on_owner
def _can_split(op: Op, split: _Split, is_even: bool) -> bool:
    nodes, axis = walk(op.values), split.axis
    slots = [slot for shape in op.shapes.values() for slot in shape if axis in slot]
    must_be_even = any(len(slot) > 1 for slot in slots) or any(each.name == axis for each in op.parameters)
    return not (
        obstacle_to_sharding(nodes, op.sizes, axis)
        or any(slot[0] != axis for slot in slots)
        or (must_be_even and not is_even)
        or (split.place and Index(axis) in nodes)
    )


@cached_on_owner
def _is_crossed(op: Op, axis: str) -> bool:
    """Whether a rank needs to know of the others."""
    spanned = (
        node.over if isinstance(node, Reduce | Scatter) else node.of if isinstance(node, Size) else ()
        for node in walk(op.values)
    )
    return any(axis in axes for axes in spanned) or Index(axis) in walk(op.values)
