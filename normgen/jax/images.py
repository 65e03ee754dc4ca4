"""Ops on images whose channels come last, as in Flax."""

from normgen.errors import CallError
from normgen.ir.op import Op, is_group, shape_axes, shape_text
from normgen.runtime.definition import Definition


def with_channels_last(definition: Definition) -> Definition:
    """The same formula with other shapes, so that kernels read XLA's row-major buffers as they lie."""
    if definition.traced is not None:
        raise CallError(
            f"{definition.op.name}: a traced op has the shapes of its examples, so `channels_last=` does not "
            "apply; trace it on channels-last examples"
        )
    return definition.derived("channels_last", _images(definition.op))


def _images(op: Op) -> tuple[str, ...]:
    """The tensors that start as the first input does, and have as many axes as it or its channels second."""
    first = op.inputs[0].shape if op.inputs else ()
    if len(first) < 3 or any(map(is_group, shape_axes(first[:2]))):
        raise CallError(
            f"{op.name}: `channels_last=True` is for an op whose first input is declared like `[N, C, ...]`, "
            f"and this one's is `{shape_text(first)}`; wrap it without"
        )
    batched = {name: shape for name, shape in op.shapes.items() if shape[:1] == first[:1]}
    return tuple(
        name for name, shape in batched.items() if len(shape) == len(first) or shape[:2] == first[:2]
    )
