"""The shortest way from CuPy arrays to a launch, for the usual call: inputs, parameters and no options.

A small kernel takes less time than Python does to launch it, so every function call here counts.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from normgen.runtime.arguments import Number, Signature
from normgen.runtime.call import Call
from normgen.runtime.memo import remember

# Takes the inputs and the keywords, and gives the results. None says that an input is no CuPy array.
Repeater = Callable[[Sequence[Any], Mapping[str, Any]], Any]
# Checks and runs a call. Takes the arrays and the parameters, and gives what picks the results too.
FirstRun = Callable[[list[Any], Sequence[Number]], tuple[Call, Callable[[list[Any]], Any]]]


def repeater(signature: Signature, first_run: FirstRun) -> Repeater:
    from cupy import ndarray

    # With what picks the results, the default parameters, and blanks for the inputs that are left out.
    calls: dict[
        Hashable, tuple[Call, Callable[[list[Any]], Any], Sequence[Number], list[None], list[int]]
    ] = {}

    def repeat(inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        key: list[Hashable] = []
        if keywords:
            inputs, parameters = signature.arrange(inputs, keywords)
            key.append((signature.size_key(parameters),))
        addresses = []
        for array in inputs:
            if type(array) is ndarray:
                memory = array.data
                address = memory.ptr
                layout = array._c_contiguous or array.strides
                key += array.shape, layout, array.dtype, memory.device_id, address & 15
                addresses.append(address)
            elif array is None:
                key.append(None)
                addresses.append(0)
            else:
                return None
        if found := calls.get(tuple(key)):
            call, results, defaults, absent, zeros = found
            arrays = [*inputs, *absent]
            run = call.run_and_note if call.updated else call.run
            run(arrays, addresses + zeros, parameters if keywords else defaults)
            return results(arrays)
        arrays, parameters = (list(inputs), parameters) if keywords else signature.arrange(inputs, keywords)
        left_out = len(arrays) - len(inputs)
        call, results = first_run(arrays, parameters)
        remember(calls, tuple(key), (call, results, parameters, [None] * left_out, [0] * left_out))
        return results(arrays)

    return repeat
