"""Functions from op to op: derivatives in both modes, batches, and changes of the signature.

A derived op is an ordinary one. It has the inputs and parameters of its origin, and then any of its own.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from normgen.caching import cached_on_owner
from normgen.errors import CallError
from normgen.ir import graph
from normgen.ir.dtypes import FLOATS, DType, Kind
from normgen.ir.graph import Labels, rewrite
from normgen.ir.nodes import Load, Node, Param, Put, Reduce, Scatter, is_map
from normgen.ir.op import Input, Op, Output
from normgen.ir.primitives import apply
from normgen.ir.products import as_last_of_scans, is_real_product, over_all_elements
from normgen.passes.differentiate import carrying_gradient, gradients
from normgen.passes.shifts import idle_shifts
from normgen.passes.simplify import simplify
from normgen.passes.tangents import tangents

Names = Sequence[str]
Step = tuple[Any, ...]  # the name of a function of `_STEPS`, and then its arguments after the op


def derived(op: Op, step: Step) -> Op:
    new = _STEPS[step[0]](op, *step[1:])
    return replace(new, builds=(), text=f"{op.text}\n# {step}", origin=op.origin or op)


@cached_on_owner
def with_gradients(op: Op) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The inputs and the outputs that have one, in a call whose dtypes allow it."""
    floats = [each for each in op.inputs if _may_be_float(op, each.name)]
    values = [each for each in op.outputs if each.dtype is None or _may_be_float(op, each.dtype)]
    roots = [each.value for each in values]
    inputs = [each for each in floats if not carrying_gradient(roots, {each.load()}).isdisjoint(roots)]
    active = carrying_gradient(roots, {each.load() for each in inputs})
    return tuple(each.name for each in inputs), tuple(each.name for each in values if each.value in active)


def _may_be_float(op: Op, dtype: DType | str) -> bool:
    """A dtype, or that of the input of this name."""
    declared = dtype if isinstance(dtype, DType) else next(i.dtype for i in op.inputs if i.name == dtype)
    return declared in (*FLOATS, "float", "any")


def backward(op: Op, outputs: Names, wrt: Names, read: Names = ()) -> Op:
    """From a gradient for each of `outputs` to one for each of `wrt`.

    It takes the outputs `read` before those gradients, and does not compute them again.
    """
    derivative = _Derivative(op, read, outputs)
    seeds = [(derivative.values[name], cotangent.load()) for name, cotangent in derivative.seeds.items()]
    sources = _inputs(op, wrt)
    found = gradients(seeds, [each.load() for each in sources], derivative.labels)
    results = (Output(each.name, each.shape, each.name, of) for each, of in zip(sources, found, strict=True))
    return derivative.as_op("backward", results)


def tangent(op: Op, outputs: Names, wrt: Names, read: Names = ()) -> Op:
    """From a tangent for each of `wrt` to one for each of `outputs`. `read` is as in `backward`."""
    derivative, declared = _Derivative(op, read, wrt), {output.name: output for output in op.outputs}
    seeds: dict[Node, Node] = {each.load(): derivative.seeds[each.name].load() for each in _inputs(op, wrt)}
    found = tangents([derivative.values[name] for name in outputs], seeds, derivative.labels)
    results = (replace(declared[name], value=of) for name, of in zip(outputs, found, strict=True))
    return derivative.as_op("tangent", results)


class _Derivative:
    def __init__(self, op: Op, read: Names, seeded: Names) -> None:
        self._op, self._names = op, _Names(op, keeps_outputs=False)
        self.values, self.labels = _formula(op)
        self._read = {name: Input(self._names.fresh(name), op.shapes[name], "float") for name in read}
        self.seeds = {
            name: Input(self._names.fresh(f"d_{name}"), op.shapes[name], "float") for name in seeded
        }

    def as_op(self, suffix: str, results: Iterable[Output]) -> Op:
        """Each result is named for the tensor that it is the derivative of."""
        outputs = tuple(replace(each, name=self._names.fresh(f"d_{each.name}")) for each in results)
        inputs = (*self._op.inputs, *self._read.values(), *self.seeds.values())
        new = replace(self._op, inputs=inputs, outputs=outputs, updates={}, labels=self.labels)
        new = replace(new, is_derivative=True)
        known = {self.values[name]: each.load() for name, each in self._read.items()}
        return replace(_substituted(new, known), name=f"{new.name}_{suffix}")


def batched(op: Op, inputs: Names) -> Op:
    """These inputs get a first axis, and so do the outputs that depend on one of them."""
    axis = _Names(op).fresh("batch")
    wider = {each.name: replace(each, shape=((axis,), *each.shape)) for each in _inputs(op, inputs)}
    new = _substituted(op, {each.load(): wider[each.name].load() for each in _inputs(op, inputs)})
    updates = {}
    for name, value in new.updates.items():
        spanned = value.operands if isinstance(value, Put) else (value,)
        if name not in wider and any(axis in each.axes for each in spanned):
            raise CallError(
                f"{op.name}: under `vmap` each element would write its own value to the one state `{name}`; "
                "map over that too, or leave it out of the op"
            )
        if isinstance(value, Put) and name in wider:
            value = Put(value.value, value.indexed, value.positions, value.spans | {axis}, value.reported)
        updates[name] = value
    outputs = tuple(_with_first_axis(each, axis) if axis in each.value.axes else each for each in new.outputs)
    all_inputs = tuple(wider.get(each.name, each) for each in op.inputs)
    return replace(new, inputs=all_inputs, outputs=outputs, updates=updates)


def _with_first_axis(output: Output, axis: str) -> Output:
    order = output.order and replace(output.order, batch_dims=output.order.batch_dims + 1)
    return replace(output, shape=((axis,), *output.shape), order=order)


def reseeded(op: Op) -> Op:
    """It takes one more integer with no axes, which changes every `dropout` and `uniform`."""
    stream, labels = Input(_Names(op).fresh("stream"), (), "int"), dict(op.labels)

    def rule(node: Node) -> Node:
        return apply("random_key", node, stream.load()) if is_map(node, "random_key") else node

    return replace(_with_values(op, rewrite(op.values, rule, labels), labels), inputs=(*op.inputs, stream))


def old_state_apart(op: Op, states: Names) -> Op:
    """It takes the old value of each of these as one more input, and only writes the state itself."""
    names = _Names(op)
    olds = {each.load(): replace(each, name=names.fresh(f"old_{each.name}")) for each in _inputs(op, states)}
    new = _substituted(op, {load: old.load() for load, old in olds.items()})
    return replace(new, inputs=(*op.inputs, *olds.values()))


def parameters_as_inputs(op: Op, parameters: Names) -> Op:
    """These parameters, of which none names an axis, become tensors with no axes."""
    kinds = {each.name: each.kind for each in op.parameters}
    inputs = [Input(name, (), "int" if kinds[name] is Kind.INT else "float") for name in parameters]
    new = _substituted(op, {Param(each.name, each.kind): each.load() for each in inputs})
    others = tuple(each for each in op.parameters if each.name not in parameters)
    return replace(new, inputs=(*op.inputs, *inputs), parameters=others)


def channels_last(op: Op, tensors: Names) -> Op:
    """The second dimension of these inputs and outputs becomes their last. No output declares an order."""
    shapes = op.shapes | {name: (of[0], *of[2:], of[1]) for name, of in op.shapes.items() if name in tensors}
    inputs = tuple(replace(each, shape=shapes[each.name]) for each in op.inputs)
    outputs = tuple(replace(each, shape=shapes[each.name], order=None) for each in op.outputs)
    return replace(op, inputs=inputs, outputs=outputs)


def with_copies(op: Op, tensors: Names) -> Op:
    """One more output for each of these inputs and outputs, which backward reads in its place."""
    known = {each.name: Output(each.name, each.shape, each.name, each.load()) for each in op.inputs}
    known, names = known | {each.name: each for each in op.outputs}, _Names(op)
    copies = (replace(known[name], name=names.fresh(f"{name}_copy"), is_copy=True) for name in tensors)
    return replace(op, outputs=(*op.outputs, *copies))


_STEPS: dict[str, Callable[..., Op]] = {
    function.__name__: function
    for function in (
        backward,
        tangent,
        batched,
        reseeded,
        old_state_apart,
        parameters_as_inputs,
        channels_last,
        with_copies,
    )
}


def _formula(op: Op) -> tuple[dict[str, Node], Labels]:
    """The outputs in the form that is differentiated. A shift that is idle now is so at every order."""
    labels = dict(op.labels)
    simple = rewrite((output.value for output in op.outputs), _smooth_everywhere, labels)
    values = {output.name: simple[output.value] for output in op.outputs}
    if not (idle := idle_shifts(list(values.values()))):
        return values, labels
    # Not `rewrite`: a shift within another would hide that one from its rule.
    fixed: dict[Node, Node] = {}
    for node in graph.walk(values.values()):
        new = node.with_operands(*(fixed[operand] for operand in node.operands))
        fixed[node] = apply("detach", new) if node in idle else new
        if node in labels:
            labels.setdefault(fixed[node], labels[node])
    return {name: fixed[value] for name, value in values.items()}, labels


def _smooth_everywhere(node: Node) -> Node:
    """A product's own slope divides by its elements, so at a zero it is right only to first order."""
    if not (isinstance(node, Reduce | Scatter) and is_real_product(node)):
        return simplify(node)
    return as_last_of_scans(over_all_elements(node) if isinstance(node, Scatter) else node)


def _substituted(op: Op, replacements: dict[Node, Load]) -> Op:
    labels = dict(op.labels)
    return _with_values(op, graph.replace(op.values, dict(replacements), labels), labels)


def _with_values(op: Op, new: dict[Node, Node], labels: Labels) -> Op:
    outputs = tuple(replace(output, value=new[output.value]) for output in op.outputs)
    updates = {name: new[value] for name, value in op.updates.items()}
    return replace(op, outputs=outputs, updates=updates, labels=labels)


def _inputs(op: Op, names: Iterable[str]) -> list[Input]:
    by_name = {each.name: each for each in op.inputs}
    return [by_name[name] for name in names]


class _Names:
    def __init__(self, op: Op, keeps_outputs: bool = True) -> None:
        tensors = op.shapes if keeps_outputs else (each.name for each in op.inputs)
        self._taken = {*op.axes, *tensors, *(each.name for each in op.parameters)}

    def fresh(self, name: str) -> str:
        candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
        self._taken.add(found := next(each for each in candidates if each not in self._taken))
        return found
