"""Divides the time that a pass takes beyond its floor among causes, each with a statement."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from normgen.binding.jobs import Job
from normgen.explain.statements import Statements
from normgen.explain.timing import TimedKernel, TimedPlan
from normgen.explain.wording import in_bytes, tensor_name
from normgen.ir.nodes import Map, Node, Reduce
from normgen.ir.primitives import PRIMITIVES
from normgen.ir.program import Role
from normgen.schedule.costs.footprint import Footprint
from normgen.schedule.costs.instructions import instructions
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.registers import REGISTER_SLACK
from normgen.schedule.loop_ir.stage import Read, Stage, domain_of
from normgen.schedule.loop_ir.tiling import CACHE_LINE

_FEW_THREADS = 128  # for each SM


class Cause(NamedTuple):
    statement: str
    text: str


class Causes:
    """Those of one pass. `needed` has the bytes of each tensor that the floor counts."""

    def __init__(self, job: Job, timed: TimedPlan, needed: Mapping[str, int], statements: Statements) -> None:
        self._job, self._timed, self._needed, self._statements = job, timed, needed, statements
        self._space, self._profile = timed.space, timed.target.profile
        self._stages = [kernel.counts.stage for kernel in timed.kernels]
        tilings = [kernel.counts.tiling for kernel in timed.kernels]
        self._writes = {each.tensor: each for of in tilings for each in (*of.stage.writes, *of.partials)}
        labels = dict(self._space.labels)
        for name, write in self._writes.items():  # lowering may leave a label on the load of a temporary
            if (load := self._space.buffers[name].load()) in labels:
                labels.setdefault(write.value, labels[load])
        self._of_node: dict[Node, str] = {}
        for stage in self._stages:
            self._of_node |= statements.of_nodes(stage.nodes, labels)

    def microseconds(self) -> dict[Cause, float]:
        found: dict[Cause, float] = defaultdict(float)
        for cause, time in (*self._of_traffic(), *self._of_kernels()):
            found[cause] += time
        if (launches := len(self._timed.launches) + bool(self._timed.zeroed)) > 1:
            cause = Cause(self._waited_for(self._stages[0]), f"the pass takes {launches} launches")
            found[cause] = (launches - 1) * self._profile.launch_us
        return found

    def largest_temporary(self) -> str:
        """The statement that it comes from."""
        temporaries = (
            self._space.buffers[name] for name in self._writes if self._space.buffers[name].temporary
        )
        largest = max(temporaries, key=self._timed.bytes_of, default=None)
        return self.statement_writing(largest.name) if largest else ""

    def statement_writing(self, buffer: str) -> str:
        return self._statement_of(self._writes[buffer]) if buffer in self._writes else ""

    def _statement_of(self, access: Read | Write) -> str:
        if isinstance(access, Lookup | Write) and access.indexed:
            axes = {self._space.dims[dim].axis for dim in access.indexed}
            tensor = self._job.program.tensors.get(access.tensor)
            if found := self._statements.placing(axes, (tensor.owner or tensor.name) if tensor else ""):
                return found
        node = access.value if isinstance(access, Write) else access
        return self._of_node.get(node, "") or self._statements.reading(access.tensor)

    def _name(self, buffer: str) -> str:
        tensor = self._job.program.tensors.get(self._space.buffers[buffer].base or buffer)
        return tensor_name(tensor) if tensor else "a temporary"

    def _of_traffic(self) -> Iterator[tuple[Cause, float]]:
        moved: dict[str, float] = defaultdict(float)
        for buffer in self._timed.zeroed:
            moved[buffer.name] += self._timed.bytes_of(buffer)
        for flow in (flow for kernel in self._timed.kernels for flow in kernel.flows):
            moved[self._space.buffers[flow.tensor].base or flow.tensor] += flow.through_bus
        for name, size in moved.items():
            if (excess := size - self._needed.get(name, 0)) > 0:
                yield self._why_moved(name, size), excess / self._profile.dram_bytes_per_us

    def _why_moved(self, name: str, moved: float) -> Cause:
        program = self._job.program
        if name not in program.tensors:
            size = in_bytes(self._timed.bytes_of(self._space.buffers[name]))
            return Cause(self.statement_writing(name), f"a temporary of {size} is written and read again")
        reads = [
            (stage, read)
            for stage in self._stages
            for read in stage.reads
            if name in (read.tensor, self._space.buffers[read.tensor].base)
        ]
        what = tensor_name(program.tensors[name])
        if name in program.stores or not reads:
            if program.tensors[name].role.is_for_backward:
                return Cause(self.statement_writing(name), f"{in_bytes(moved)} are saved for backward")
            text = (
                f"{what} is zeroed, read back or written at scattered places, which moves {in_bytes(moved)}"
            )
            return Cause(self.statement_writing(name), text)
        stage, read = reads[0]
        if program.tensors[name].role is Role.SAVED:
            return Cause(self._statement_of(read), f"{in_bytes(moved)} that forward saved are read")
        if isinstance(read, Lookup) and len({stage for stage, _ in reads}) == 1:
            text = f"gathering {in_bytes(self._needed[name])} of {what} moves {in_bytes(moved)}"
            return Cause(self._statement_of(read), text)
        statement = self._waited_for(stage) or self._statement_of(read)
        return Cause(statement, "no block can hold all that a reduction needs, so it is read again")

    def _waited_for(self, stage: Stage) -> str:
        """The statement of the stage's largest reduction, or else of its first write."""
        reductions = [node for node in stage.nodes if isinstance(node, Reduce)]
        if reductions and not stage.scans:
            return self._of_node[max(reductions, key=lambda each: self._space.typical(domain_of(each)))]
        return next(map(self._statement_of, stage.writes), "")

    def _of_kernels(self) -> Iterator[tuple[Cause, float]]:
        """What each takes beyond the time of its bytes goes to the resource that it needs most."""
        for kernel in self._timed.kernels:
            cost = kernel.cost
            of_bytes = sum(flow.through_bus for flow in kernel.flows) / self._profile.dram_bytes_per_us
            limits = {
                self._short_pieces: cost.memory if cost.memory > of_bytes else 0,
                self._caches: cost.caches,
                self._arithmetic: cost.arithmetic,
                self._waiting: cost.waiting,
            }
            beyond = cost.microseconds - cost.launch - cost.grid_reductions - of_bytes
            yield max(limits, key=limits.__getitem__)(kernel), beyond
            text = "memory idles while all blocks merge their parts of a reduction"
            yield Cause(self._waited_for(kernel.counts.stage), text), cost.grid_reductions

    def _short_pieces(self, kernel: TimedKernel) -> Cause:
        text = "threads take memory in short pieces; dense arrays and multiples of 8 help"
        return Cause(self._waited_for(kernel.counts.stage), text)

    def _caches(self, kernel: TimedKernel) -> Cause:
        counts, stage = kernel.counts, kernel.counts.stage
        if counts.registers > counts.tiling.allowed_registers * REGISTER_SLACK:
            return Cause(self._waited_for(stage), "more values are live at once than the registers hold")

        def lines(access: Read | Write) -> float:
            footprint = Footprint(counts, access)
            width = footprint.access.alignment / footprint.access.buffer.dtype.size
            return counts.of_loops(footprint.access.loops) / width * footprint.of_warp(CACHE_LINE)

        atomics = [write for write in stage.writes if write.combine != "store"]
        accesses: list[Read | Write] = [*atomics] or [*stage.reads, *stage.writes]
        worst = max(accesses, key=lines)
        name = self._name(worst.tensor)
        if atomics:
            text = "values go to their positions by atomic operations, each on its own"
        elif isinstance(worst, Lookup | Write) and worst.indexed:
            text = f"{name} is {'written' if isinstance(worst, Write) else 'read'} at many computed positions"
        else:
            text = f"{name} is accessed many times, or along another axis than it lies in memory"
        return Cause(self._statement_of(worst), text)

    def _arithmetic(self, kernel: TimedKernel) -> Cause:
        counts, stage = kernel.counts, kernel.counts.stage
        work: dict[str, float] = defaultdict(float)
        for node in stage.nodes:
            if isinstance(node, Map):
                work[self._of_node[node]] += PRIMITIVES[node.function].instructions * self._space.typical(
                    node.axes
                )
            elif isinstance(node, Reduce):
                work[self._of_node[node]] += self._space.typical(domain_of(node))
        buffers = [self._space.buffers[each.tensor] for each in (*stage.reads, *stage.writes)]
        elements = max((self._space.typical(buffer.dims) for buffer in buffers), default=1)
        each = instructions(counts) * counts.blocks * counts.tiling.threads / elements
        statement = max(work, key=work.__getitem__, default=self._waited_for(stage))
        return Cause(
            statement, f"arithmetic takes longer than memory, at about {each:,.0f} instructions an element"
        )

    def _waiting(self, kernel: TimedKernel) -> Cause:
        counts, sms = kernel.counts, self._timed.target.sms
        threads = counts.blocks * counts.tiling.active_threads
        if threads < _FEW_THREADS * sms:
            text = f"only {threads:,} threads have work on {sms} SMs, and each takes its steps one by one"
        else:
            text = "threads wait for one load or reduction after another"
        return Cause(self._waited_for(counts.stage), text)
