"""What `jit=False` says of a call that is not compiled."""

from normgen.ir.op import Op
from normgen.runtime.jobs import Job
from normgen.runtime.view import View
from normgen.schedule.geometry import VECTOR_BYTES


def _order(view: View) -> str | None:
    """As a `build` line spells it, or None if it cannot."""
    if view.alignment < VECTOR_BYTES:
        return None
    if view.lies_like(View.dense(view.dtype, view.shape)):
        return ""
    rank = len(view.shape)
    channels_last = [1 if dim == 1 else rank + 1 - dim for dim in range(rank)]
    return " channels_last" if view.lies_like(View.dense(view.dtype, view.shape, channels_last)) else None


def missing_build(op: Op, job: Job, arch: int) -> str:
    parts = []
    for name in (declared.name for declared in op.inputs):
        view = job.views.get(name)
        parts.append(f"{name}: {view}{_order(view) or ''}" if view else f"{name}: none")
    parts += [f"{p.name} = {job.extents[p.name][0]}" for p in op.parameters if p.name in job.extents]
    direction = "backward" if job.recipe.backward else "forward"
    return (
        f"{op.name}: no {direction} kernel is compiled for this call, and jit=False. "
        f"Add this line to the spec and run `normgen compile --arch sm_{arch}` on it:\n"
        f"    build {op.name}({', '.join(parts)})\n"
        "A line covers aligned arrays with no gaps, the default `out_dtype`, `wrt` and `deterministic`, "
        "and a gradient for every output. Make any other call once with jit=True, which fills the disk cache."
    )
