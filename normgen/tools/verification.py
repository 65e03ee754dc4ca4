"""Runs an op through its public calls, and compares all that they write with the float64 reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from normgen.binding.view import View
from normgen.device.faults import synchronize
from normgen.errors import Error
from normgen.ir.bounds import Bounded, expected
from normgen.ir.dtypes import DTYPE_OF_NUMPY, DType, numpy_storage
from normgen.ir.numerics import unpacked
from normgen.ir.program import Program, Role
from normgen.runtime.inspection import definition_in, programs_of
from normgen.runtime.operator import Operator
from normgen.tools.inputs import random_array

Arrays = Mapping[str, np.ndarray]
ToDevice = Callable[[np.ndarray], Any]  # gives new memory with the same strides
ToHost = Callable[[Any], np.ndarray]  # fp8 may come back as uint8


class Mismatch(Error):
    """A result lies outside the reference's error bound, or an array that is only read was changed."""


def verify(
    operator: Operator,
    inputs: Mapping[str, np.ndarray | None] | Sequence[np.ndarray | None],
    keywords: Mapping[str, Any],
    to_device: ToDevice,
    to_host: ToHost,
    **options: Any,
) -> dict[str, np.ndarray]:
    """Checks a plain call, `vjp` and its pullback, or raises `Mismatch`. See `Verifier` for the arguments.

    Returns the plain call's outputs and `new.<input>`, and each gradient as `d.<input>`.
    """
    verifier = Verifier(operator, inputs, keywords, to_device, to_host, **options)
    results = verifier.check_call(operator)
    return verifier.check_vjp(operator) | results if verifier.wrt else results


class Verifier:
    """The reference for one call, worked out once. It can judge several operators of the same op."""

    def __init__(
        self,
        operator: Operator,
        inputs: Mapping[str, np.ndarray | None] | Sequence[np.ndarray | None],
        keywords: Mapping[str, Any],
        to_device: ToDevice,
        to_host: ToHost,
        *,
        wrt: Sequence[str] | None = None,
        cotangents: Arrays | None = None,
        accumulate: Arrays | None = None,
    ) -> None:
        """`inputs` go by name or position, and `keywords` may hold `deterministic` and `out_dtype`.

        `cotangents` go by output, where a missing one is zero; by default all are random.
        """
        self._definition, self._programs = definition_in(operator), programs_of(operator)
        self.op = op = self._programs.op
        if not isinstance(inputs, Mapping):
            inputs = {op.inputs[place].name: array for place, array in enumerate(inputs)}
        self.inputs = {name: array for name, array in inputs.items() if array is not None}
        self.keywords = dict(keywords)
        self._to_device, self._to_host = to_device, to_host
        self._chosen_wrt, self._chosen_cotangents, self._accumulate = wrt, cotangents, accumulate or {}
        signature = self._definition.signature
        _, numbers, options = signature.bind(self.in_order(self.inputs), keywords, signature.wrt(wrt))
        self._parameters = dict(zip(signature.parameters, numbers, strict=True))
        views = {name: view_of(array) for name, array in self.inputs.items()}
        self._job = self._definition.forward_job(views, numbers, options, numpy_storage)
        self.wrt = self._job.recipe.wrt or ()
        self._sizes = {axis: prod(extents) for axis, extents in self._job.extents.items()}

    @cached_property
    def cotangents(self) -> Arrays:
        if self._chosen_cotangents is not None:
            return self._chosen_cotangents
        random = np.random.default_rng(1)
        differentiable = self._programs.training(self._job.recipe).differentiable
        return {name: random_array(random, self._job.views[name]) for name in differentiable}

    def check_call(self, operator: Operator) -> dict[str, np.ndarray]:
        inputs = self._upload(self.inputs)
        outputs = operator(*self.in_order(inputs), **self.keywords)
        return self._check_forward("the call", inputs, outputs)

    def check_vjp(self, operator: Operator) -> dict[str, np.ndarray]:
        """Both the training forward and its pullback."""
        inputs, cotangents = self._upload(self.inputs), self._upload(self.cotangents)
        outputs, pullback = operator.vjp(*self.in_order(inputs), wrt=self._chosen_wrt, **self.keywords)
        results = self._check_forward("vjp", inputs, outputs)
        accumulate = self._upload(self._accumulate)
        gradients = pullback(*(cotangents.get(o.name) for o in self.op.outputs), accumulate=accumulate)
        synchronize()
        read = {name: array for name, array in self.inputs.items() if name not in self.op.updates}
        faults = self._changed(read, inputs) + self._changed(self.cotangents, cotangents, "d.")
        faults += [
            f"`d.{name}` is not the array given to `accumulate`"
            for name in accumulate
            if gradients[name] is not accumulate[name]
        ]
        found = {Role.GRADIENT.of(name): gradients[name] for name in self.wrt}
        return results | self._compare("the pullback", found, *self._expected_backward, faults)

    def in_order(self, inputs: Mapping[str, Any]) -> list[Any]:
        """As the positional arguments of a call."""
        return [inputs.get(declared.name) for declared in self.op.inputs]

    @cached_property
    def _expected_forward(self) -> dict[str, Bounded]:
        return self._expect(self._programs[replace(self._job.recipe, wrt=None)], self.inputs)

    @cached_property
    def _expected_backward(self) -> tuple[dict[str, Bounded], dict[str, View]]:
        cotangents = {name: view_of(array) for name, array in self.cotangents.items()}
        accumulate = {name: view_of(array) for name, array in self._accumulate.items()}
        job = self._definition.backward_job(self._job, cotangents, accumulate)
        training = self._programs.training(job.recipe)
        program = training.reference(dict(job.recipe.cotangents or ()), dict(job.recipe.accumulate))
        arrays = self.inputs | {Role.GRADIENT.of(name): array for name, array in self.cotangents.items()}
        arrays |= {Role.ACCUMULATOR.of(name): array for name, array in self._accumulate.items()}
        return self._expect(program, arrays), job.views

    def _expect(self, program: Program, arrays: Arrays) -> dict[str, Bounded]:
        loaded = [tensor for name, tensor in program.tensors.items() if name not in program.stores]
        axes = {t.name: t.axes for t in loaded} | {
            program.tensors[name].owner: program.tensors[name].axes for name in program.puts
        }
        elements = {
            name: self._elements(name, arrays[name]).reshape([self._sizes[axis] for axis in axes[name]])
            for name in axes
        }
        return expected(program, elements, self._sizes, self._parameters, self._job.deterministic)

    def _elements(self, name: str, array: np.ndarray) -> np.ndarray:
        view = self._job.views.get(name)
        return unpacked(array) if view is not None and view.dtype.is_packed else array

    def _check_forward(self, what: str, inputs: dict[str, Any], outputs: Any) -> dict[str, np.ndarray]:
        synchronize()
        outputs = (outputs,) if len(self.op.outputs) == 1 else outputs or ()
        found = {declared.name: array for declared, array in zip(self.op.outputs, outputs, strict=True)}
        first = self.inputs.get(self.op.inputs[0].name)
        updated = self.op.updates if first is None or first.size > 0 else self._definition.puts
        found |= {Role.STATE.of(name): inputs[name] for name in inputs if name in updated}
        faults = self._changed(
            {name: array for name, array in self.inputs.items() if name not in updated}, inputs
        )
        return self._compare(what, found, self._expected_forward, self._job.views, faults)

    def _compare(
        self,
        what: str,
        found: dict[str, Any],
        right: dict[str, Bounded],
        views: dict[str, View],
        faults: list[str],
    ) -> dict[str, np.ndarray]:
        results = {name: self._download(array, views[name].dtype) for name, array in found.items()}
        for name, result in results.items():
            if (result.dtype, result.shape) != (numpy_storage(views[name].dtype).numpy, views[name].shape):
                faults.append(f"`{name}` is {view_of(result)}, and should be {views[name]}")
            elif fault := right[name].mismatch(self._elements(name, result).reshape(right[name].value.shape)):
                faults.append(f"`{name}`: {fault}")
        if faults:
            raise Mismatch(
                "\n  ".join([f"{self.op.name}: {what} disagrees with the float64 reference", *faults])
            )
        return results

    def _changed(self, originals: Arrays, on_device: dict[str, Any], prefix: str = "") -> list[str]:
        return [
            f"`{prefix}{name}` was overwritten"
            for name, original in originals.items()
            if self._to_host(on_device[name]).tobytes() != original.tobytes()
        ]

    def _upload(self, arrays: Arrays) -> dict[str, Any]:
        return {name: self._to_device(array) for name, array in arrays.items()}

    def _download(self, array: Any, dtype: DType) -> np.ndarray:
        result = self._to_host(array)
        return (
            result.view(numpy_storage(dtype).numpy) if dtype.is_code and result.dtype == np.uint8 else result
        )


def view_of(array: np.ndarray) -> View:
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return View(DTYPE_OF_NUMPY[array.dtype], array.shape, strides)
