"""Moves tensors that are only gathered and stored as integers, so that every bit arrives."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import Labels, walk
from normgen.ir.nodes import Const, Gather, Node
from normgen.ir.numerics import round_to
from normgen.ir.primitives import all_inside, apply
from normgen.ir.program import Tensor
from normgen.passes.simplify import ungathered


def move_as_bits(
    candidates: Collection[str], tensors: dict[str, Tensor], stores: dict[str, Node], labels: Labels
) -> tuple[dict[str, Tensor], dict[str, Node]]:
    """Retypes each float candidate that is only copied to its own dtype, along with its copies."""
    tensors, stores = dict(tensors), dict(stores)
    for name in candidates:
        source = tensors[name]
        if source.dtype.kind is not Kind.REAL:
            continue
        copies = {
            stored: _gathers(value)
            for stored, value in stores.items()
            if ungathered(value) is source.load() and tensors[stored].dtype is source.dtype
        }
        other_uses = [value for stored, value in stores.items() if stored not in copies]
        other_uses += [at for gathers in copies.values() for gather in gathers for at in gather.positions]
        if not copies or source.load() in walk(other_uses):
            continue
        for retyped in (name, *copies):
            tensors[retyped] = replace(tensors[retyped], dtype=source.dtype.bits)
        for stored, gathers in copies.items():
            stores[stored] = tensors[name].load()
            for gather in gathers:
                stores[stored] = _gather_bits(gather, stores[stored], source.dtype)
                if gather in labels:
                    labels[stores[stored]] = labels[gather]
    return tensors, stores


def _gathers(value: Node) -> list[Gather]:
    """The chain of gathers that ends in `value`, first to last."""
    chain = []
    while isinstance(value, Gather):
        chain.append(value)
        value = value.source
    return chain[::-1]


def _gather_bits(gather: Gather, source: Node, dtype: DType) -> Node:
    fill = np.nan if gather.fill is None else gather.fill.value
    bits = Const(round_to(np.asarray(fill), dtype).view(dtype.bits.numpy).item())
    if gather.fill is not None:
        return Gather(source, gather.indexed, gather.positions, bits)
    # Only a gather with no fill reports a bad index, and that one gives 0 for integers.
    indexed = Gather(source, gather.indexed, gather.positions, None)
    return apply("where", all_inside(gather.indexed, gather.positions), indexed, bits)
