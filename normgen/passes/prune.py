"""Drops from a program what its stores do not need."""

from collections.abc import Iterable
from dataclasses import replace

from normgen.ir.graph import walk
from normgen.ir.nodes import NO_AXES, Load
from normgen.ir.program import Program
from normgen.ir.verify import mentioned_axes


def pruned(program: Program, kept: Iterable[str] = ()) -> Program:
    """With only the tensors, axes and labels that its stores need, and the tensors `kept`. Stores go last."""
    nodes = walk(program.stores.values())
    used = {node.tensor for node in nodes if isinstance(node, Load)}.union(program.stores, kept)
    names = sorted((name for name in program.tensors if name in used), key=program.stores.__contains__)
    axes = NO_AXES.union(*map(mentioned_axes, nodes), *(program.tensors[name].axes for name in names))
    return replace(
        program,
        axes=tuple(axis for axis in program.axes if axis in axes),
        tensors={name: program.tensors[name] for name in names},
        labels={node: program.labels[node] for node in nodes if node in program.labels and node.operands},
        model_axes=program.model_axes & axes,
        batch_axes=program.batch_axes & axes,
    )
