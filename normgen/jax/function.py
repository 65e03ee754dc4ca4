"""An op as a function of JAX arrays."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from normgen.binding.packing import dtype_advice
from normgen.binding.signature import Number, Options
from normgen.binding.view import View
from normgen.caching import cached_on_owner
from normgen.errors import CallError
from normgen.ir.dtypes import DTYPE_OF_NUMPY
from normgen.ir.program import Role
from normgen.jax.custom_call import Arrays
from normgen.jax.images import with_channels_last
from normgen.jax.primitive import varying_alike, whole
from normgen.jax.rules import ForwardPass
from normgen.jax.seeds import as_seed
from normgen.runtime.definition import Definition
from normgen.runtime.inspection import definition_in
from normgen.runtime.operator import Operator

_REFUSED_KEYWORDS = {
    "out": "JAX arrays are immutable, so use the result",
    "wrt": "`argnums` of `jax.grad` chooses the gradients",
    "sharded": "it is for PyTorch's process groups",
}


def wrap(op: Operator, *, channels_last: bool = False) -> Callable[..., Any]:
    """A function that works under JAX's transformations, and takes the op's arguments.

    It returns what the op does. If the op updates state, it returns a pair of that and a dict with the
    new value of each updated input. With `channels_last`, images declared as `[N, C, ...]` are `[N, ..., C]`.
    """
    if not isinstance(op, Operator):
        raise CallError(f"`wrap` takes one op, such as `normgen.std.rms_norm`, not a {type(op).__name__}")
    if not isinstance(channels_last, bool):
        raise CallError(f"{op.__name__}: `channels_last` must be True or False")
    definition = definition_in(op)
    return _JaxFunction(with_channels_last(definition) if channels_last else definition)


class _Settings(NamedTuple):
    """What a trace holds constant."""

    parameters: tuple[Number, ...]
    options: Options
    spelling: str  # of the parameters, since 0.0 and -0.0 are equal


class _JaxFunction:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._op = self._definition.op
        # Without `jit`, XLA would compile every eager call anew.
        self._compiled = jax.jit(self._trace, static_argnums=0)
        self.__name__, self.__doc__ = self._op.name, self._op.text

    def __repr__(self) -> str:
        return f"<normgen op {self._op.name} for JAX>"

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        op = self._op
        self._check_keywords(keywords)
        if (plain := self._definition.for_call(inputs, keywords, self._describe)) is not self._definition:
            return self._wrapped(plain)(*inputs, **keywords)
        if seeds := tuple(p.name for p in op.parameters if isinstance(keywords.get(p.name), jax.Array)):
            return self._wrapped(self._definition.derived("parameters_as_inputs", seeds))(*inputs, **keywords)
        given, parameters, options = self._definition.signature.bind(inputs, keywords)
        arrays = self._definition.signature.by_name(given)
        arrays |= {name: as_seed(op.name, name, arrays[name]) for name in op.seeds & arrays.keys()}
        self._check_arrays(arrays)
        stored = self._compiled(_Settings(tuple(parameters), options, repr(parameters)), arrays)
        outputs = tuple(stored[output.name] for output in op.outputs)
        result = outputs[0] if len(outputs) == 1 else outputs or None
        if not op.updates:
            return result
        return result, {name: stored[Role.STATE.of(name)] for name in arrays if name in op.updates}

    @cached_on_owner
    def _wrapped(self, other: Definition) -> "_JaxFunction":
        return _JaxFunction(other)

    def _describe(self, _op: str, name: str, array: Any) -> tuple[View, str, int]:
        """JAX writes no array in place, so no two inputs count as sharing memory."""
        self._check_arrays({name: array})
        view = self._view(name, array)
        return replace(view, dtype=DTYPE_OF_NUMPY[jax.dtypes.canonicalize_dtype(array.dtype)]), name, 0

    def _check_keywords(self, keywords: Mapping[str, Any]) -> None:
        op = self._op
        for name, reason in _REFUSED_KEYWORDS.items():
            if name in keywords:
                raise CallError(f"{op.name}: `{name}=` does not work with JAX: {reason}")
        seeds = op.seeds.difference(self._definition.signature.in_probabilities)  # which the host checks
        for parameter in op.parameters:
            if isinstance(keywords.get(parameter.name), jax.Array) and parameter.name not in seeds:
                raise CallError(
                    f"{op.name}: the parameter `{parameter.name}` must be a Python number, not a JAX value; "
                    "list it in `static_argnames`, or declare it in the spec as an input with the shape `[]`"
                )

    def _check_arrays(self, arrays: Arrays) -> None:
        op = self._op.name
        for name, array in arrays.items():
            if not isinstance(array, jax.Array | np.ndarray | np.generic):
                raise CallError(
                    f"{op}: `{name}` is a {type(array).__name__}; "
                    "pass a JAX array (`jax.numpy.asarray` makes one)"
                )
            if array.dtype not in DTYPE_OF_NUMPY:
                raise CallError(f"{op}: `{name}` has the dtype {array.dtype}; {dtype_advice(array.dtype)}")
        if not arrays:
            raise CallError(f"{op}: pass at least one array")

    def _trace(self, settings: _Settings, inputs: Arrays) -> Arrays:
        """The outputs, and `new.<input>` for each update."""
        views = {name: self._view(name, array) for name, array in inputs.items()}
        call = ForwardPass(self._definition, settings.parameters, settings.options, views, tuple(views))
        results = call.bind(varying_alike([whole(inputs[name]) for name in views]))
        unchanged = {state.name: inputs[state.owner] for state in call.job.unchanged_states}
        return results | jax.lax.stop_gradient(unchanged)

    def _view(self, name: str, array: Any) -> View:
        if not all(isinstance(size, int) for size in array.shape):
            raise CallError(f"{self._op.name}: `{name}` has a symbolic shape; kernels need its sizes")
        return View.dense(DTYPE_OF_NUMPY[array.dtype], array.shape)
