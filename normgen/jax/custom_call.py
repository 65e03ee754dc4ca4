"""One job as an operation of an XLA program, which works on XLA's own buffers and stream."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from normgen.binding.jobs import Job
from normgen.binding.signature import Number
from normgen.binding.view import View
from normgen.codegen.plan import WORKSPACE_ALIGNMENT, Plan
from normgen.device.base import Device
from normgen.device.gpu import open_gpu
from normgen.errors import CallError, DeviceError
from normgen.ir.dtypes import numpy_storage
from normgen.ir.program import Tensor
from normgen.runtime.call import evaluate_job
from normgen.runtime.code import PythonCode
from normgen.runtime.definition import Definition
from normgen.runtime.launches import Script, reports_bad_index
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.int_expr import evaluate, gpu_symbols
from normgen.schedule.loop_ir.tiling import round_up

Arrays = dict[str, Any]  # by tensor
Place = tuple[int, int]  # as DLPack names a device: its kind, and its number

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
# A prototype of our own, because other libraries set the types of the one in `ctypes.pythonapi`.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def custom_call(
    definition: Definition, job: Job, arrays: Mapping[str, Any], parameters: Sequence[Number]
) -> Arrays:
    """Traces the job, given at least the tensors that it loads. Returns those that it stores."""
    op, stored = definition.op.name, list(job.program.stores)
    # XLA writes into the old state's own buffer if it is donated, and else into a copy.
    patched = {job.program.tensors[name].owner: name for name in job.program.puts}
    loaded = list(dict.fromkeys([*(name for name in job.program.tensors if name not in stored), *patched]))
    aliases = {loaded.index(owner): stored.index(name) for owner, name in patched.items()}
    targets = {new: jax.ShapeDtypeStruct(arrays[of].shape, arrays[of].dtype) for of, new in patched.items()}
    results = [targets.get(n) or result_type(op, job.program.tensors[n], job.views[n]) for n in stored]
    callback = _Callback(definition, job, [*loaded, *stored], parameters)
    # As one more result the workspace comes from XLA's pool, and lives exactly as long as it must.
    workspace = jax.ShapeDtypeStruct((callback.workspace_bytes,), np.uint8)
    run = buffer_callback(
        callback,
        [*results, workspace],
        input_output_aliases=aliases,
        command_buffer_compatible=callback.may_be_recorded,
    )
    return dict(zip(stored, run(*(arrays[name] for name in loaded))[:-1], strict=True))


def result_type(op: str, tensor: Tensor, view: View) -> jax.ShapeDtypeStruct:
    dtype = numpy_storage(view.dtype)
    if jax.dtypes.canonicalize_dtype(dtype.numpy) == dtype.numpy:
        return jax.ShapeDtypeStruct(view.shape, dtype.numpy)
    if tensor.role.is_for_backward:  # only we read it, so its bytes will do
        return jax.ShapeDtypeStruct((view.bytes,), np.uint8)
    raise CallError(
        f"{op}: `{tensor.name}` is {dtype}, which JAX has turned off; "
        'call `jax.config.update("jax_enable_x64", True)`, or choose a narrower dtype'
    )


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
    """What XLA calls, on a thread of its own, when the program reaches the operation.

    For a command buffer, XLA captures its launches once for each set of addresses, and then replays them.
    """

    def __init__(
        self, definition: Definition, job: Job, tensors: list[str], parameters: Sequence[Number]
    ) -> None:
        self._definition, self._op, self._parameters = definition, definition.op, parameters
        # XLA may pass a slice of a buffer as it lies, which shows only when the program runs.
        loose = {name: replace(view, alignment=view.dtype.size) for name, view in job.views.items()}
        self._jobs = {True: job, False: replace(job, views=loose)}  # by whether all buffers are aligned
        self._places = {name: place for place, name in enumerate(tensors)}
        self._devices = kernel_devices()
        plans = [(job, device) for job in self._jobs.values() for device in self._devices.values()]
        self.workspace_bytes = (
            max((self._workspace(*each) for each in plans), default=0) + WORKSPACE_ALIGNMENT
        )
        self.may_be_recorded = all(self._may_be_recorded(*each) for each in plans)
        # Now, while JAX lowers: loading a module waits for the GPU, which may be waiting in a collective.
        cases = [(device, aligned) for device in self._devices.values() for aligned in self._jobs]
        for device, aligned in cases if definition.cubins.jit else ():
            device.compile_ahead(definition.plan(self._jobs[aligned], device.target).kernels)
        self._scripts = {case: self._prepare(*case) for case in cases}

    def __call__(self, context: Any, results: Sequence[Any], *operands: Any) -> None:
        *buffers, workspace = *operands, *results
        kind, number = workspace.__dlpack_device__()
        if (kind, number) in self._devices:
            self._launch(self._devices[kind, number], stream_of(context), buffers, workspace)
        elif kind == _DLPACK_CPU:
            arrays = dict(zip(self._places, map(self._as_numpy, self._places, buffers), strict=True))
            evaluate_job(self._op, self._jobs[True], arrays, self._parameters)
        else:
            raise DeviceError(f"{self._op.name}: the arrays must be on an NVIDIA GPU or on the CPU")

    def _as_numpy(self, name: str, buffer: Any) -> np.ndarray:
        view = self._jobs[True].views[name]
        return np.asarray(buffer).view(numpy_storage(view.dtype).numpy).reshape(view.shape)

    def _launch(self, device: Device, stream: int, buffers: Sequence[Any], workspace: Any) -> None:
        addresses = [address_of(buffer) for buffer in buffers]
        aligned = not any(address % VECTOR_BYTES for address in addresses)
        script = self._scripts[device, aligned]
        script(stream, addresses, round_up(address_of(workspace), WORKSPACE_ALIGNMENT), self._parameters)

    def _workspace(self, job: Job, device: Device) -> int:
        plan, symbols = self._plan(job, device)
        return evaluate(plan.cost.workspace_bytes, symbols)

    def _may_be_recorded(self, job: Job, device: Device) -> bool:
        """A replay could not raise the last call's bad index, and XLA may refuse a capture with no launch."""
        plan, symbols = self._plan(job, device)
        return not reports_bad_index(plan) and any(evaluate(step.blocks, symbols) for step in plan.steps)

    def _plan(self, job: Job, device: Device) -> tuple[Plan, dict[str, int]]:
        """With the values of its symbols."""
        plan = self._definition.plan(job, device.target)
        symbols = plan.pattern.measure(job.geometry)
        assert symbols is not None, "a geometry fits the pattern that was chosen for it"
        return plan, symbols | gpu_symbols(device.sms)

    def _prepare(self, device: Device, aligned: bool) -> Callable[..., None]:
        """With `jit=False`, a pass that lacks its kernels is refused only if it runs."""
        code = PythonCode("stream, addresses, scratch, parameters", len(self._places))
        code.unpack("address", len(self._places), "addresses")
        code.unpack("parameter", len(self._parameters), "parameters")
        try:
            Script(self._definition, self._jobs[aligned], device, frozenset(), []).write(code, self._places)
        except CallError as refusal:
            code.body.append(f"raise {code.name(CallError)}({code.name(str(refusal))})")
        return code.define()
