"""Recognises a call as the repeat of an earlier one, in less time than building its key takes."""

from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import torch

from normgen.schedule.geometry import VECTOR_BYTES

# Takes the tensors, their addresses and the parameters.
Run = Callable[[list[Any], list[int], Sequence[Any]], Any]
# Takes the inputs, the keywords, `out_dtype` and `deterministic`. None says that the call is another one.
Repeat = Callable[[Sequence[Any], dict[str, Any], Any, bool], Any]

_guards: Any = torch._C._dynamo.guards
_is_grad_enabled, _always_deterministic = torch.is_grad_enabled, torch._C._get_deterministic_algorithms


def repeat_of(run: Run, count: int, parameters: Sequence[Any], *call: Any) -> Repeat | None:
    """For a `call` that `run` serves, of an op with `count` inputs. None if the call is an unusual one."""
    first_inputs, first_keywords, first_dtype, first_deterministic = call
    present = [place for place, tensor in enumerate(first_inputs) if tensor is not None]
    absent = [place for place, tensor in enumerate(first_inputs) if tensor is None]
    examples = [first_inputs[place] for place in present]
    if (
        any(not tensor.data_ptr() or tensor.data_ptr() % VECTOR_BYTES for tensor in examples)
        or len(set(map(id, examples))) < len(examples)
        or not all(isinstance(value, Number) for value in first_keywords.values())
    ):
        return None
    # One C++ call compares types, dispatch keys, dtypes, devices, sizes, strides and `requires_grad`.
    alike = _guards.TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    settings = len(first_inputs), first_deterministic, _is_grad_enabled(), _always_deterministic()
    known_keywords, left_out = dict(first_keywords), [None] * (count - len(first_inputs))

    def repeat(inputs: Sequence[Any], keywords: dict[str, Any], out_dtype: Any, deterministic: bool) -> Any:
        if (
            (len(inputs), deterministic, _is_grad_enabled(), _always_deterministic()) != settings
            or out_dtype is not first_dtype
            or keywords != known_keywords
        ):
            return None
        for place in absent:
            if inputs[place] is not None:
                return None
        if not (alike(*[inputs[place] for place in present]) if absent else alike(*inputs)):
            return None
        addresses = [0] * count
        for place in present:
            address = addresses[place] = inputs[place].data_ptr()
            if not address or address % VECTOR_BYTES:
                return None
        return run([*inputs, *left_out], addresses, parameters)

    return repeat
