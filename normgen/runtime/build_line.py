"""What a `build` line covers, and what `jit=False` says of a call that is not compiled."""

from normgen.binding.jobs import Job, new_view
from normgen.binding.view import View
from normgen.ir.op import Op
from normgen.ir.program import Role
from normgen.passes.specialize import variant
from normgen.runtime.definition import Definition


def usual_outputs(op: Op, job: Job) -> dict[str, View]:
    """How the outputs would lie without `out=`, where that differs."""
    names = [output.name for output in op.outputs if output.name in job.program.stores]
    usual = {
        name: new_view(op, name, job.views[name].dtype, job.shapes, job.views, job.extents) for name in names
    }
    return {name: view for name, view in usual.items() if not job.views[name].is_like(view)}


def missing_build(definition: Definition, job: Job, arch: int) -> str:
    op = definition.op
    if lacks_training(definition, job):
        return (
            f"{op.name}: this call needs a gradient, and jit=False, but the op was compiled with "
            "--forward-only, so it has no training forward and no backward pass. Run `normgen compile` "
            "without that option, or ask for no gradient (in PyTorch, call it under `torch.no_grad()`)."
        )
    start = (
        f"{op.name}: no {'backward' if job.recipe.backward else 'forward'} kernel is compiled for this call, "
        "and jit=False. "
    )
    if obstacle := _obstacle(definition, job):
        return (
            start
            + f"No line of a spec covers {obstacle}. Make the call once with jit=True, which fills the cache."
        )
    parts = []
    for name in (declared.name for declared in op.inputs):
        view = job.views.get(name)
        parts.append(f"{name}: {view.in_elements}{_order(view)}" if view else f"{name}: none")
    parts += [f"{p.name} = {job.extents[p.name][0]}" for p in op.parameters if p.name in job.extents]
    line = f"build {op.name}({', '.join(parts)})"
    return start + f"Add this line to the spec and run `normgen compile --arch sm_{arch}` on it:\n    {line}"


def lacks_training(definition: Definition, job: Job) -> bool:
    return definition.programs.has_gradient(job.recipe) and definition.is_forward_only(job.recipe.variant)


def _obstacle(definition: Definition, job: Job) -> str | None:
    op, recipe = definition.op, job.recipe
    if op.origin is not None:
        return "higher derivatives, tangents or `vmap`, nor JAX's `channels_last=` or traced seeds"
    for name, dtype in recipe.variant.inputs:
        if dtype is not None and _order(job.views[name]) is None:
            return f"the strides or alignment of `{name}`"
    if recipe.variant != variant(op, dict(recipe.variant.inputs)):
        return "a chosen dtype of an output"
    if job.deterministic or recipe.piece or recipe.accumulate:
        return "`deterministic=`, `sharded=` or `accumulate=`"
    if recipe.wrt not in (None, definition.programs.default_wrt(recipe.variant)):
        return "the gradients of only some inputs"
    if not recipe.backward:
        return None
    if not (differentiable := definition.programs.training(recipe).differentiable):
        return "the pullback of an op whose outputs have no gradient"
    for name in differentiable:
        gradient = job.views.get(Role.GRADIENT.of(name))
        if gradient is None or not gradient.is_like(job.views[name].compact()):
            return f"a gradient of `{name}` that is missing, or does not lie as `{name}` does"
    return None


def _order(view: View) -> str | None:
    """As a `build` line spells it, or None if it cannot."""
    if view.is_like(View.dense(view.dtype, view.shape)):
        return ""
    is_channels_last = len(view.shape) > 2 and view.is_like(View.channels_last(view.dtype, view.shape))
    return " channels_last" if is_channels_last else None
