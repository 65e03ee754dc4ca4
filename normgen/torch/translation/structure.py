"""A traced op whose code takes tensors in tuples, lists or dictionaries, or has complex ones."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from normgen.errors import CallError
from normgen.runtime.inspection import definition_in
from normgen.runtime.operator import Operator
from normgen.torch.translation.private import keystr, tree_flatten_with_path

# For each member of an argument: its path, and its `repr` unless it is a tensor.
Contents = tuple[tuple[str, str | None], ...]


def members(argument: Any) -> dict[str, Any]:
    """By their paths, such as `[0]['cos']`. What is no container is its own only member."""
    return {keystr(path): member for path, member in tree_flatten_with_path(argument)[0]}


def holds_tensor(argument: Any) -> bool:
    return any(isinstance(member, Tensor) for member in members(argument).values())


def as_reals(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def structured(
    op: Operator, arguments: Sequence[Any], owned: Sequence[Tensor], complex_results: tuple[int, ...]
) -> Operator:
    """The op itself, if plain tensors are all that the code takes and gives."""
    given = [members(argument) for argument in arguments if holds_tensor(argument)]
    tensors = [*(of for each in given for of in each.values() if isinstance(of, Tensor)), *owned]
    complex_inputs = tuple(place for place, tensor in enumerate(tensors) if tensor.is_complex())
    if all("" in each for each in given) and not (complex_inputs or complex_results):
        return op
    contents = tuple(
        tuple((path, None if isinstance(of, Tensor) else repr(of)) for path, of in each.items())
        for each in given
    )
    return StructuredOperator(op, contents, complex_inputs, complex_results)


class StructuredOperator(Operator):
    """Takes its inputs one by one, or in containers like the examples'. Pickles name this class."""

    def __new__(cls, *_: Any) -> "StructuredOperator":
        return object.__new__(cls)

    def __init__(
        self,
        op: Operator,
        arguments: tuple[Contents, ...],
        complex_inputs: tuple[int, ...],
        complex_results: tuple[int, ...],
    ) -> None:
        super().__init__(definition := definition_in(op))
        self._op, self._arguments = op, arguments
        self._complex_inputs = {place: definition.op.inputs[place].name for place in complex_inputs}
        self._complex_results = complex_results

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._op, self._arguments, tuple(self._complex_inputs), self._complex_results)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StructuredOperator) and self.__reduce__() == other.__reduce__()

    __hash__ = Operator.__hash__

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        has_containers = any(isinstance(each, tuple | list | dict) for each in inputs)
        flat = list(self._unpacked(inputs) if has_containers else inputs)
        for place, name in self._complex_inputs.items():
            if place < len(flat):
                flat[place] = self._pairs(name, flat[place])
            elif name in keywords:
                keywords[name] = self._pairs(name, keywords[name])
        results = self._op(*flat, **keywords)
        if not self._complex_results:
            return results
        if not isinstance(results, tuple):
            return _as_complex(results)
        return tuple(_as_complex(of) if at in self._complex_results else of for at, of in enumerate(results))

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


def _as_complex(pairs: Any) -> Any:
    return torch.view_as_complex(pairs.contiguous()) if isinstance(pairs, Tensor) else pairs
