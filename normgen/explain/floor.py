"""The bytes that a pass cannot do without."""

from collections import Counter
from math import prod

from normgen.binding.jobs import Job
from normgen.binding.view import View
from normgen.explain.timing import TimedPlan
from normgen.ir.op import Op


def tensor_bytes(job: Job) -> dict[str, int]:
    """Of each tensor that a pass reads or writes; of an indexed write, only the part that it writes."""
    found = {name: job.views[name].bytes for name in job.program.tensors}
    for name, put in job.program.puts.items():
        dtype = job.views[name].dtype
        elements = prod(size for axis in put.domain for size in job.extents[axis])
        found[name] = elements * dtype.size // (2 if dtype.is_packed else 1)
    return found


def least_bytes(job: Job) -> int:
    return sum(tensor_bytes(job).values())


def needed_bytes(op: Op, job: Job, timed: TimedPlan) -> dict[str, int]:
    """As `tensor_bytes`, but of a gathered or broadcast tensor only what is read.

    What is saved is the compiler's choice. It counts only in backward, as far as it spares reading inputs.
    """
    program, read = job.program, _bytes_read(timed)
    spared = sum(
        _stored_bytes(job.views[each.name])
        for each in op.inputs
        if job.recipe.backward and each.name in job.views and each.name not in program.tensors
    )
    needed = {}
    for name, size in tensor_bytes(job).items():
        if name not in program.stores:
            size = min(_stored_bytes(job.views[name]), read[name])
        if program.tensors[name].role.is_for_backward:
            size = min(size, spared)
            spared -= size
        needed[name] = size
    return needed


def _bytes_read(timed: TimedPlan) -> Counter[str]:
    """As if no two places of a gather were the same."""
    space, found = timed.space, Counter[str]()
    if fallback := timed.fallback:
        found[fallback.segmentation.ids.tensor] = timed.value(fallback.segmentation.bytes_of_ids)
    for read in {read for kernel in timed.kernels for read in kernel.counts.stage.reads}:
        buffer = space.buffers[read.tensor]
        size = space.typical(read.axes) * buffer.dtype.size // (2 if buffer.dtype.is_packed else 1)
        found[buffer.base or buffer.name] += min(size, timed.bytes_of(buffer))
    return found


def _stored_bytes(view: View) -> int:
    steps = zip(view.shape, view.strides, strict=True)
    return min(view.bytes, prod(size for size, stride in steps if stride) * view.dtype.size)
