"""What `verify`, `bench` and `tune` share: a GPU, and the calls to make on it."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial

from normgen.cli import spec
from normgen.cli.output import progress
from normgen.errors import DeviceError
from normgen.runtime.inspection import operator_of
from normgen.tools.examples import compiled_calls, example_calls
from normgen.tools.workbench import GpuWorkbench, Workbench
from normgen.tools.workloads import Workload, from_file, made_up


def prepare(
    options: Namespace, elements: int, also_ragged: bool = False
) -> tuple[Workbench, Iterator[Workload]]:
    """Mistakes in the spec or the inputs are reported first. Made-up arrays are made only when needed."""
    makers: list[Callable[[], Workload]] = []
    for op in spec.read(options).ops:
        operator = operator_of(op)
        if options.inputs is not None:
            makers.append(partial(from_file, operator, options.inputs))
            makers[-1]()  # only to check the file
            continue
        for call, line in zip(example_calls(op), compiled_calls(op), strict=True):
            for ragged in (False, True) if also_ragged and call.unknown else (False,):
                makers.append(partial(made_up, operator, call.sized(elements, ragged), line))
    try:
        workbench = GpuWorkbench()
    except DeviceError as error:
        raise DeviceError(
            f"{error}\nhelp: `normgen {options.command}` needs an NVIDIA GPU, unlike compile and explain"
        ) from None

    def workloads() -> Iterator[Workload]:
        for number, make in enumerate(makers, 1):
            workload = make()
            progress(number, len(makers), workload.label)
            yield workload

    return workbench, workloads()
