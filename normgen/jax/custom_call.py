"""One job as an operation of an XLA program, which works on XLA's own buffers and stream."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from normgen.codegen.plan import WORKSPACE_ALIGNMENT
from normgen.errors import CallError, DeviceError
from normgen.runtime import bad_index
from normgen.runtime.arguments import Home, Number
from normgen.runtime.build_line import missing_build
from normgen.runtime.call import HostCall
from normgen.runtime.cubins import NotCompiled
from normgen.runtime.cuda.gpu import open_gpu
from normgen.runtime.device import Device
from normgen.runtime.jobs import Job
from normgen.runtime.numpy_arrays import NumPyArrays
from normgen.runtime.plans import Plans
from normgen.runtime.script import Location, Script
from normgen.schedule.formula import evaluate, gpu_symbols
from normgen.schedule.geometry import VECTOR_BYTES

Arrays = dict[str, Any]  # by tensor
Place = tuple[int, int]  # as DLPack names a device: its kind, and its number

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
# A prototype of our own, because other libraries set the types of the one in `ctypes.pythonapi`.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def custom_call(plans: Plans, job: Job, arrays: Mapping[str, Any], parameters: Sequence[Number]) -> Arrays:
    """Traces the job, given at least the tensors that it loads. Returns those that it stores."""
    op, stored = plans.programs.op.name, list(job.program.stores)
    loaded = [name for name in job.program.tensors if name not in stored]
    for name in stored:
        dtype = job.views[name].dtype
        if jax.dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy:
            raise CallError(
                f"{op}: `{name}` is {dtype}, which JAX has turned off; "
                'call `jax.config.update("jax_enable_x64", True)`, or choose a narrower dtype'
            )
    callback = _Callback(plans, job, [*loaded, *stored], parameters)
    results = [jax.ShapeDtypeStruct(job.views[name].shape, job.views[name].dtype.numpy) for name in stored]
    # As one more result the workspace comes from XLA's pool, and lives exactly as long as it must.
    workspace = jax.ShapeDtypeStruct((callback.workspace_bytes,), np.uint8)

    @jax.custom_jvp
    def call(*operands: Any) -> list[Any]:
        return buffer_callback(callback, [*results, workspace], vmap_method="sequential")(*operands)[:-1]

    @call.defjvp
    def refuse(*_: Any) -> Any:
        raise CallError(
            f"{op}: there is no second derivative; write this op in `jax.numpy` where you need one"
        )

    return dict(zip(stored, call(*(arrays[name] for name in loaded)), strict=True))


def kernel_devices() -> dict[Place, Device]:
    """The GPUs that XLA may choose to run a program on."""
    try:
        numbers = [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
    except RuntimeError:  # JAX has no such backend
        return {}
    return {(_DLPACK_CUDA, number): open_gpu(number) for number in numbers}


def address_of(buffer: Any) -> int:
    """DLPack, unlike the CUDA array interface, knows every dtype. Its record starts with the address."""
    capsule = buffer.__dlpack__()
    return ctypes.c_void_p.from_address(_capsule_pointer(capsule, b"dltensor")).value or 0


def stream_of(context: Any) -> int:
    return context.stream


class _Callback:
    """What XLA calls, on a thread of its own, when the program reaches the operation."""

    def __init__(self, plans: Plans, job: Job, tensors: list[str], parameters: Sequence[Number]) -> None:
        self._plans, self._job, self._parameters = plans, job, parameters
        # XLA may pass a slice of a buffer as it lies, which shows only when the program runs.
        loose = {name: replace(view, alignment=view.dtype.size) for name, view in job.views.items()}
        self._jobs = {True: job, False: replace(job, views=loose)}  # by whether all buffers are aligned
        self._op = plans.programs.op
        self._places = {name: place for place, name in enumerate(tensors)}
        self._devices = kernel_devices()
        self._scripts: dict[tuple[Device, bool], Script] = {}
        needs = [self._workspace(each, on) for each in self._jobs.values() for on in self._devices.values()]
        self.workspace_bytes = max(needs, default=0) + WORKSPACE_ALIGNMENT

    def __call__(self, context: Any, results: Sequence[Any], *operands: Any) -> None:
        *buffers, workspace = *operands, *results
        kind, number = workspace.__dlpack_device__()
        if (kind, number) in self._devices:
            self._launch(self._devices[kind, number], stream_of(context), buffers, workspace)
        elif kind == _DLPACK_CPU:
            self._evaluate([np.asarray(buffer) for buffer in buffers])
        else:
            raise DeviceError(f"{self._op.name}: the arrays must be on an NVIDIA GPU or on the CPU")

    def _evaluate(self, arrays: list[Any]) -> None:
        home = Home(NumPyArrays(), None)
        call = HostCall(self._plans, self._job, home, self._places, len(arrays))
        call.run(arrays, [home.library.address(array) for array in arrays], self._parameters)

    def _launch(self, device: Device, stream: int, buffers: Sequence[Any], workspace: Any) -> None:
        addresses = [address_of(buffer) for buffer in buffers]
        aligned = not any(address % VECTOR_BYTES for address in addresses)
        script = self._scripts.get((device, aligned)) or self._prepare(device, aligned)
        for report in self._plans.reports:
            if report.record[1]:
                report.raise_pending(device, stream)
        start = address_of(workspace)
        script.run(stream, addresses, start + -start % WORKSPACE_ALIGNMENT, self._parameters)

    def _workspace(self, job: Job, device: Device) -> int:
        with self._plans.lock:
            plan = self._plans.for_job(job, device)
        symbols = plan.pattern.measure(job.geometry)
        assert symbols is not None, "a geometry fits the pattern that was chosen for it"
        return evaluate(plan.cost.workspace_bytes, symbols | gpu_symbols(device.sms))

    def _prepare(self, device: Device, aligned: bool) -> Script:
        """Compiles only now, because JAX traces passes that it never runs."""
        job, script = self._jobs[aligned], Script(self._plans, device)
        locations = {name: Location(place) for name, place in self._places.items()}
        with self._plans.lock:
            try:
                script.add_plan(self._plans.for_job(job, device), job.geometry, locations)
            except NotCompiled:
                raise CallError(missing_build(self._op, job, device.target.arch)) from None
        bad_index.watch(device)
        self._scripts[device, aligned] = script
        return script
