"""Whether a region's op would be slower than the PyTorch that it replaces."""

from collections.abc import Sequence

from normgen.binding.jobs import Job
from normgen.codegen.plan import Plan
from normgen.schedule.int_expr import evaluate, gpu_symbols
from normgen.schedule.target import Target
from normgen.torch.compiling.boundaries import Region
from normgen.torch.compiling.nodes import bytes_of, tensor_operands

_PASSES = 2.5  # the bytes that PyTorch moves forward and backward, over those forward
# PyTorch's own kernels read some tensors twice and are seldom at the speed of memory. A plan's time is that
# at the largest sizes that it serves.
_EXCESS_BYTES, _EXCESS_TIME = 3, 16
_SMALL_BYTES = 1 << 24


def is_slower(region: Region, jobs: Sequence[Job], plans: Sequence[Plan], target: Target) -> bool:
    """Only where it is clear, as when a gradient is scattered in f32 and PyTorch's kernel gathers it."""
    moved = 0
    for job, plan in zip(jobs, plans, strict=True):
        symbols = plan.pattern.measure(job.geometry)
        assert symbols is not None, "a geometry fits its own pattern"
        moved += evaluate(plan.cost.moved_bytes, symbols | gpu_symbols(target.sms, None))
    nodes = [*region.computing, *region.views]
    forward = sum(bytes_of(of) for node in nodes for of in (node, *tensor_operands(node)))
    theirs = forward * (_PASSES if jobs[-1].recipe.backward else 1) + _SMALL_BYTES
    their_microseconds = theirs / target.profile.dram_gb_per_s / 1e3
    microseconds = sum(plan.cost.microseconds for plan in plans)
    return moved > _EXCESS_BYTES * theirs or microseconds > _EXCESS_TIME * their_microseconds
