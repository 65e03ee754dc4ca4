"""How many registers a thread needs, from the values that are alive together."""

from collections.abc import Iterable
from typing import NamedTuple

from normgen.ir.dtypes import Kind
from normgen.ir.graph import reduction_rounds
from normgen.ir.nodes import Node, Reduce, is_map
from normgen.ir.reductions import reducer_of
from normgen.schedule.loop_ir.effects import Write
from normgen.schedule.loop_ir.nest import ROLLED, STEP, TILE, TURN, Nest, iterations
from normgen.schedule.loop_ir.stage import Read, domain_of

BARE_REGISTERS = 20  # that a thread needs beside its values
REGISTER_SLACK = 1.1  # the compiler finds a way round a shortage of up to this much

_ADDRESS = 2  # registers
_EXACT_DIVISION = 12  # registers, for the divisor's state and the subroutine that inverts it


class _Life(NamedTuple):
    """A value's live range: the rounds of reduction from its first use to its last."""

    first: int
    last: int
    lasting: bool  # it is used in a loop that does not change it


class Registers(NamedTuple):
    total: int
    for_elements: int  # of those


def registers_needed(nest: Nest) -> Registers:
    stage = nest.tiling.stage
    lasting = [
        *stage.partial_reductions,
        *(reduce for reduce in stage.thread_reductions if reduce.over & stage.rolled),
    ]
    brief = [
        reduce for reduce in (*stage.block_reductions, *stage.thread_reductions) if reduce not in lasting
    ]
    states = _in_states(nest, brief) // 2 + _in_states(nest, lasting)
    states += sum(
        iterations(nest.adders(write)) * (iterations(nest.access(write).vector) + _ADDRESS)
        for write in filter(nest.tiling.keeps_sum_of, stage.crowded_writes)
    )
    elements = _for_elements(nest)
    states += _EXACT_DIVISION * any(is_map(n, "exact_div") and n.axes >= stage.domain for n in stage.nodes)
    return Registers(elements + (BARE_REGISTERS + states) * stage.space.real.size // 4, elements)


def _for_elements(nest: Nest) -> int:
    """The most that loads and the values which wait for a reduction take at any time."""
    stage, lives = nest.tiling.stage, _lives(nest)
    reduces_in_turns = any(
        reduce.axes & stage.rolled for reduce in (*stage.block_reductions, *stage.thread_reductions)
    )
    reduces_in_steps = any(STEP in nest.of(reduce.axes) for reduce in stage.thread_reductions)
    # What changes in these is computed in each sweep.
    ends = {loop for loop, reduces in ((STEP, reduces_in_steps), (TURN, reduces_in_turns)) if not reduces}
    rounds = max((life.last for life in lives.values()), default=0)
    lasting, waiting = 0, [0] * rounds
    for node, life in lives.items():
        loops = nest.of(node.axes)
        if isinstance(node, Read):
            # Between the merges of a turn, the compiler keeps what it has widened.
            is_wide = reduces_in_turns and TURN in loops
            size, first = iterations(loops) * stage.space.real.size if is_wide else nest.slot_bytes(node), 0
        elif node.kind is Kind.REAL and node.operands and not isinstance(node, Reduce):
            size, first = iterations(loops) * stage.space.real.size * (iterations(loops) > 1), life.first
        else:
            continue
        if life.lasting and not isinstance(node, Read):
            lasting += size
        elif life.lasting or ends.isdisjoint(loops):
            for when in range(first, rounds if life.lasting else life.last):
                waiting[when] += size
    return (lasting + max([sum(map(nest.slot_bytes, stage.reads)), *waiting])) // 4


def _lives(nest: Nest) -> dict[Node, _Life]:
    stage, lives = nest.tiling.stage, dict[Node, _Life]()
    rounds = reduction_rounds(stage.nodes)
    users: list[Node | Write] = [*stage.writes, *reversed(stage.nodes)]
    for user in users:
        if isinstance(user, Write | Reduce):
            when, loops = max(rounds[operand] for operand in user.operands), nest.of(domain_of(user))
        else:
            when, loops = lives[user].first, nest.of(user.axes)
        for operand in user.operands:
            outside = loops & ROLLED - nest.of(operand.axes) - ({TILE} if stage.phases[operand] else set())
            first, last, lasting = lives.get(operand, (when, when, False))
            lives[operand] = _Life(min(first, when), max(last, when), lasting or bool(outside))
    return lives


def _in_states(nest: Nest, reduces: Iterable[Reduce]) -> int:
    states = {(reducer_of(reduce), reduce.value, reduce.axes) for reduce in reduces}
    return sum(reducer.reals * iterations(nest.of(axes)) for reducer, _, axes in states)
