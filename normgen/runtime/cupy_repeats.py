"""The shortest way from CuPy arrays to a launch, for the usual call: inputs, parameters and no options.

A small kernel takes less time than Python does to launch it, so every function call here counts.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from normgen.runtime.arguments import Signature
from normgen.runtime.call import Call
from normgen.runtime.unrolled import define, listed
from normgen.schedule.geometry import VECTOR_BYTES

# Takes the inputs and the keywords, and gives the results. None says that the call is another one.
Repeat = Callable[[Sequence[Any], Mapping[str, Any]], Any]


def repeat_of(
    signature: Signature,
    call: Call,
    results: Callable[[list[Any]], Any],
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Repeat:
    """For calls like this one, which `call` serves. The caller compares the first input's type and shape."""
    arrays, parameters = signature.arrange(inputs, keywords)
    names: dict[str, Any] = {"run": call.run_and_note if call.updated else call.run, "results": results}
    names |= {"signature": signature, "known": parameters, "sizes": signature.size_key(parameters)}
    every = [f"array{place}" for place in range(len(arrays))]
    if keywords:
        body = [
            f"{listed(every)}, parameters = signature.arrange(inputs, keywords)",
            "if signature.size_key(parameters) != sizes: return None",
        ]
    else:
        body = [
            f"if keywords or len(inputs) != {len(inputs)}: return None",
            f"{listed(every[: len(inputs)])}, parameters = inputs, known",
            *(f"{name} = None" for name in every[len(inputs) :]),
        ]
    for name, array in zip(every, arrays, strict=True):
        body += _unless_alike(name, array, names)
    body += [
        f"arrays = [{', '.join(every)}]",
        f"run(arrays, [{', '.join(f'{name}_address' for name in every)}], parameters)",
        "return results(arrays)",
    ]
    return define("inputs, keywords", body, names)


def _unless_alike(name: str, array: Any, names: dict[str, Any]) -> list[str]:
    """Lines that return None unless the variable is like the array, and else find its address."""
    if array is None:
        return [f"if {name} is not None: return None", f"{name}_address = 0"]
    names |= {f"{name}_type": type(array), f"{name}_dtype": array.dtype}
    differences = [
        # The flag is quicker to get and compare than the strides.
        f"not {name}._c_contiguous" if array._c_contiguous else f"{name}.strides != {array.strides}",
        f"{name}.dtype is not {name}_dtype",
        f"memory.device_id != {array.data.device_id}",
        f"{name}_address % {VECTOR_BYTES} != {array.data.ptr % VECTOR_BYTES}",
    ]
    unlike = f"type({name}) is not {name}_type or {name}.shape != {array.shape}"
    return [
        *([] if name == "array0" else [f"if {unlike}: return None"]),
        f"memory = {name}.data",
        f"{name}_address = memory.ptr",
        f"if {' or '.join(differences)}: return None",
    ]
