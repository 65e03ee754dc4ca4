"""Translates nodes of a graph by running them under the recorder."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, guard_scalar
from torch.fx.node import map_arg

from normgen.torch.compiling.nodes import CASTS, EXAMPLE, example, hint, is_real, name_of, tensor_operands
from normgen.torch.private import tree_map, without_dispatch_modes
from normgen.torch.translation.recorder import Recorder
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.trace import operator_of
from normgen.torch.translation.writer import write


class Replay:
    """The op that does the work of some nodes of a graph, with the nodes that it reads and overwrites."""

    def __init__(
        self,
        members: Collection[Node],
        first: Sequence[Node],
        rounded: dict[Node, torch.dtype],
        returned: int,
    ) -> None:
        """The op for `members`. It returns the first few of `rounded`, which lie like the `first` nodes."""
        self._recorder = recorder = Recorder(rounds=False)
        self._sizes: dict[sympy.Symbol, Any] = {}  # the graph's for each of the recorder's
        read = [*first, *(operand for node in sorted(members) for operand in tensor_operands(node))]
        self._values: dict[Node, Any] = {
            node: self._input(node) for node in dict.fromkeys(read) if node not in members
        }
        nodes = dict(zip(recorder.inputs, self._values, strict=True))
        self._dtypes = {node: example(node).dtype for node in members if is_real(node)}
        device = example(first[0]).device.type

        def run() -> list[Tensor]:
            with torch.autocast(device, enabled=False):
                for node in sorted(members):
                    self._values[node] = self._run(node)
                    if node in rounded:
                        self._values[node] = self._values[node].to(rounded[node])
            return [self._values[node] for node in rounded][:returned]

        try:
            self.spec = write(recorder, "norm", list(map(recorder.value, recorder.run(run))))
        except (RuntimeError, ValueError) as error:
            raise Untranslatable(f"it does not run on its examples: {error}") from None
        self.op = operator_of(self.spec)
        self.uses_running_stats = recorder.recording.uses_running_stats
        self.has_channels = bool(recorder.recording.norms & {"batch_norm", "group_norm", "instance_norm"})
        self.operands = [nodes[given] for given in self.spec.inputs]
        self.state = [nodes[given] for given in self.spec.inputs if given.update]

    def guard_sizes(self) -> None:
        """The graph is then compiled again for sizes at which the op would not hold."""
        sizes, symbols = (
            self._recorder.recording.sizes,
            [of for of in self._sizes.values() if not isinstance(of, int)],
        )
        outer = {
            symbol: sympy.Integer(of) if isinstance(of, int) else of.node.expr
            for symbol, of in self._sizes.items()
        }
        for condition in (*sizes.conditions, *sizes.bounds, *self._recorder.branches):
            try:
                needed = condition.xreplace(outer)
                holds = symbols[0].node.shape_env.evaluate_expr(needed) if needed.free_symbols else needed
            except GuardOnDataDependentSymNode:
                holds = False
            if not holds:
                raise Untranslatable("it holds only for some sizes, and they depend on the data")

    def _input(self, node: Node) -> Tensor:
        outer = example(node)
        with without_dispatch_modes():
            shape, strides = list(map(hint, outer.shape)), list(map(hint, outer.stride()))
            like = torch.empty_strided(shape, strides, dtype=outer.dtype, device="meta")
        fake = self._recorder.input("x" if outer.dim() > 1 else "w", like, outer.device)
        for dim, size in zip(self._recorder.value(fake).dims, outer.shape, strict=True):
            self._sizes |= {axis.size: size for axis in dim}
        return fake

    def _number(self, value: Any) -> Any:
        """A size stays a symbol if it follows from the operands' sizes. All else is fixed, under a guard."""
        if not isinstance(value, torch.SymInt | torch.SymFloat):
            return value
        inner = {of.node.expr: symbol for symbol, of in self._sizes.items() if not isinstance(of, int)}
        if isinstance(value, torch.SymInt) and value.node.expr.free_symbols <= inner.keys():
            sizes = self._recorder.recording.sizes
            return sizes.for_code(value.node.expr.xreplace(inner))
        if not value.node.has_hint():
            raise Untranslatable("a setting depends on the data")
        return guard_scalar(value)

    def _run(self, node: Node) -> Any:
        def operand(given: Node) -> Any:
            if given not in self._values:
                return tree_map(self._number, given.meta[EXAMPLE])
            value, dtype = self._values[given], self._dtypes.get(node)
            # Autocast may have been on, and widened it.
            is_narrower = dtype and isinstance(value, Tensor) and value.dtype.itemsize < dtype.itemsize
            return value.to(dtype) if is_narrower and name_of(node) not in CASTS else value

        args, kwargs = map_arg((node.args, node.kwargs), operand)
        target: Callable[..., Any] | str = operator.add if name_of(node) in ("iadd", "add_") else node.target
        result = (
            getattr(args[0], target)(*args[1:], **kwargs)
            if isinstance(target, str)
            else target(*args, **kwargs)
        )
        return result.to(dtype) if (dtype := self._dtypes.get(node)) and result.dtype != dtype else result
