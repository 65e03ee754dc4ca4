"""Scans: each step's terms go into an array, which a `Scanner` turns into their running results."""

from normgen.codegen.naming import name_for
from normgen.codegen.scope import Counter, Scope
from normgen.codegen.text import comment
from normgen.codegen.values import Values
from normgen.ir.nodes import Scan
from normgen.ir.scans import SCANS
from normgen.schedule.loop_ir.effects import ExclusiveScan
from normgen.schedule.loop_ir.nest import ROLLED, iterations


class Scans:
    """Emits the scans of a stage."""

    def __init__(self, values: Values) -> None:
        self._values, self._frame, self._tiling = values, values.frame, values.frame.tiling
        self._along = values.nest.of(frozenset(self._tiling.main.dims)) - ROLLED
        self._declarations: list[str] = []
        if size := self._tiling.scan_scratch:
            self._frame.reserve_shared(f"char* const scan_scratch = shared.take({size});", size)

    def take_declarations(self) -> list[str]:
        """Of the scanners since the last call. Each serves one loop over the steps, and stands before it."""
        lines, self._declarations = self._declarations, []
        return lines

    def _declare(self, scan: Scan, name: str, columns: int) -> str:
        tiling, signature = self._tiling, self._values.signature
        shape = [columns, "THREADS", tiling.thread_stride(tiling.main), tiling.main.threads]
        settings = f"{', '.join(map(str, shape))}, {str(scan.from_the_end).lower()}"
        c_type, scanner = signature.type_of(scan.kind), signature.names.fresh(f"{name}_scanner")
        kind = f"{'Recurrence' if scan.factor else 'Scanner'}<{c_type}, ng::{SCANS[scan.function].cuda}"
        self._declarations.append(f"ng::{kind}, {settings}> {scanner};")
        return scanner

    def emit(self, step: Scope, scan: Scan) -> None:
        values, name = self._values, name_for(scan, self._frame.space.labels)
        across = values.nest.of(scan.axes) - ROLLED - self._along
        places = list(map(self._frame.flat, (across, self._along)))
        suffixes = ("", "_factors")[: len(scan.operands)]
        arrays = [values.signature.name((scan, suffix), name + suffix) for suffix in suffixes]
        scanner, c_type = self._declare(scan, name, iterations(across)), values.signature.type_of(scan.kind)
        step.emit(*map(comment, filter(None, [values.label(scan).statement])))
        step.emit(*(f"{c_type} {array}{_subscripts(places, 'bound')};" for array in arrays))
        with step.inside(across | self._along) as body:
            for array, operand, padding in zip(
                arrays, scan.operands, (f"{scanner}.identity()", 1), strict=False
            ):
                term = values.of(body, operand, scan.kind)
                exists = values.places.exists(body, frozenset({scan.axis}), body.loops)
                term = term if exists == "true" else f"{exists} ? ({term}) : {padding}"
                body.emit(f"{array}{_subscripts(places, 'name')} = {term};")
        run = "run<true>" if isinstance(scan, ExclusiveScan) else "run"
        step.emit(f"{scanner}.{run}(scan_scratch, {', '.join(arrays)});")
        step.define(scan, arrays[0] + _subscripts(places, "name"))


def _subscripts(places: list[Counter], part: str) -> str:
    return "".join(f"[{getattr(place, part)}]" for place in places)
