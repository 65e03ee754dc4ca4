"""The reductions and writes that are left, and the stages that could come next."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations
from typing import NamedTuple

from normgen.ir.dtypes import Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import NO_AXES, Axes, Node, Reduce
from normgen.schedule.loop_ir.effects import Lookup, Write, operands_of
from normgen.schedule.loop_ir.space import Space
from normgen.schedule.loop_ir.stage import Read, Sink, Stage, domain_of
from normgen.schedule.search.serial import serial_options

LONGEST_RANKED = 1 << 16  # elements, up to which a row's places are never found a kernel at a time

_MOST_GROUPS = 3  # whose unions are tried
MOST_SINKS = 128  # writes, or reductions across threads, in a kernel; NVRTC takes quadratic time over them


class Choice(NamedTuple):
    """All that sets a stage apart from the others that could come next."""

    domain: Axes  # with the serial dims
    unrolled: Axes = NO_AXES
    rolled: Axes = NO_AXES
    reduced_dims: Axes = NO_AXES
    nested: bool = False  # reductions within the reduction group are finished too
    partials_cross: Axes | None = None  # what every partial reduction crosses; None: it has none
    defers: bool = False  # large outputs wait for the kernel that uses the partial reductions


class PendingWork:
    """The sinks that no kernel has taken yet, and what each of them waits for."""

    def __init__(self, space: Space, pending: list[Write]) -> None:
        self.space, self.nodes = space, walk(operands_of(pending))
        unwritten = {write.tensor for write in pending}
        unwritten |= {node.tensor for node in self.nodes if isinstance(node, Lookup) and node.counts}
        self.sinks: list[Sink] = [*(node for node in self.nodes if isinstance(node, Reduce)), *pending]
        under: dict[Node, frozenset[Reduce]] = {}
        waits: dict[Node, bool] = {}
        for node in self.nodes:
            incomplete = (
                isinstance(node, Read) and node.tensor in unwritten and not getattr(node, "counts", False)
            )
            waits[node] = incomplete or any(waits[operand] for operand in node.operands)
            below = (under[operand] for operand in node.operands)
            under[node] = frozenset({node}) if isinstance(node, Reduce) else frozenset().union(*below)
        # The nearest reductions under each.
        self.needs = {s: frozenset().union(*(under[o] for o in s.operands)) for s in self.sinks}
        blocked = {sink for sink in self.sinks if any(waits[operand] for operand in sink.operands)}
        read = {node.tensor for node in self.nodes if isinstance(node, Read)}
        blocked |= {write for write in pending if write.overwrites in read}
        earlier: dict[str, set[str]] = {}
        for write in (write for write in pending if not write.disjoint):  # only additions may overtake others
            if earlier.setdefault(write.tensor, set()) - ({"add"} & {write.combine}):
                blocked.add(write)
            earlier[write.tensor].add(write.combine)
        self.open = [sink for sink in self.sinks if sink not in blocked]

    def stages(self) -> Iterator[tuple[Choice, Stage]]:
        """Each distinct one, the plainest domain and the most ambitious reductions first."""
        seen = set()
        for domain in self._domains():
            ready = [s for s in self.open if not self.needs[s] and domain_of(s) == domain]
            if own_kernel := tuple(sink for sink in ready if isinstance(sink, Write) and sink.own_kernel):
                yield Choice(domain), Stage(self.space, domain, (), (), own_kernel)
                return
            fixups = (sink for sink in ready if isinstance(sink, Write) and sink.overflow_fixup)
            if write := next(fixups, None):
                yield Choice(domain), Stage(self.space, domain, (), (), (write,))
                return
            if scans := [sink for sink in ready if isinstance(sink, Write) and sink.scans]:
                alike = tuple(write for write in scans if write.scans == scans[0].scans)
                yield Choice(domain), Stage(self.space, domain, (), (), alike)
                return
            for unrolled, rolled in serial_options(self.space, domain, self.open, self.nodes):
                for choice in self._choices(Choice(domain | unrolled | rolled, unrolled, rolled)):
                    for each, stage in self._stages_of(choice):
                        key = stage.block_reductions, stage.partial_reductions, stage.writes, choice[:3]
                        if key not in seen:
                            seen.add(key)
                            yield each, stage

    def _stages_of(self, choice: Choice) -> Iterator[tuple[Choice, Stage]]:
        if stage := self._stage(choice):
            yield choice, stage
            if deferred := self._deferred(choice, stage):
                writes = tuple(write for write in stage.writes if write not in deferred)
                yield choice._replace(defers=True), replace(stage, writes=writes)

    def _deferred(self, choice: Choice, stage: Stage) -> list[Write]:
        """A first pass's outputs, if they need tensors that its sums do not and the second pass does."""
        if stage.block_reductions or choice.domain not in map(domain_of, stage.partial_reductions):
            return []
        large = [w for w in self._inside(choice) if isinstance(w, Write) and w.domain == choice.domain]
        early = [w for w in large if w in stage.writes and not self.space.buffers[w.tensor].temporary]
        summed, stored, later = (
            {node for node in walk(roots) if isinstance(node, Read) and node.axes >= stage.domain}
            for roots in (
                stage.partial_reductions,
                operands_of(early),
                operands_of(write for write in large if write not in stage.writes),
            )
        )
        return early if stored - summed and stored <= later else []

    def _domains(self) -> list[Axes]:
        """That of what can start and is waited for, and the larger ones of stages that could take it in."""
        space = self.space

        def size(domain: Axes) -> tuple[int, int]:
            return space.typical(domain), len(domain)

        ready = [sink for sink in self.open if not self.needs[sink]]
        awaited: list[Sink] = [s for s in ready if isinstance(s, Write) and space.buffers[s.tensor].temporary]
        reduces = (s for s in ready if isinstance(s, Reduce) and self._is_awaited(s))
        first = next(chain(awaited, reduces), None) or max(ready, key=lambda sink: size(domain_of(sink)))
        kept = first.axes if isinstance(first, Reduce) else domain_of(first)
        wider = [domain_of(sink) for sink in self.open if domain_of(first) < domain_of(sink)]
        wider += [
            domain_of(sink) for sink in self.open if first in self.needs[sink] and kept < domain_of(sink)
        ]
        return list(dict.fromkeys([domain_of(first), *sorted(wider, key=size, reverse=True)[:1]]))

    def _is_awaited(self, reduce: Reduce) -> bool:
        """By a larger sink, at once or through other reductions."""
        behind, size = {reduce}, self.space.typical(domain_of(reduce))
        for sink in self.sinks:
            if not behind.isdisjoint(self.needs[sink]):
                if self.space.typical(domain_of(sink)) > size:
                    return True
                behind |= {sink} if isinstance(sink, Reduce) else set()
        return False

    def _choices(self, base: Choice) -> Iterator[Choice]:
        serial = base.unrolled | base.rolled
        reduces = [
            sink for sink in self._inside(base) if isinstance(sink, Reduce) and not sink.over <= serial
        ]
        reduces.sort(key=lambda reduce: not self._spreads_back(reduce, base.domain))
        overs = list(dict.fromkeys(reduce.over - serial for reduce in reduces))
        leading = overs[:_MOST_GROUPS]
        unions = [one | other for one, other in combinations(leading, 2)]
        for reduced_dims in dict.fromkeys([*leading, *unions, NO_AXES]):
            outside = [over for over in leading if over != reduced_dims]
            for nested in (True, False) if any(over < reduced_dims for over in overs) else (False,):
                for partials_cross in (NO_AXES, *(outside if len(outside) > 1 else ()), None):
                    yield base._replace(
                        reduced_dims=reduced_dims, nested=nested, partials_cross=partials_cross
                    )

    def _inside(self, choice: Choice) -> list[Sink]:
        return [sink for sink in self.open if domain_of(sink) <= choice.domain]

    def _spreads_back(self, reduce: Reduce, domain: Axes) -> bool:
        return any(
            reduce in self.needs[user] and domain_of(user) & reduce.over
            for user in self.open
            if domain_of(user) <= domain
        )

    def _may_leave_parts(self, reduce: Reduce) -> bool:
        is_ranking = reduce.kind is Kind.INT and self.space.typical(reduce.over) <= LONGEST_RANKED
        return not (is_ranking or self.space.has_parts(reduce.over))

    def _stage(self, choice: Choice) -> Stage | None:
        serial, rolled = choice.unrolled | choice.rolled, choice.rolled
        domain = choice.domain - serial
        finished: set[Reduce] = set()
        block_reductions: list[Reduce] = []
        partial_reductions: list[Reduce] = []
        writes: list[Write] = []
        thread_reductions: list[Reduce] = []
        for sink in self._inside(choice):
            if not self.needs[sink] <= finished:
                continue
            if isinstance(sink, Write):
                is_store = sink.is_plain or sink.disjoint or sink.overwrites
                fits = is_store or sink.domain | choice.unrolled == choice.domain or sink.in_runs
                if fits and not (
                    sink.own_kernel or sink.overflow_fixup or sink.scans or _is_full(writes, domain)
                ):
                    writes.append(sink)
                continue
            crossed = sink.over - serial
            if crossed and _is_full([*block_reductions, *partial_reductions], domain):
                continue
            if sink.over & rolled and not rolled <= sink.over:
                continue
            if (
                not crossed
                or crossed == choice.reduced_dims
                or (choice.nested and crossed < choice.reduced_dims)
            ):
                finished.add(sink)
                (block_reductions if crossed else thread_reductions).append(sink)
            elif (
                choice.partials_cross is not None
                and crossed >= choice.partials_cross
                and self._may_leave_parts(sink)
            ):
                partial_reductions.append(sink)
        # Only threads that wait for no other can go along runs, and atomics on one place would queue.
        if (
            block_reductions
            or partial_reductions
            or not any(write.in_runs and write.domain >= domain for write in writes)
        ):
            writes = [write for write in writes if not write.in_runs]
        stage = Stage(
            self.space,
            domain,
            tuple(block_reductions),
            tuple(partial_reductions),
            tuple(writes),
            choice.unrolled,
            rolled,
            tuple(thread_reductions),
        )
        covers = any(domain_of(sink) >= domain for sink in (*thread_reductions, *stage.sinks))
        return stage if covers and stage.reduced_dims == choice.reduced_dims else None


def _is_full(sinks: Sequence[Sink], domain: Axes) -> bool:
    """Never before one of them gives the stage its domain."""
    return len(sinks) >= MOST_SINKS and any(domain_of(sink) >= domain for sink in sinks)
