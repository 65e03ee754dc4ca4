"""The passes in order: from an op and the dtypes of a call to its forward and backward programs."""

import dataclasses
from collections.abc import Iterable, Mapping

from normgen.errors import CallError
from normgen.ir.dtypes import FLOATS, DType
from normgen.ir.exact import Exact, under_steps
from normgen.ir.graph import Labels, replace, walk
from normgen.ir.nodes import Node, Reduce, Scatter
from normgen.ir.op import Op
from normgen.ir.program import Program, Role, Tensor
from normgen.ir.verify import verify
from normgen.passes import axes, save
from normgen.passes.bitwise import move_as_bits
from normgen.passes.differentiate import carrying_gradient, gradients, without_reports
from normgen.passes.finalize import finalize
from normgen.passes.prune import pruned
from normgen.passes.simplify import build
from normgen.passes.specialize import Specialized, Variant, specialize


def forward(op: Op, variant: Variant) -> Program:
    """Stores the outputs, and `new.<input>` for each update."""
    formula = specialize(op, variant)
    labels = dict(formula.labels)
    stores = _mapped(formula.stores, finalize(formula.stores.values(), _exact(formula), labels))
    return _forward_program(formula, formula.tensors, stores, labels)


def training(op: Op, variant: Variant, wrt: tuple[str, ...], recomputes: tuple[str, ...] = ()) -> "Training":
    """No statistic within the axes `recomputes` is saved."""
    return Training(specialize(op, variant), wrt, recomputes)


class Training:
    """A forward program that also stores `saved.*` and `old.*`, and the backward programs that read them."""

    def __init__(self, formula: Specialized, wrt: tuple[str, ...], recomputes: tuple[str, ...]) -> None:
        op, tensors = formula.op, dict(formula.tensors)
        floats = {
            t.name: tensors[t.name]
            for t in op.inputs
            if t.name in tensors and tensors[t.name].dtype in FLOATS
        }
        for name in wrt:
            if name not in floats:
                raise CallError(f"{op.name}: `{name}` has no gradient; wrt may name: {', '.join(floats)}")
        loads = {tensor.load() for tensor in floats.values()}

        def reached(values: dict[str, Node]) -> tuple[str, ...]:
            active = carrying_gradient(values.values(), loads)
            return tuple(
                name for name, of in values.items() if tensors[name].dtype in FLOATS and of in active
            )

        # `x ** 0` has a gradient, though it does not vary once it is simplified.
        self.differentiable = reached({output.name: output.value for output in op.outputs})
        self.varying = frozenset(reached({output.name: formula.stores[output.name] for output in op.outputs}))
        self._formula = formula
        self._wrt = wrt
        self._tensors = tensors

        # What serves the gradients of all outputs is saved; it has to serve any few of them too.
        stores, grads, labels = self._derive(self.differentiable)
        statistics = save.statistics(
            stores.values(), list(grads.values()), frozenset(recomputes), tensors.values()
        )
        outputs = {output.name: stores[output.name] for output in op.outputs}
        self._reads = save.outputs_to_read(outputs, list(grads.values()), statistics, tensors, formula.real)
        self._reads |= {stores[each.name]: tensors[each.name].load() for each in op.outputs if each.is_copy}
        needed = set(walk(grads.values(), stop={*statistics, *self._reads}.__contains__))
        inexact = needed.difference(
            statistics, self._reads, under_steps((g, formula.real) for g in grads.values())
        )
        for name, value in outputs.items():
            if value in inexact and (digits := save.lost_digits(value, tensors[name], formula.real)):
                lost = Tensor(
                    _unused(Role.SAVED.of(name), tensors), tensors[name].axes, DType.I16, Role.SAVED
                )
                self._keep(lost, digits, stores)
                self._reads[value] = save.with_digits(tensors[name], lost)
        in_order = save.axis_order(op.axes, formula.tensors.values(), stores.values())
        for node in (node for node in statistics if node in needed and node not in self._reads):
            name = _unused(Role.SAVED.of(_name_of(node, labels)), tensors)
            dtype = save.dtype_of(node, formula.real)
            self._keep(Tensor(name, in_order(node.axes), dtype, Role.SAVED), node, stores)
        needed = set(walk(grads.values()))  # behind the statistics too, for higher derivatives
        for state in (tensors[name] for name in op.updates if name in tensors):
            if state.load() in needed:
                self._keep(state.derived(Role.OLD_STATE), state.load(), stores)
        self.forward = _forward_program(formula, tensors, stores, labels)

    def backward(
        self, cotangents: Mapping[str, DType], accumulate: Mapping[str, DType] | None = None
    ) -> Program:
        """Stores `d.<input>` for each of `wrt`, added to `acc.<input>` for those in `accumulate`.

        `cotangents` gives the dtype of `d.<output>` for the outputs whose gradient is not zero.
        """
        return self._backward_program(cotangents, accumulate or {}, self._reads)

    def reference(
        self, cotangents: Mapping[str, DType], accumulate: Mapping[str, DType] | None = None
    ) -> Program:
        """As `backward`, from the inputs and `d.<output>` alone."""
        return self._backward_program(cotangents, accumulate or {}, {})

    def _keep(self, tensor: Tensor, value: Node, stores: dict[str, Node]) -> None:
        self._tensors[tensor.name] = tensor
        self._reads[value] = tensor.load()
        stores[tensor.name] = value

    def _gradient_of(self, name: str, dtype: DType | None = None) -> Tensor:
        return self._tensors[name].derived(Role.GRADIENT, dtype)

    def _derive(self, outputs: Iterable[str]) -> tuple[dict[str, Node], dict[str, Node], Labels]:
        """The forward stores and the inputs' gradients, finalized together so that they share their nodes."""
        stores, labels = self._formula.stores, dict(self._formula.labels)
        seeds = [(stores[name], self._gradient_of(name).load()) for name in outputs]
        grads = gradients(seeds, [self._tensors[name].load() for name in self._wrt], labels)
        finalized = finalize([*stores.values(), *grads], _exact(self._formula), labels)
        return (
            _mapped(stores, finalized),
            _mapped(dict(zip(self._wrt, grads, strict=True)), finalized),
            labels,
        )

    def _backward_program(
        self, cotangents: Mapping[str, DType], accumulate: Mapping[str, DType], reads: dict[Node, Node]
    ) -> Program:
        outputs = [name for name in self.differentiable if name in cotangents]
        _, grads, labels = self._derive(outputs)
        grads = _mapped(grads, replace(grads.values(), reads, labels))
        grads = _mapped(grads, without_reports(grads.values(), labels))
        tensors = [*(self._gradient_of(name, cotangents[name]) for name in outputs), *self._tensors.values()]
        stores = {}
        for name, gradient in grads.items():
            if name in accumulate:
                tensors.append(self._tensors[name].derived(Role.ACCUMULATOR, accumulate[name]))
                gradient = build("add", tensors[-1].load(), gradient)
            tensors.append(self._gradient_of(name, accumulate.get(name)))
            stores[tensors[-1].name] = gradient
        return _program(f"{self._formula.op.name}_backward", self._formula, tensors, stores, labels)


def _exact(formula: Specialized) -> Exact:
    return Exact.of([(value, formula.tensors[name].dtype) for name, value in formula.stores.items()])


def _mapped(values: dict[str, Node], new: dict[Node, Node]) -> dict[str, Node]:
    return {name: new[value] for name, value in values.items()}


def _name_of(statistic: Node, labels: Labels) -> str:
    if statistic in labels and labels[statistic].name:
        return labels[statistic].name
    return statistic.function if isinstance(statistic, Reduce | Scatter) else "statistic"


def _unused(name: str, taken: Mapping[str, Tensor]) -> str:
    candidates = (name if number == 1 else f"{name}{number}" for number in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)


def _forward_program(
    formula: Specialized, tensors: dict[str, Tensor], stores: dict[str, Node], labels: Labels
) -> Program:
    movable = [
        tensor.name for tensor in formula.op.inputs if tensor.dtype == "any" and tensor.name in tensors
    ]
    tensors, stores = move_as_bits(movable, tensors, stores, labels)
    return _program(formula.op.name, formula, tensors.values(), stores, labels)


def _program(
    name: str, formula: Specialized, tensors: Iterable[Tensor], stores: dict[str, Node], labels: Labels
) -> Program:
    op, named = formula.op, {tensor.name: tensor for tensor in tensors}
    program = pruned(
        Program(name, op.axes, named, stores, formula.real, labels, axes.model_axes(op), axes.batch_axes(op))
    )
    has_gradient = any(tensor.role is Role.GRADIENT for tensor in program.tensors.values())
    program = dataclasses.replace(program, is_derivative=op.is_derivative or has_gradient)
    verify(program)
    return program
