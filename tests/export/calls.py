"""Calls exported launchers as `Verifier` calls an op."""

import ctypes
import re

import numpy as np

from normgen.ir.dtypes import numpy_storage
from normgen.runtime.inspection import programs_of
from normgen.tools.builds import BACKWARD, FORWARD, TRAINING_FORWARD, passes
from normgen.tools.verification import view_of
from tests.devices import Emulator, buffer_of
from tests.emulator.memory import POISON
from tests.export.libraries import OK, address


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def poisoned(device, count):
    return device.put(np.full(count, POISON, np.uint8))


class AsOperator:
    """Gives the launchers of an op the calls that `Verifier` makes."""

    def __init__(self, device, library, operator, verifier, sizes, gaps=None):
        """With `gaps`, it calls the strided launchers on copies. See `Gapped`."""
        self.gaps = gaps
        self.device, self.library, self.op = device, library, verifier.op
        self.numbers = {parameter.name: parameter.default for parameter in self.op.parameters}
        self.numbers |= verifier.keywords | sizes
        views = {name: view_of(array) for name, array in verifier.inputs.items()}
        self.jobs = passes(programs_of(operator), views, self.numbers, exported=True)

    def __call__(self, *inputs, **_):
        return self._forward(FORWARD, inputs)[0]

    def vjp(self, *inputs, **_):
        outputs, arrays = self._forward(TRAINING_FORWARD, inputs)

        def pullback(*gradients, accumulate):
            arrays.update({f"d.{o.name}": array for o, array in zip(self.op.outputs, gradients, strict=True)})
            self._launch(BACKWARD, arrays)
            twins = dict(self.jobs[BACKWARD].recipe.shared)
            return {name: arrays[f"d.{twins.get(name, name)}"] for name in self.jobs[BACKWARD].recipe.wrt}

        return outputs, pullback

    def _forward(self, name, inputs):
        arrays = {tensor.name: array for tensor, array in zip(self.op.inputs, inputs, strict=True)}
        arrays |= {f"new.{state}": arrays[state] for state in self.op.updates}
        self._launch(name, arrays)
        outputs = [arrays[output.name] for output in self.op.outputs]
        return outputs[0] if len(outputs) == 1 else outputs, arrays

    def _launch(self, pass_name, arrays):
        job, function = self.jobs[pass_name], f"{self.op.name} {pass_name}".replace(" ", "_")
        for name in job.program.stores.keys() - arrays.keys():
            view, memory = job.views[name], np.full(job.views[name].bytes, POISON, np.uint8)
            arrays[name] = self.device.put(
                np.ndarray(view.shape, numpy_storage(view.dtype).numpy, memory, 0, view.byte_strides)
            )
        named = {
            ("d" + name[2:] if name.startswith("d.") else name.replace(".", "_")): arrays[name]
            for name in job.program.tensors
        }
        numbers, copies = dict(self.numbers), {}
        if self.gaps and f"{function}_strided(" in self.library.header:
            function += "_strided"
            copies = self._with_gaps(function, named, numbers)
        status, count = self.library.workspace_size(function, **numbers)
        assert status == OK
        workspace, record = poisoned(self.device, count), self.device.put(np.zeros(2, np.int64))
        pointers = {
            name: address(copies[id(array)].buffer if id(array) in copies else array)
            for name, array in named.items()
        }
        rest = {"workspace": address(workspace), "workspace_bytes": count, "bad_index": address(record)}
        assert self.library.call(function, **pointers, **numbers, **rest, stream=0) == OK
        for copy in copies.values():
            copy.write_back()
        assert not self.device.get(record).any()

    def _with_gaps(self, function, named, numbers):
        """By id, a copy of each array whose strides the function takes. Adds those to `numbers`."""
        declaration, copies = self.library.declaration(function), {}
        sizes = {f"size_{axis}": of[0] for axis, of in self.jobs[FORWARD].extents.items() if of} | numbers
        for name, array in named.items():
            dtype, layout = re.search(rf" {name},  // (\w+)((?:\[\w+\])*)", declaration).groups()
            axes = re.findall(r"size_(\w+)", layout)
            if len(axes) > 1 and f" {name}_stride_" in declaration:
                shape, pair = [sizes[f"size_{axis}"] for axis in axes], 1 + (dtype == "f4e2m1")
                if id(array) not in copies:
                    copies[id(array)] = Gapped(
                        self.device, array, [*shape[:-1], shape[-1] // pair], self.gaps
                    )
                strides = zip(axes[:-1], copies[id(array)].strides[:-1], strict=True)
                numbers |= {f"{name}_stride_{axis}": stride * pair for axis, stride in strides}
        return copies


class Gapped:
    """A copy of a dense array, with `gaps(axis)` more items in each outer stride. Axis 0 is outermost."""

    def __init__(self, device, array, shape, gaps):
        self.device, self.array, self.shape, self.strides = device, array, shape, [1]
        for axis in reversed(range(len(shape) - 1)):
            self.strides.insert(0, self.strides[0] * shape[axis + 1] + gaps(axis))
        dense = device.get(array)
        self.item = np.dtype(f"u{dense.itemsize}")
        memory = np.full(shape[0] * self.strides[0] * dense.itemsize, POISON, np.uint8)
        self._elements(memory)[...] = buffer_of(dense).view(self.item).reshape(shape)
        self.buffer = device.put(memory)

    def write_back(self):
        memory = self.device.get(self.buffer)
        dense = self._elements(memory).copy()
        self._elements(memory)[...] = np.full(self.item.itemsize, POISON, np.uint8).view(self.item)
        assert (memory == POISON).all(), "a gap was written"
        if isinstance(self.device, Emulator):
            ctypes.memmove(address(self.array), dense.ctypes.data, dense.nbytes)
        else:
            runtime = self.device.cupy.cuda.runtime
            runtime.memcpy(address(self.array), dense.ctypes.data, dense.nbytes, runtime.memcpyHostToDevice)

    def _elements(self, memory):
        return np.ndarray(
            self.shape, self.item, memory, 0, [stride * self.item.itemsize for stride in self.strides]
        )
