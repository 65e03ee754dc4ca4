"""Scans: each step's terms go into an array, which a `Scanner` turns into their running results."""

from normgen.codegen.naming import name_for
from normgen.codegen.scope import Counter, Scope
from normgen.codegen.text import comment
from normgen.codegen.values import Values
from normgen.ir.nodes import Scan
from normgen.ir.scans import SCANS
from normgen.schedule.loop_ir.nest import ROLLED, iterations


class Scans:
    """Emits the scans of a stage."""

    def __init__(self, values: Values) -> None:
        self._values, self._frame, self._tiling = values, values.frame, values.frame.tiling
        is_scan = self._tiling.stage.scans
        self._scans = [node for node in self._tiling.stage.nodes if is_scan and isinstance(node, Scan)]
        self._along = values.nest.of(frozenset(self._tiling.main.dims)) - ROLLED
        self._across = values.nest.all_vector_loops - self._along

    def _name(self, scan: Scan, suffix: str = "") -> str:
        return self._values.signature.name((scan, suffix), name_for(scan, self._frame.space.labels) + suffix)

    def declare(self, tile: Scope) -> None:
        tiling, columns = self._tiling, iterations(self._across)
        if self._scans:
            size = tiling.scratch_limit
            self._frame.reserve_shared(f"char* const scratch = shared.take({size});", size)
        for scan in self._scans:
            shape = [columns, "THREADS", tiling.thread_stride(tiling.main), tiling.main.threads]
            settings = f"{', '.join(map(str, shape))}, {str(scan.from_the_end).lower()}"
            c_type = self._values.signature.type_of(scan.kind)
            scanner = (
                f"Recurrence<{c_type}"
                if scan.factor
                else f"Scanner<{c_type}, ng::{SCANS[scan.function].cuda}"
            )
            tile.emit(f"ng::{scanner}, {settings}> {self._name(scan, '_scanner')};")

    def emit(self, step: Scope) -> None:
        values, places = self._values, list(map(self._frame.flat, (self._across, self._along)))
        for scan in self._scans:
            arrays = [self._name(scan, suffix) for suffix in ("", "_factors")[: len(scan.operands)]]
            scanner, c_type = self._name(scan, "_scanner"), values.signature.type_of(scan.kind)
            step.emit(*map(comment, filter(None, [values.label(scan).statement])))
            step.emit(*(f"{c_type} {array}{_subscripts(places, 'bound')};" for array in arrays))
            with step.inside(self._across | self._along) as body:
                for array, operand, padding in zip(
                    arrays, scan.operands, (f"{scanner}.identity()", 1), strict=False
                ):
                    term = values.of(body, operand, scan.kind)
                    exists = values.places.exists(body, frozenset({scan.axis}), body.loops)
                    term = term if exists == "true" else f"{exists} ? ({term}) : {padding}"
                    body.emit(f"{array}{_subscripts(places, 'name')} = {term};")
            step.emit(f"{scanner}.run(scratch, {', '.join(arrays)});")
            step.define(scan, arrays[0] + _subscripts(places, "name"))


def _subscripts(places: list[Counter], part: str) -> str:
    return "".join(f"[{getattr(place, part)}]" for place in places)
