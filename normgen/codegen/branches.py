"""What a plan with two branches has beside its stages: the check of the ids, and the ways out of a kernel."""

from dataclasses import dataclass

from normgen.codegen.frame import KernelSignature
from normgen.codegen.plan import WORKSPACE, Address, Kernel, Launch, Number
from normgen.codegen.render import environment
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.int_expr import SMS, IntExpr, ceil_div, floor_div, least, times
from normgen.schedule.loop_ir.space import STARTS, Space
from normgen.schedule.search.partial_plan import Fallback

VERDICTS = ".verdicts"
VERDICT_COUNT = 128  # as in segments.cuh

# Of a launch, since even a block that leaves at once takes time. Fewer would share out the work less evenly.
MOST_BLOCKS = times(SMS, 32)

_THREADS, _MOST_ROWS_PER_THREAD = 1024, 8


@dataclass(frozen=True)
class Branch:
    """The one that a kernel belongs to."""

    is_sorted: bool
    cleared_bytes: IntExpr = 0  # of the workspace, which the kernel zeroes for the other branch as it leaves

    def exit(self, signature: KernelSignature, threads: int) -> str:
        """The statement by which a kernel leaves if the ids take the other branch."""
        verdicts = signature.argument("const int*", "verdicts", Address(VERDICTS))
        statement = f"if ({'!' * self.is_sorted}ng::are_sorted({verdicts})) return"
        if self.cleared_bytes == 0:
            return f"{statement};"
        workspace = signature.argument("char*", "workspace", Address(WORKSPACE))
        vectors = Number(floor_div(self.cleared_bytes, VECTOR_BYTES), "q")
        count = signature.argument("ng::i64", "cleared_vectors", vectors)
        return f"{statement} ng::clear<{threads}>({workspace}, {count});"


def check_ids(name: str, space: Space, fallback: Fallback) -> Launch:
    signature, segmentation = KernelSignature(space, wide=False), fallback.segmentation
    ids, rows = segmentation.buffer, segmentation.in_all(segmentation.rows)
    typical = space.estimate(rows, 0)
    each = max(1, min(typical // (VERDICT_COUNT * _THREADS), _MOST_ROWS_PER_THREAD))
    vector = [
        signature.pointer(ids),
        signature.number(ids.strides[segmentation.rows.name], "stride"),
        signature.number(segmentation.rows.size, "rows"),
        signature.number(segmentation.segments.size, "segments"),
    ]
    reader = f"ng::vector_of_ids({', '.join(vector)})"
    for dim in segmentation.batch:
        stride, size = (
            signature.number(ids.strides[dim.name], "batch_stride"),
            signature.number(dim.size, "batch"),
        )
        reader = f"ng::batch_of_ids({reader}, {stride}, {size})"
    arguments = [
        reader,
        signature.number(least(fallback.longest, rows), "longest"),
        signature.argument("int*", "starts", Address(STARTS)),
        signature.argument("int*", "verdicts", Address(VERDICTS)),
    ]
    source = (
        environment()
        .get_template("starts.cu.j2")
        .render(
            name=name,
            threads=_THREADS,
            rows_per_thread=each,
            parameters=[text for text, _ in signature.parameters],
            arguments=arguments,
        )
    )
    return Launch(
        Kernel(name, source),
        least(ceil_div(rows, _THREADS * each), VERDICT_COUNT),
        _THREADS,
        0,
        tuple(argument for _, argument in signature.parameters),
        "Checks that the ids are sorted, and finds where each segment starts",
    )
