"""A traced op whose code takes or gives more than real and integer tensors, one by one."""

import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from normgen.errors import CallError
from normgen.explain.report import Explanation
from normgen.runtime.inspection import definition_in
from normgen.runtime.operator import Operator
from normgen.torch.translation.private import keystr, tree_flatten_with_path
from normgen.torch.translation.recorder import Recorder
from normgen.torch.translation.refusal import Untranslatable

# For each member of an argument: its path, and its `repr` unless it is a tensor.
Contents = tuple[tuple[str, str | None], ...]
# What code returns: a kind, such as "tensor", "size" or "list", and what goes with that. It is empty if the
# op's own results will do.
Template = tuple[Any, ...]
_SEQUENCES = {"tuple": tuple, "list": list, "Size": torch.Size}
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}
_ARITHMETIC |= {"Mod": operator.mod, "PythonMod": operator.mod}


def members(argument: Any) -> dict[str, Any]:
    """By their paths, such as `[0]['cos']`. What is no container is its own only member."""
    return {keystr(path): member for path, member in tree_flatten_with_path(argument)[0]}


def holds_tensor(argument: Any) -> bool:
    return any(isinstance(member, Tensor) for member in members(argument).values())


def as_reals(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def template_of(result: Any, recorder: Recorder) -> Template:
    """Tensors alone come one by one, whatever holds them. Beside anything else they keep their containers."""

    def described(part: Any) -> Template:
        if isinstance(part, Tensor):
            return ("complex" if part.is_complex() else "tensor",)
        if isinstance(part, torch.SymInt):
            return _described_size(recorder.recording.sizes.from_code(part, exact=False), recorder)
        if type(part) in (int, float, bool, str, type(None)):
            return "constant", part
        if type(part) in _SEQUENCES.values():
            return type(part).__name__, *map(described, part)
        if type(part) is dict and all(type(key) in (int, str) for key in part):
            return "dict", *((key, described(value)) for key, value in part.items())
        raise Untranslatable(f"it returns a {type(part).__name__} that is not only tensors")

    found = [] if result is None else list(members(result).values())
    if not all(isinstance(each, Tensor) for each in found):
        return described(result)
    if not any(each.is_complex() for each in found):
        return ()
    return described(tuple(found) if len(found) > 1 else found[0])


def _described_size(size: Any, recorder: Recorder) -> Template:
    """As arithmetic on the inputs' sizes, which Dynamo can follow. Any other function of them is fixed."""
    if size.is_Symbol:
        dim = (recorder.recording.sizes.axes[size],)
        shapes = [given.value.dims for given in recorder.inputs]
        return next(("size", place, shape.index(dim)) for place, shape in enumerate(shapes) if dim in shape)
    fraction = size.as_numer_denom()
    kind, operands = ("FloorDiv", fraction) if fraction[1] != 1 else (type(size).__name__, size.args)
    if kind not in _ARITHMETIC:
        return "constant", int(recorder.recording.sizes.pin(size))
    return kind, *(_described_size(each, recorder) for each in operands)


def _filled(template: Template, tensors: Iterator[Any], inputs: Sequence[Any]) -> Any:
    kind, *rest = template
    if kind in _SEQUENCES:
        return _SEQUENCES[kind]([_filled(each, tensors, inputs) for each in rest])
    if kind == "dict":
        return {key: _filled(each, tensors, inputs) for key, each in rest}
    if kind in _ARITHMETIC:
        return reduce(_ARITHMETIC[kind], [_filled(each, tensors, inputs) for each in rest])
    if kind in ("constant", "size"):
        return rest[0] if kind == "constant" else inputs[rest[0]].shape[rest[1]]
    array = next(tensors)
    return (
        torch.view_as_complex(array.contiguous()) if kind == "complex" and torch.is_tensor(array) else array
    )


def structured(
    op: Operator, arguments: Sequence[Any], owned: Sequence[Tensor], results: Template
) -> Operator:
    """The op itself, if plain tensors are all that the code takes and gives."""
    given = [members(argument) for argument in arguments if holds_tensor(argument)]
    tensors = [*(of for each in given for of in each.values() if isinstance(of, Tensor)), *owned]
    complex_inputs = tuple(place for place, tensor in enumerate(tensors) if tensor.is_complex())
    if all("" in each for each in given) and not (complex_inputs or results):
        return op
    contents = tuple(
        tuple((path, None if isinstance(of, Tensor) else repr(of)) for path, of in each.items())
        for each in given
    )
    return StructuredOperator(op, contents, complex_inputs, results)


class StructuredOperator(Operator):
    """Takes its inputs one by one, or in containers like the examples'. Pickles name this class."""

    def __new__(cls, *_: Any) -> "StructuredOperator":
        return object.__new__(cls)

    def __init__(
        self,
        op: Operator,
        arguments: tuple[Contents, ...],
        complex_inputs: tuple[int, ...],
        results: Template,
    ) -> None:
        super().__init__(definition := definition_in(op))
        self._op, self._arguments = op, arguments
        self._complex_inputs = {place: definition.op.inputs[place].name for place in complex_inputs}
        self._results = results

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._op, self._arguments, tuple(self._complex_inputs), self._results)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StructuredOperator) and self.__reduce__() == other.__reduce__()

    __hash__ = Operator.__hash__

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        flat = self._flattened(inputs, keywords)
        results = self._op(*flat, **keywords)
        if not self._results:
            return results
        arrays = [*flat, *(keywords[each.name] for each in self._definition.op.inputs[len(flat) :])]
        tensors = results if isinstance(results, tuple) else (results,)
        return _filled(self._results, iter(tensors), arrays)

    def explain(self, /, *inputs: Any, **keywords: Any) -> Explanation:
        flat = self._flattened(inputs, keywords)
        return self._op.explain(*flat, **keywords)

    def _flattened(self, inputs: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """The plain op's inputs. Complex tensors among the keywords become pairs too."""
        has_containers = not all(hasattr(each, "shape") for each in inputs)
        flat = list(self._unpacked(inputs) if has_containers else inputs)
        for place, name in self._complex_inputs.items():
            if place < len(flat):
                flat[place] = self._pairs(name, flat[place])
            elif name in keywords:
                keywords[name] = self._pairs(name, keywords[name])
        return flat

    def _unpacked(self, inputs: Sequence[Any]) -> Iterator[Any]:
        for number, (argument, contents) in enumerate(zip(inputs, self._arguments, strict=False)):
            found = members(argument)
            if found.keys() != {path for path, _ in contents}:
                paths = ", ".join(path or "a tensor" for path, _ in contents)
                raise CallError(f"{self.__name__}: argument {number} must hold what its example did: {paths}")
            for path, constant in contents:
                if constant is None:
                    yield found[path]
                elif repr(found[path]) != constant:
                    raise CallError(f"{self.__name__}: {path} of argument {number} is fixed at {constant}")
        yield from inputs[len(self._arguments) :]

    def _pairs(self, name: str, array: Any) -> Any:
        """An array of another library comes as pairs already."""
        if not isinstance(array, Tensor):
            return array
        if not array.is_complex():
            raise CallError(f"{self.__name__}: `{name}` must be complex, as its example was")
        return as_reals(array)
