"""The shortest way from CuPy arrays to a launch, for the usual call: inputs, parameters and no options.

A small kernel takes less time than Python does to launch it, so every function call here counts.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from normgen.runtime.arguments import Number, Signature
from normgen.runtime.call import Call
from normgen.runtime.device_call import DeviceCall
from normgen.runtime.memo import remember

# Takes the inputs and the keywords, and gives the results. None says that an input is no CuPy array.
Repeater = Callable[[Sequence[Any], Mapping[str, Any]], Any]
# Checks and runs a call. Takes the arrays and the parameters, and gives what picks the results too.
FirstRun = Callable[[list[Any], Sequence[Number]], tuple[Call, Callable[[list[Any]], Any]]]
_Run = Callable[[list[Any], list[int], Sequence[Number]], Any]


def repeater(signature: Signature, first_run: FirstRun) -> Repeater:
    from cupy import ndarray

    runs: dict[Hashable, tuple[_Run, Sequence[Number]]] = {}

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
        if found := runs.get(tuple(key)):
            run, defaults = found
            return run([*inputs], addresses, parameters if keywords else defaults)
        arrays, parameters = (list(inputs), parameters) if keywords else signature.arrange(inputs, keywords)
        left_out = len(arrays) - len(inputs)
        call, results = first_run(arrays, parameters)
        remember(runs, tuple(key), (_fastest(call, results, parameters, left_out), parameters))
        return results(arrays)

    return repeat


def _fastest(call: Call, results: Callable, first_parameters: Sequence[Number], left_out: int) -> _Run:
    """For a call that has run once, and whose caller leaves out so many of the last inputs."""
    absent, zeros = [None] * left_out, [0] * left_out

    def run(arrays: list[Any], addresses: list[int], parameters: Sequence[Number]) -> Any:
        arrays += absent
        addresses += zeros
        call.run_and_note(arrays, addresses, parameters)
        return results(arrays)

    if not isinstance(call, DeviceCall) or (bare := call.bare_launch(first_parameters)) is None:
        return run
    from cupy import cuda

    allocators, launch, pick, rest = bare
    constants = rest[1 + len(first_parameters) :]
    device: Any = call.home.device
    ordinal, current_device, current_stream = device.ordinal, cuda.runtime.getDevice, cuda.get_current_stream

    def run_bare(arrays: list[Any], addresses: list[int], parameters: Sequence[Number]) -> Any:
        if current_device() != ordinal:
            return run(arrays, addresses, parameters)
        arrays += absent
        addresses += zeros
        try:
            for allocate in allocators:
                array = allocate()
                arrays.append(array)
                addresses.append(array.data.ptr)
        except MemoryError as error:
            raise call.out_of_memory(0) from error
        launch(current_stream().ptr, pick([*addresses, 0, *parameters, *constants]))
        return results(arrays)

    return run_bare
