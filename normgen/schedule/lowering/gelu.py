"""Finds the gate in a GELU's slope by the polynomial of `gelu`, which takes half as long as `erf`."""

from normgen.ir.nodes import Map, Node
from normgen.ir.primitives import apply, gelu_gate
from normgen.ir.program import Program


def with_short_gates(program: Program) -> Program:
    """Only in a derivative, where the roundings that follow are larger than the polynomial's."""

    def rule(node: Node) -> Node:
        match node:
            case Map("add", (Map("mul", (Map("erf", (Map("mul", (x, _)),)), _)), _)) if node is gelu_gate(x):
                return apply("normal_cdf", x)
        return node

    return program.rewritten(rule) if program.is_derivative else program
