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
            operator = f"ng::{SCANS[scan.function].cuda}"
            tile.emit(f"ng::Scanner<{c_type}, {operator}, {settings}> {self._name(scan, '_scanner')};")

    def emit(self, step: Scope) -> None:
        values, places = self._values, list(map(self._frame.flat, (self._across, self._along)))
        for scan in self._scans:
            name, element = self._name(scan), self._name(scan) + _subscripts(places, "name")
            step.emit(*map(comment, filter(None, [values.label(scan).statement])))
            step.emit(f"{values.signature.type_of(scan.kind)} {name}{_subscripts(places, 'bound')};")
            with step.inside(self._across | self._along) as body:
                term = values.of(body, scan.value, scan.kind)
                exists = values.places.exists(body, frozenset({scan.axis}), body.loops)
                padding = f"{self._name(scan, '_scanner')}.identity()"
                body.emit(f"{element} = {term if exists == 'true' else f'{exists} ? ({term}) : {padding}'};")
            step.emit(f"{self._name(scan, '_scanner')}.run(scratch, {name});")
            step.define(scan, element)


def _subscripts(places: list[Counter], part: str) -> str:
    return "".join(f"[{getattr(place, part)}]" for place in places)
