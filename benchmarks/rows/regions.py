"""The regions that the backend finds in real models, each written both as a spec and in PyTorch.

A row stores the region's own results. It leaves out the views and second names that the backend adds for
gradients, since an op on its own would have to copy them.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.rows.row import FORWARD, Array, Row
from normgen.binding.call_text import call_text_of
from normgen.binding.view import View
from normgen.ir.graph import walk
from normgen.ir.nodes import Gather, Put, Scatter
from normgen.ir.op import Op, Shape, is_group, shape_axes
from normgen.torch.compiling.calls import in_order
from normgen.torch.compiling.definitions import checked
from normgen.torch.compiling.modes import modes_of
from normgen.torch.compiling.nodes import example, memory_order
from normgen.torch.compiling.replay import Formula, Replay
from normgen.torch.compiling.sites import CallSite
from normgen.torch.translation.refusal import Untranslatable

LEAST_BYTES = 1 << 22  # forward; below that, the launch takes longer than memory does
_MOST_ALIKE = 4  # of one model's regions that do the same at other sizes
_FLOATS = "bf16", "f16", "f32"  # the least exact first


@dataclass(frozen=True)
class RegionRow(Row):
    differentiable: int = field(compare=False, default=0)  # how many outputs have a gradient
    build: str = field(compare=False, default="")

    @property
    def dtype(self) -> str:
        """Checks go by the least exact one."""
        dtypes = {array.dtype for array in (*self.inputs.values(), *self.outputs)}
        return next((dtype for dtype in _FLOATS if dtype in dtypes), "f32")

    @property
    def cotangents(self) -> tuple[Array, ...]:
        return self.outputs[: self.differentiable]


def distinct(rows: Sequence[RegionRow]) -> list[RegionRow]:
    """Of rows that several models have, the first."""
    firsts: dict[str, RegionRow] = {}
    for row in rows:
        firsts.setdefault(repr((row.spec, row.inputs)), row)
    return list(firsts.values())


def region_rows(model: str) -> list[RegionRow]:
    """It needs no GPU. A model that does not run on fake tensors gives the regions that it got to."""
    from benchmarks.models.fake_gpu import show_regions
    from benchmarks.models.zoo import ALL_MODELS

    alike = defaultdict[str, list[RegionRow]](list)

    def add(sites: Sequence[CallSite]) -> None:
        for site in {id(site.prepared): site for site in sites}.values():
            with suppress(Untranslatable):  # only its views read a tensor
                if site.region.stored and (row := _row(site)).bytes_moved(FORWARD) >= LEAST_BYTES:
                    alike[row.op].append(row)

    try:
        show_regions(partial(ALL_MODELS[model], False), add)
    except Exception as error:
        print(f"{model} stopped early: {str(error).strip()[:200]}", file=sys.stderr)
    kept = (row for rows in alike.values() for row in rows[:: -(-len(rows) // _MOST_ALIKE)])
    return [replace(row, name=f"{model}.{number:02} {row.op}") for number, row in enumerate(kept)]


def _row(site: CallSite) -> RegionRow:
    region, forward, full = site.region, site.prepared.jobs[0], site.call.definition.op
    places = sorted(range(len(region.stored)), key=lambda place: not region.outputs[place].has_gradient)
    replay = Replay(region.subgraph, outputs := [region.outputs[place] for place in places])
    replay.run()
    formula = replay.formula(full.name)
    op = checked(formula.text)
    # The writer names tensors by their places, and an input that only a view reads has gone.
    names = [full.inputs[site.formula.inputs.index(place)].name for place in formula.inputs]
    names += [each.name for each in full.inputs[-1:] if formula.is_random]
    views = {each.name: forward.views[name] for each, name in zip(op.inputs, names, strict=True)}
    inputs = {
        each.name: _input(op, each.name, views, name in (forward.recipe.wrt or ()))
        for each, name in zip(op.inputs, names, strict=True)
    }
    results = tuple(_array(forward.views[full.outputs[place].name]) for place in places)
    trains = site.prepared.jobs[-1].recipe.backward and any(of.fill == "normal" for of in inputs.values())
    row = RegionRow(op.name, "user", op.name, inputs, results, formula.keywords, trains)
    row = replace(
        row,
        differentiable=sum(output.has_gradient for output in outputs) if trains else 0,
        spec=_with_orders(formula.text, op, results),
        build=f"build {call_text_of(op, views, formula.keywords)}",
    )
    can_be_checked = not formula.is_random and all(of.dtype in (*_FLOATS, "i64") for of in inputs.values())
    can_be_checked &= all(of.dtype in _FLOATS for of in results)
    return replace(row, pytorch=_source(site, formula, row, places)) if can_be_checked else row


def _array(view: View, fill: str = "normal", limit: int = 0) -> Array:
    order = memory_order(torch.empty_strided(view.shape, view.strides, device="meta"))
    return Array(view.shape, str(view.dtype), fill, limit, order)


def _input(op: Op, name: str, views: dict[str, View], is_needy: bool) -> Array:
    if str(views[name].dtype) not in _FLOATS:
        return _array(views[name], "ids", _shortest_indexed(op, name, views))
    return _array(views[name], "state" if name in op.updates else "normal" if is_needy else "fixed")


def _shortest_indexed(op: Op, name: str, views: dict[str, View]) -> int:
    """The least size among the inputs' dimensions in which this input gives positions, or else 2."""
    load = next(each.load() for each in op.inputs if each.name == name)
    indexing = (node for node in walk(op.values) if isinstance(node, Gather | Scatter | Put))
    axes = {
        axis
        for node in indexing
        for axis, position in zip(node.indexed, node.positions, strict=True)
        if load in walk([position])
    }
    sizes = (
        size
        for each in op.inputs
        for slot, size in zip(reversed(each.shape), reversed(views[each.name].shape), strict=False)
        if axes.intersection(slot)
    )
    return min(sizes, default=2)


def _with_orders(text: str, op: Op, results: Sequence[Array]) -> str:
    """Each output declares the order in memory that the backend chose for it."""
    header, body = text.split(" {\n", 1)
    outputs = (
        f"{output.name}: {array.dtype}{_spelt(output.shape)} {_order(output.shape, array)}"
        for output, array in zip(op.outputs, results, strict=True)
    )
    return f"{header.rpartition(' -> ')[0]}\n        -> ({', '.join(outputs)}) {{\n{body}"


def _spelt(shape: Shape) -> str:
    slots = (f"({' '.join(slot)})" if len(slot) > 1 else "".join(slot) or "1" for slot in shape)
    return f"[{', '.join(slots)}]"


def _order(shape: Shape, array: Array) -> str:
    moving = [dim for dim in array.order if array.shape[dim] > 1]
    if moving == sorted(moving):
        return "contiguous"
    if any(map(is_group, shape_axes(shape))):
        return "channels_last"
    return f"order({', '.join(axis for dim in array.order for axis in shape[dim])})"


def _source(site: CallSite, formula: Formula, row: RegionRow, places: Sequence[int]) -> str:
    """In ATen's operators. The reference gets wider tensors, so a cast goes by the dtype of an input."""
    subgraph, first = site.region.subgraph, next(iter(row.inputs))

    def run(*given: Tensor) -> list[Tensor]:
        tensors = dict(zip(formula.inputs, given, strict=True))
        inputs = [
            tensors[place]
            if place in tensors
            else given[0].new_zeros(example(of).shape, dtype=example(of).dtype)
            for place, of in enumerate(subgraph.inputs)
        ]
        results = subgraph.function([site.region.stored[place] for place in places], {})(*inputs)
        return [in_order(result, array.order) for result, array in zip(results, row.outputs, strict=True)]

    examples = [example(subgraph.inputs[place]) for place in formula.inputs]
    with modes_of(subgraph.members[0]).for_replay(), examples[0].fake_mode:
        arrays = zip(examples, row.inputs.values(), strict=True)
        module = make_fx(run)(*(of.new_empty_strided(array.shape, array.strides) for of, array in arrays))
    for node, name in zip(module.graph.find_nodes(op="placeholder"), row.inputs, strict=True):
        node.name = node.target = name
    source = module.graph.python_code("self").src.replace("def forward(self, ", f"def {row.op}(")
    source = re.sub(r"device\(type='cuda', index=0\)", "device", source)
    source = re.sub(r"aten\.(_unsafe_)?view\.default", "aten.reshape.default", source)
    narrow = [name for name, array in row.inputs.items() if array.dtype == "bf16"]
    settings = f"device, narrow = {first}.device, {f'{narrow[0]}.dtype' if narrow else 'torch.bfloat16'}"
    source = source.replace("torch.bfloat16", "narrow").replace("):\n", f"):\n    {settings}\n", 1)
    return f"from math import inf, nan\n{source}"
