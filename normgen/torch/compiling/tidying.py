"""Takes out of a graph what would only stand between the nodes of a region."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from normgen.torch.compiling import private
from normgen.torch.compiling.effects import memory_of, redirect, relies_on_strides, visible_memory
from normgen.torch.compiling.modes import needs_gradient
from normgen.torch.compiling.nodes import EXAMPLE, example, name_of, tensor_operands
from normgen.torch.compiling.traits import TRAITS, Kind, Traits, kind_of, traits_of

_JOINS = {"cat", "concat", "concatenate"}
_ASKS_FOR_SIZE = {"size", "numel", "nelement", "sym_size", "sym_numel"}


def fix_real_numbers(graph: Graph) -> None:
    """Under `dynamic=True` even a norm's `eps` is a symbol. It becomes a constant again, under a guard."""
    for node in list(graph.nodes) if private.all_numbers_are_symbols() else ():
        value = example(node)
        if name_of(node) == "item" and isinstance(value, torch.SymFloat) and value.node.has_hint():
            _replace_by_constant(node, guard_scalar(value))
        elif isinstance(value, torch.SymFloat) and value.node.expr.is_number and name_of(node):
            _replace_by_constant(node, float(value.node.expr))


def _replace_by_constant(node: Node, constant: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda of: constant if of is node else of)
    node.graph.erase_node(node)


def compute_sizes(graph: Graph) -> None:
    """Works sizes out from the graph's symbols, so that no tensor is stored only to be asked for one."""
    tracer = GraphAppendingTracer(graph)
    symbols = {
        example(node).node.expr: Proxy(node, tracer)
        for node in graph.find_nodes(op="placeholder")
        if isinstance(example(node), torch.SymInt) and example(node).node.expr.is_Symbol
    }
    for node in list(graph.nodes):
        if name_of(node) in _ASKS_FOR_SIZE and tensor_operands(node):
            value = example(node)
            sizes = list(value) if isinstance(value, tuple) else [value]
            if all(isinstance(of, int) or of.node.expr.free_symbols <= symbols.keys() for of in sizes):
                _compute(node, sizes, symbols)


def _compute(node: Node, sizes: list[Any], symbols: dict[Any, Proxy]) -> None:
    graph, before = node.graph, node.prev
    with graph.inserting_before(node):
        found = [
            of if isinstance(of, int) else private.computed_in_graph(of.node.expr, symbols) for of in sizes
        ]
        found = [of.node if isinstance(of, Proxy) else of for of in found]
        is_shape = isinstance(example(node), tuple)
        new = (
            graph.call_function(torch.Size, (found,))
            if is_shape
            else graph.call_function(operator.pos, (*found,))
        )
    new.meta[EXAMPLE] = example(node)
    while (before := before.next) is not node:
        before.meta[TRAITS] = Traits(Kind.NUMBER)
    node.replace_all_uses_with(new)
    graph.erase_node(node)


def remove_idle_nodes(graph: Graph) -> None:
    """Those that return their operand as it is, such as a cast to its dtype, and those that nothing reads."""
    reliant = (
        operand for node in graph.nodes if relies_on_strides(node) for operand in tensor_operands(node)
    )
    shown = visible_memory(graph) | memory_of(reliant)
    for node in list(graph.nodes):
        _drop_empty_operands(node)
        traits = traits_of(node)
        # A tensor may be laid out unlike its example, and so this may copy where that shows.
        may_copy = (name_of(node) == "contiguous" or "memory_format" in node.kwargs) and memory_of(
            [node]
        ) & shown
        if traits.kind is Kind.FUSIBLE and traits.returns_operand and not (may_copy or traits.written):
            redirect(node, tensor_operands(node)[0])
    remove_unread_nodes(graph)


def _drop_empty_operands(node: Node) -> None:
    """Of a concatenation, as with an empty cache. The translator takes no empty tensor."""
    if name_of(node) in _JOINS and kind_of(node) is Kind.OPAQUE and node.args:
        operands: Any = node.args[0]
        kept = [of for of in operands if needs_gradient(of) or not _is_always_empty(of)]
        if 0 < len(kept) < len(operands) and all(example(of).dtype == example(node).dtype for of in kept):
            node.update_arg(0, kept)
            del node.meta[TRAITS]


def _is_always_empty(node: Node) -> bool:
    return any(isinstance(size, int) and size == 0 for size in example(node).shape)


def remove_unread_nodes(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        is_pure = kind_of(node) in (Kind.NUMBER, Kind.FUSIBLE) and not traits_of(node).written
        if (is_pure or node.target is private.log_usage) and not node.users and node.op != "placeholder":
            graph.erase_node(node)
