"""Writes a block's prefetch of a later block's input into L2."""

from normgen.codegen.blocks import Blocks
from normgen.codegen.scope import Scope
from normgen.codegen.text import comment
from normgen.schedule.geometry import VECTOR_BYTES
from normgen.schedule.int_expr import ceil_div, floor_div, times, total
from normgen.schedule.loop_ir.tiling import LOOKAHEAD_BYTES


def emit_lookahead(scope: Scope, blocks: Blocks) -> None:
    """Each block has an equal share of each tensor, counted in vectors."""
    tiling, signature, space = blocks.tiling, blocks.signature, blocks.tiling.space
    size = total(map(space.bytes_of, tiling.lookahead))
    if (
        blocks.frame.takes_turns
    ):  # then blocks drift apart, and only a block's own next turn is sure to come soon
        ahead = f"{signature.index}(gridDim.x)"
    else:
        ahead = signature.number(ceil_div(times(tiling.blocks, LOOKAHEAD_BYTES), size), "ahead")
    later = f"{signature.index}({blocks.block}) {'-' if tiling.backwards else '+'} {ahead}"
    lines = []
    for buffer in tiling.lookahead:
        vectors = floor_div(space.bytes_of(buffer), VECTOR_BYTES)
        share = signature.number(ceil_div(vectors, tiling.blocks), f"{buffer.name}_share")
        count = signature.number(vectors, f"{buffer.name}_vectors")
        lines.append(f"ng::prefetch_share({signature.pointer(buffer)}, {later}, {share}, {count});")
    scope.emit(comment("A later block will find its input in L2."))
    scope.emit_block("if (threadIdx.x == 0)", lines)
