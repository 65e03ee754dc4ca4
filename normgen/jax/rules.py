"""What JAX's transformations make of a call: each rule calls a derived op.

A first gradient is the exception. It runs the op's own backward pass, which reads the saved statistics.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from normgen.binding.jobs import Job
from normgen.binding.shapes import dimensions
from normgen.binding.signature import Number, Options
from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir import graph
from normgen.ir.dtypes import FLOATS, numpy_storage
from normgen.ir.nodes import Node
from normgen.ir.program import Role
from normgen.jax.custom_call import Arrays, custom_call, result_type
from normgen.jax.primitive import Dims, JaxPass
from normgen.runtime.backward import Backward
from normgen.runtime.definition import Definition

Names = tuple[str, ...]


def _without_zeros(names: Iterable[str], values: Sequence[Any]) -> Arrays:
    return {name: value for name, value in zip(names, values, strict=True) if not isinstance(value, ad.Zero)}


@dataclass(frozen=True, eq=False, repr=False)
class ForwardPass(JaxPass):
    """A forward pass. Its results are all that its program stores."""

    definition: Definition
    parameters: tuple[Number, ...]
    options: Options
    views: Mapping[str, View]  # of the inputs that are given
    operands: Names  # those of them whose values are needed

    def __repr__(self) -> str:
        return self.definition.op.name

    @cached_property
    def job(self) -> Job:
        job = self.definition.forward_job(self.views, self.parameters, self.options, numpy_storage)
        # XLA hands a custom call row-major buffers, for its results too.
        return replace(job, views={name: View.dense(of.dtype, of.shape) for name, of in job.views.items()})

    @cached_property
    def results(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The target of an indexed write comes back as it was given."""
        job, op = self.job, self.definition.op.name
        targets = {name: self.views[job.program.tensors[name].owner] for name in job.program.puts}
        views = job.views | targets
        return {name: result_type(op, job.program.tensors[name], views[name]) for name in job.program.stores}

    def run(self, *operands: Any) -> list[Any]:
        return list(custom_call(self.definition, self.job, self._by_name(operands), self.parameters).values())

    def derivative(
        self, mode: str, outputs: Names, wrt: Names, read: Names
    ) -> tuple["ForwardPass", dict[str, str]]:
        """The call of "backward" or "tangent", and the tensor of this one that each operand is, or seeds."""
        definition = self.definition.derived(mode, outputs, wrt, read)
        seeded = outputs if mode == "backward" else wrt
        added = [each.name for each in definition.op.inputs[len(self.definition.op.inputs) :]]
        views = {new: self.job.views[old] for new, old in zip(added, read + seeded, strict=True)}
        sources = {name: name for name in self.views if name in definition.op.reads}
        sources |= zip(added, [*read, *map(Role.GRADIENT.of, seeded)], strict=True)
        options = self.options._replace(wrt=None)
        return ForwardPass(
            definition, self.parameters, options, {**self.views, **views}, tuple(sources)
        ), sources

    def jvp(self, operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        given = _without_zeros(self.operands, tangents)
        wrt = tuple(name for name in self.views if name in given and self.job.views[name].dtype in FLOATS)
        training = replace(self, options=self.options._replace(wrt=wrt or None))
        stored, found = training.bind(operands), {}
        if wrt and (driver := Backward(self.definition, training.job)).differentiable:
            linear = Linear(training, driver, driver.differentiable, transposed=False)
            tensors = self._by_name(operands) | stored | {Role.GRADIENT.of(name): given[name] for name in wrt}
            results = linear.bind([tensors[name] for name in linear.operands])
            found = dict(zip(linear.outputs, results.values(), strict=True))
        if self._saved and wrt != self.options.wrt:  # unless something reads these, they are never computed
            own = self.bind(operands)
            stored |= {name: own[name] for name in self._saved}
        zeros = {name: ad.Zero(jax.typeof(stored[name]).to_tangent_aval()) for name in self.results}
        return [stored[name] for name in self.results], list((zeros | found).values())

    def transpose(self, cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        op, tensors = self.definition.op, self._by_name(operands)
        wrt = tuple(name for name, operand in tensors.items() if ad.is_undefined_primal(operand))
        if not (given := _without_zeros(self.results, cotangents)):
            return [None] * len(operands)
        outputs = tuple(name for name in given if name in op.shapes)
        call, sources = self.derivative("backward", outputs, wrt, ())
        if not (given.keys() <= op.shapes.keys() and set(sources.values()).isdisjoint(wrt)):
            raise CallError(f"{op.name}: the op is not linear in {', '.join(wrt)}, so it has no transpose")
        tensors |= {Role.GRADIENT.of(name): cotangent for name, cotangent in given.items()}
        found = dict(zip(wrt, call.bind([tensors[name] for name in sources.values()]).values(), strict=True))
        return list(map(found.get, self.operands))

    def batch(self, operands: Sequence[Any], dims: Dims) -> tuple[list[Any], Dims]:
        op, pairs = self.definition.op, zip(self.operands, operands, dims, strict=True)
        batches = {name: jnp.moveaxis(operand, dim, 0) for name, operand, dim in pairs if dim is not None}
        size, tensors = len(next(iter(batches.values()))), self._by_name(operands)
        # Each element gets a new state of its own.
        for name in op.updates.keys() & tensors.keys() - batches.keys():
            batches[name] = jax.lax.broadcast(tensors[name], [size])
        views = {
            n: View.dense(of.dtype, batches[n].shape) if n in batches else of for n, of in self.views.items()
        }
        definition = self.definition.derived("batched", tuple(name for name in views if name in batches))
        call = replace(self, definition=definition, views=views)
        stored = call.bind(list((tensors | batches).values()))
        saved = {name: self._in_batch(name, call, stored, size) for name in self._saved}
        if lacking := [name for name, found in saved.items() if found is None]:  # XLA drops this if unread
            each = jax.lax.map(lambda element: self.bind(list((tensors | element).values())), batches)
            saved |= {name: each[name] for name in lacking}
        stored |= saved
        unchanged = {name for name, shape in op.shapes.items() if shape == definition.op.shapes[name]}
        result_dims = [None if name in unchanged else 0 for name in self.results]
        return [stored[name] for name in self.results], result_dims

    def _in_batch(self, name: str, batch: "ForwardPass", stored: Arrays, size: int) -> Any:
        """A saved tensor for each element, for a pullback that is taken out of the batch.

        None unless the batch saves the very same value, with the axes in the same order.
        """
        own, theirs = self.job.program, batch.job.program
        if name not in theirs.stores or not own.tensors[name].dtype == theirs.tensors[name].dtype in FLOATS:
            return None
        wider: dict[Node, Node] = {
            own.tensors[n].load(): of.load() for n, of in theirs.tensors.items() if n in own.tensors
        }
        value, shape = own.stores[name], batch.job.shapes[name]
        places = [at for at, slot in enumerate(shape) if not set(slot) <= set(self.definition.op.axes)]
        others = tuple(slot for at, slot in enumerate(shape) if at not in places)
        if graph.replace([value], wider)[value] is not theirs.stores[name] or others != self.job.shapes[name]:
            return None
        if not places:
            return jax.lax.broadcast(stored[name], [size])
        return jnp.moveaxis(stored[name], len(dimensions(shape[: places[0]], batch.job.extents)), 0)

    @property
    def _saved(self) -> list[str]:
        return [name for name in self.results if self.job.program.tensors[name].role.is_for_backward]

    def _by_name(self, operands: Sequence[Any]) -> Arrays:
        return dict(zip(self.operands, operands, strict=True))


@dataclass(frozen=True, eq=False, repr=False)
class Linear(JaxPass):
    """From the inputs' tangents to those of `outputs`, or transposed, from their gradients to the inputs'."""

    forward: ForwardPass
    driver: Backward
    outputs: Names
    transposed: bool

    def __repr__(self) -> str:
        return repr(self._as_op[0])

    @cached_property
    def _kept(self) -> list[str]:
        """What serves all outputs in both directions."""
        derivatives = (
            self._derivative(mode, self.driver.differentiable)[1] for mode in ("tangent", "backward")
        )
        names = [*self.driver.kept, *(name for sources in derivatives for name in sources.values())]
        return [name for name in dict.fromkeys(names) if name in self.forward.job.views]

    @property
    def operands(self) -> list[str]:
        return [*self._kept, *map(Role.GRADIENT.of, self.outputs if self.transposed else self.driver.wrt)]

    @cached_property
    def _as_op(self) -> tuple[ForwardPass, dict[str, str]]:
        return self._derivative("backward" if self.transposed else "tangent", self.outputs)

    def _derivative(self, mode: str, outputs: Names) -> tuple[ForwardPass, dict[str, str]]:
        return self.forward.derivative(mode, outputs, self.driver.wrt, self.driver.read_outputs)

    def _for_op(self, values: Sequence[Any]) -> list[Any]:
        """From something for each operand to that for each of the derived op's."""
        by_name = dict(zip(self.operands, values, strict=True))
        return [by_name[name] for name in self._as_op[1].values()]

    @property
    def results(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self._as_op[0].results

    def run(self, *operands: Any) -> list[Any]:
        if not self.transposed:
            return self._as_op[0].run(*self._for_op(operands))
        job, tensors = self.driver.job(self.outputs), dict(zip(self.operands, operands, strict=True))
        if job.program.stores:
            tensors |= custom_call(self.forward.definition, job, tensors, self.forward.parameters)
        return [tensors[job.gradient_of(name)] for name in self.driver.wrt]

    def jvp(self, operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return self._as_op[0].jvp(self._for_op(operands), self._for_op(tangents))

    def transpose(self, cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        kept, outputs = list(operands[: len(self._kept)]), self.outputs
        if not self.transposed:
            if not (given := _without_zeros(outputs, cotangents)):
                return [None] * len(operands)
            # A term that cancels among all outputs may remain among a few.
            needed = [*self.driver.reads(given), *self._derivative("backward", tuple(given))[1].values()]
            if all(name in self._kept for name in needed if name in self.forward.job.views):
                outputs, cotangents = tuple(given), list(given.values())
        other = replace(self, outputs=outputs, transposed=not self.transposed)
        return [*[None] * len(kept), *other.bind([*kept, *map(ad.instantiate_zeros, cotangents)]).values()]

    def batch(self, operands: Sequence[Any], dims: Dims) -> tuple[list[Any], Dims]:
        return self._as_op[0].bind_batch(self._for_op(operands), self._for_op(dims))
