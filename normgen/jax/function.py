"""An op as a function of JAX arrays, with its derivative."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from normgen.errors import CallError
from normgen.ir.dtypes import FLOATS, DType
from normgen.jax.custom_call import Arrays, custom_call
from normgen.runtime.arguments import Number, Signature, parse_dtype
from normgen.runtime.arrays import DTYPE_OF_NUMPY
from normgen.runtime.inspection import plans_of
from normgen.runtime.jobs import Job, backward_job, forward_job
from normgen.runtime.operator import Operator
from normgen.runtime.view import View

_REFUSED_KEYWORDS = {
    "out": "JAX arrays are immutable, so use the result",
    "wrt": "`argnums` of `jax.grad` chooses the gradients",
    "sharded": "it is for PyTorch's process groups",
}


def wrap(op: Operator) -> Callable[..., Any]:
    """A function that works under `jax.jit` and `jax.grad`, and takes the op's arguments.

    It returns what the op does. If the op updates state, it returns a pair of that and a dict with the
    new value of each updated input.
    """
    if not isinstance(op, Operator):
        raise CallError(f"`wrap` takes one op, such as `normgen.std.rms_norm`, not a {type(op).__name__}")
    return _Function(op)


class _Settings(NamedTuple):
    """What a trace holds constant."""

    parameters: tuple[Number, ...]
    out_dtype: DType | None
    deterministic: bool


class _Function:
    def __init__(self, operator: Operator) -> None:
        self._plans = plans_of(operator)
        self._op = self._plans.programs.op
        self._signature = Signature(self._op)
        # Without `jit`, XLA would compile every eager call anew.
        self._compiled = jax.jit(self._trace, static_argnums=0)
        self.__name__, self.__doc__ = self._op.name, self._op.text

    def __repr__(self) -> str:
        return f"<normgen op {self._op.name} for JAX>"

    def __call__(
        self, /, *inputs: Any, out_dtype: Any = None, deterministic: bool = False, **keywords: Any
    ) -> Any:
        op = self._op
        self._check_keywords(deterministic, keywords)
        given, parameters = self._signature.arrange(inputs, keywords)
        dtype = None if out_dtype is None else parse_dtype(op.name, out_dtype)
        arrays = self._by_name(given)
        stored = self._compiled(_Settings(tuple(parameters), dtype, deterministic), arrays)
        outputs = tuple(stored[output.name] for output in op.outputs)
        result = outputs if len(outputs) > 1 else outputs[0]
        if not op.updates:
            return result
        return result, {name: stored[f"new.{name}"] for name in arrays if name in op.updates}

    def _check_keywords(self, deterministic: Any, keywords: Mapping[str, Any]) -> None:
        op = self._op
        if not isinstance(deterministic, bool):
            raise CallError(f"{op.name}: `deterministic` must be True or False")
        for name, reason in _REFUSED_KEYWORDS.items():
            if name in keywords:
                raise CallError(f"{op.name}: `{name}=` does not work with JAX: {reason}")
        for parameter in op.parameters:
            if isinstance(keywords.get(parameter.name), jax.Array):
                raise CallError(
                    f"{op.name}: the parameter `{parameter.name}` must be a Python number, not a JAX value; "
                    "list it in `static_argnames`, or declare it in the spec as an input with the shape `[]`"
                )

    def _by_name(self, given: Sequence[Any]) -> Arrays:
        op, arrays = self._op, {}
        for declared, array in zip(op.inputs, given, strict=True):
            if array is None:
                if declared.default is None:
                    raise CallError(f"{op.name}: the input `{declared.name}` is required")
            elif not isinstance(array, jax.Array | np.ndarray | np.generic):
                raise CallError(
                    f"{op.name}: `{declared.name}` is a {type(array).__name__}; "
                    "pass a JAX array (`jax.numpy.asarray` makes one)"
                )
            elif array.dtype not in DTYPE_OF_NUMPY:
                raise CallError(
                    f"{op.name}: `{declared.name}` has the dtype {array.dtype}; "
                    f"convert it to one of {', '.join(map(str, DType))}"
                )
            else:
                arrays[declared.name] = array
        if not arrays:
            raise CallError(f"{op.name}: pass at least one array")
        return arrays

    def _trace(self, settings: _Settings, inputs: Arrays) -> Arrays:
        """The outputs, and `new.<input>` for each update."""
        views = {name: self._view(name, array) for name, array in inputs.items()}
        job_for = partial(self._forward_job, settings, views)
        run = partial(custom_call, self._plans, parameters=settings.parameters)

        def visible(stored: Arrays) -> Arrays:
            return {name: array for name, array in stored.items() if not name.startswith(("saved.", "old."))}

        @jax.custom_vjp
        def apply(arrays: Arrays) -> Arrays:
            return run(job_for(None), arrays)

        def forward(primals: Mapping[str, Any]) -> tuple[Arrays, tuple[_Forward, Arrays]]:
            arrays = {name: primal.value for name, primal in primals.items()}
            job = job_for([name for name in views if primals[name].perturbed and views[name].dtype in FLOATS])
            stored = run(job, arrays)
            return visible(stored), (_Forward(job), arrays | stored)

        def backward(residuals: tuple[_Forward, Arrays], gradients: Arrays) -> tuple[dict[str, Any]]:
            job, kept = residuals[0].job, residuals[1]
            cotangents = {
                name: gradients[name]
                for name in self._plans.programs.training(job.recipe).differentiable
                if not isinstance(gradients[name], SymbolicZero)
            }
            if not (cotangents and job.recipe.wrt):
                return (dict.fromkeys(views),)
            with self._plans.lock:
                like_outputs = {name: job.views[name] for name in cotangents}
                job = backward_job(self._plans.programs, job, like_outputs, share=True)
            stored = run(job, kept | {f"d.{name}": array for name, array in cotangents.items()})
            twins = dict(job.recipe.shared)
            return ({name: stored.get(f"d.{twins.get(name, name)}") for name in views},)

        # With symbolic zeros JAX says which gradients it needs, and which of the outputs' it has.
        apply.defvjp(forward, backward, symbolic_zeros=True)
        results = apply(inputs)
        first = views.get(self._op.inputs[0].name)
        if first is not None and not first.bytes:
            unchanged = {f"new.{name}": inputs[name] for name in self._op.updates if name in inputs}
            results |= jax.lax.stop_gradient(unchanged)
        return results

    def _view(self, name: str, array: Any) -> View:
        if not all(isinstance(size, int) for size in array.shape):
            raise CallError(f"{self._op.name}: `{name}` has a symbolic shape; kernels need its sizes")
        return View.dense(DTYPE_OF_NUMPY[array.dtype], array.shape)

    def _forward_job(self, settings: _Settings, views: Mapping[str, View], wrt: list[str] | None) -> Job:
        with self._plans.lock:
            job = forward_job(
                self._plans.programs,
                views,
                self._signature.sizes(settings.parameters),
                wrt=wrt,
                out_dtype=settings.out_dtype,
                deterministic=settings.deterministic,
                may_recompute=self._plans.may_recompute,
            )
        # XLA hands a custom call row-major buffers, for its results too.
        return replace(job, views={name: View.dense(v.dtype, v.shape) for name, v in job.views.items()})


@jax.tree_util.register_static
class _Forward:
    """Carries a forward pass's job among its residuals."""

    def __init__(self, job: Job) -> None:
        self.job = job
