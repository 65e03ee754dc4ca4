"""Where a block is: in its team, among the workers, and in the chunks of each run."""

from normgen.codegen.frame import Frame, run_word
from normgen.codegen.scope import Scope
from normgen.codegen.text import add, multiply
from normgen.ir.nodes import Reduce
from normgen.schedule.int_expr import ceil_div
from normgen.schedule.loop_ir.nest import NO_LOOPS, Loops
from normgen.schedule.loop_ir.space import MEMBER
from normgen.schedule.loop_ir.tiling import Run, Spread


class Blocks:
    """C expressions for a block's rank, worker and chunks."""

    def __init__(self, frame: Frame, block: str) -> None:
        """`block` is the C for its number among those of the stage."""
        self.frame, self.tiling, self.signature, self.block = frame, frame.tiling, frame.signature, block

    def define(self, scope: Scope, key: tuple, hint: str, needs: Loops, text: str) -> str:
        """A name for a position, unless it is one already. The block's number is not: it is unsigned,
        so its product with a negative stride would wrap.
        """
        if text.isdigit() or (text.isidentifier() and text != self.block):
            return text

        def make(home: Scope) -> str:
            name = self.signature.name(key, hint)
            home.emit(f"const {self.signature.index} {name} = {text};")
            return name

        return scope.once(key, needs, make)

    @property
    def team_size(self) -> str:
        return self.signature.number(self.tiling.team, "team_size")

    @property
    def workers(self) -> str:
        return self.signature.number(self.tiling.workers, "workers")

    @property
    def all_tiles(self) -> str:
        return self.signature.number(self.tiling.count(Spread.PERSISTENT), "tiles")

    @property
    def tiles(self) -> str:
        """The end of the block's loop over them."""
        return "job.end_tile" if self.tiling.synchronizes_grid else self.all_tiles

    @property
    def all_steps(self) -> str:
        """Of one rank in one tile."""
        if MEMBER in self.tiling.main.dims:
            return self.signature.name("steps of a segment", "steps")
        steps = ceil_div(self.tiling.count(Spread.STEPS), self.tiling.team)
        return self.signature.number(steps if self.tiling.has_steps else 1, "steps")

    @property
    def steps(self) -> str:
        return "job.steps" if self.tiling.synchronizes_grid else self.all_steps

    @property
    def turn(self) -> str:
        (run,) = self.tiling.spread(Spread.TURNS)
        return self.signature.name(("turn", run), run_word(run.dims) + "_turn" * (run.packs > 1))

    def _team_number(self) -> str:
        return self.block if self.tiling.team == 1 else f"{self.block} / {self.team_size}"

    def rank(self, scope: Scope) -> str:
        if self.tiling.synchronizes_grid:
            text = "job.rank"
        else:
            text = "0" if self.tiling.team == 1 else f"{self.block} % {self.team_size}"
        return self.define(scope, ("rank",), "rank", NO_LOOPS, text)

    def worker(self, scope: Scope) -> str:
        text = self._team_number() + (f" % {self.workers}" if self.tiling.spread(Spread.GRID) else "")
        return self.define(scope, ("worker",), "worker", NO_LOOPS, "0" if self.tiling.workers == 1 else text)

    def first_tile(self, scope: Scope) -> str:
        if self.tiling.synchronizes_grid and self.tiling.workers != self.tiling.count(Spread.PERSISTENT):
            return self.define(scope, ("first tile",), "first_tile", NO_LOOPS, "job.first_tile")
        return self.worker(scope)

    def first_step(self, scope: Scope) -> str:
        if self.tiling.synchronizes_grid:
            return self.define(scope, ("first step",), "first_step", NO_LOOPS, "job.first_step")
        return multiply(self.rank(scope), self.steps)

    def chunk(self, scope: Scope, run: Run) -> str:
        match run.spread:
            case Spread.WHOLE:
                return "0"
            case Spread.TEAM:
                return self.rank(scope)
            case Spread.STEPS if run.from_the_end:
                return f"{self.steps} - 1 - step"
            case Spread.STEPS:
                apart = self.team_size if self.tiling.synchronizes_grid else "1"
                return add(self.first_step(scope), multiply("step", apart))
            case Spread.TURNS:
                return self.turn
            case Spread.PERSISTENT:
                return self._digit("tile", run, self.tiling.spread(Spread.PERSISTENT))
            case Spread.GRID:
                text = self._team_number() + ("" if self.tiling.workers == 1 else f" / {self.workers}")
                peers = self.tiling.spread(Spread.GRID)
                text = text if self.signature.index == "int" else f"ng::i64({text})"
                return self._digit(text, run, peers[::-1] if self.tiling.sliced else peers)

    def _digit(self, number: str, run: Run, peers: list[Run]) -> str:
        if self.tiling.chunks(run) == 1 and run is not peers[-1]:
            return "0"
        for peer in peers[: peers.index(run)]:
            number += "" if self.tiling.chunks(peer) == 1 else f" / {self.chunks(peer)}"
        return number if run is peers[-1] else f"{number} % {self.chunks(run)}"

    def chunks(self, run: Run) -> str:
        return self.signature.number(self.tiling.chunks(run), f"{run_word(run.dims)}_chunks")

    def share(self, scope: Scope, run: Run) -> str:
        """Which part of the run this block works on."""
        return self.rank(scope) if run.spread is Spread.STEPS else self.chunk(scope, run)

    def start(self, scope: Scope, run: Run) -> str:
        """0 in exactly one of the blocks that share the run."""
        is_divided = run.spread is Spread.STEPS and self.tiling.synchronizes_grid
        return self.first_step(scope) if is_divided else self.share(scope, run)

    def part(self, scope: Scope, reduce: Reduce) -> str:
        """Which of a partial reduction's partial results is this block's."""
        text = "0"
        for run, count in self.tiling.partial_runs(reduce):
            digit = self.worker(scope) if run is None else self.share(scope, run)
            text = add(multiply(text, self.signature.number(count, "count")), digit)
        return text
