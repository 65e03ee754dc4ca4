"""Recognises a call as the repeat of an earlier one, in less time than building its key takes."""

from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import torch

from normgen.interop.tensors import is_watched
from normgen.runtime.call import Call
from normgen.runtime.unrolled import define, listed
from normgen.schedule.geometry import VECTOR_BYTES

# Takes the tensors, their addresses and the parameters.
Run = Callable[[list[Any], list[int], Sequence[Any]], Any]
# Takes the inputs, the keywords, `out_dtype` and `deterministic`. None says that the call is another one.
Repeat = Callable[[Sequence[Any], dict[str, Any], Any, bool], Any]

_guards: Any = torch._C._dynamo.guards
_is_grad_enabled, _always_deterministic = torch.is_grad_enabled, torch._C._get_deterministic_algorithms


def _recogniser(tensors: Sequence[Any]) -> tuple[list[str], dict[str, Any]] | None:
    """Lines that return None unless `tensors` are like these, and else find their `addresses`."""
    given = {place: tensor for place, tensor in enumerate(tensors) if tensor is not None}
    aligned = all(tensor.data_ptr() and not tensor.data_ptr() % VECTOR_BYTES for tensor in given.values())
    if not aligned or len(set(map(id, given.values()))) < len(given):
        return None
    # One C++ call compares types, dispatch keys, dtypes, devices, sizes, strides and `requires_grad`.
    alike = _guards.TensorGuards(*given.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    places = range(len(tensors))
    absent = "".join(f"tensor{place} is not None or " for place in places if place not in given)
    addresses = [f"address{place}" for place in given]
    lines = [
        f"{listed(f'tensor{place}' for place in places)} = tensors",
        f"if {absent}not alike{listed(f'tensor{place}' for place in given)}: return None",
        *(f"address{place} = tensor{place}.data_ptr()" for place in given),
        f"if ({' | '.join(addresses)}) % {VECTOR_BYTES} or not ({' and '.join(addresses)}): return None",
        f"addresses = [{', '.join(f'address{place}' if place in given else '0' for place in places)}]",
    ]
    return lines, {"alike": alike, "grad_enabled": _is_grad_enabled}


def repeat_of(run: Run, count: int, parameters: Sequence[Any], *call: Any) -> Repeat | None:
    """For a `call` that `run` serves, of an op with `count` inputs. None if the call is an unusual one."""
    inputs, keywords, out_dtype, deterministic = call
    numbers_only = all(isinstance(value, Number) for value in keywords.values())
    if not (numbers_only and (recogniser := _recogniser(inputs))):
        return None
    (lines, names), left_out = recogniser, count - len(inputs)
    body = [
        "settings = len(tensors), deterministic, grad_enabled(), always_deterministic()",
        "if settings != known or out_dtype is not known_dtype or keywords != known_keywords: return None",
        *lines,
        *[f"addresses += {[0] * left_out}"] * bool(left_out),
        f"return run([*tensors{', None' * left_out}], addresses, parameters)",
    ]
    names |= {
        "always_deterministic": _always_deterministic,
        "known": (len(inputs), deterministic, _is_grad_enabled(), _always_deterministic()),
        "known_dtype": out_dtype,
        "known_keywords": dict(keywords),
        "parameters": parameters,
        "run": run,
    }
    return define("tensors, keywords, out_dtype, deterministic", body, names)


def call_repeat(call: Call, results: list[int], tensors: Sequence[Any]) -> Callable[..., Any] | None:
    """Takes tensors like these and the parameters, and gives the `results` of the call, outside autograd."""
    if not (recogniser := _recogniser(tensors)):
        return None
    lines, names = recogniser
    body = [
        "if grad_enabled() or is_watched(): return None",
        *lines,
        "call.run(tensors, addresses, parameters)",
        f"return [{', '.join(f'tensors[{place}]' for place in results)}]",
    ]
    return define("tensors, parameters", body, names | {"call": call, "is_watched": is_watched})
