"""Scans. Each has a kernel whose blocks go along its dim, and may finish an output there too."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial, reduce

from normgen.ir.dtypes import holder_of
from normgen.ir.graph import Label, rewrite, walk
from normgen.ir.graph import replace as substitute
from normgen.ir.nodes import Const, Index, Load, Node, Reduce, Scan
from normgen.ir.primitives import apply
from normgen.ir.scans import RESTARTED_SUM, SCANS, identity_of
from normgen.passes.simplify import constant
from normgen.schedule.int_expr import ceil_div
from normgen.schedule.loop_ir.effects import ExclusiveScan, Lookup, Write, operands_of, rewritten
from normgen.schedule.loop_ir.positions import with_one_shift
from normgen.schedule.loop_ir.stage import domain_of
from normgen.schedule.lowering.context import Lowering, LoweringOption
from normgen.schedule.lowering.gather import gather_at, in_range

LONGEST_SCAN = 1 << 16  # elements, which one block goes through in about the time of two more launches
FEWEST_SCANNED = 64  # sums side by side, which keep memory busy however long they are
SCAN_CHUNK = 4096


def lower_scan(lowering: Lowering, scan: Scan) -> Node:
    space, dim, operator = lowering.space, scan.axis, SCANS[scan.function]
    if dim not in space.dims:
        return scan.value if scan.value.kind is scan.kind else apply("add", scan.value, 0)
    if space.size(scan.axes) == 0:
        return constant(0, scan.kind)
    order = space.memory_order(scan.axes)
    if space.dims[dim].typical <= LONGEST_SCAN or space.typical(scan.axes - {dim}) >= FEWEST_SCANNED:
        return _stored(lowering, scan, order)

    # Too few blocks would have work. So chunks are scanned side by side, and then their totals.
    chunk = space.add_dim(
        "chunk", ceil_div(space.dims[dim].size, SCAN_CHUNK), space.dims[dim].typical // SCAN_CHUNK
    )
    within, place = space.add_dim("within", SCAN_CHUNK, SCAN_CHUNK), order.index(dim)
    at = apply("add", apply("mul", Index(chunk), SCAN_CHUNK), Index(within))
    exists, identity = in_range(space, at, dim), identity_of(scan)
    terms, *factors = (
        apply("where", exists, gather_at(lowering, operand, {dim: at}), padding)
        for operand, padding in zip(scan.operands, (identity, Const(1.0)), strict=False)
    )
    by_chunk = (*order[:place], within, chunk, *order[place + 1 :])
    local = [_stored(lowering, Scan(scan.function, terms, within, scan.from_the_end, *factors), by_chunk)]
    # A recurrence carries what came before a chunk through the product of the factors since.
    local += [
        _stored(lowering, Scan("cumprod", each, within, scan.from_the_end), by_chunk) for each in factors
    ]
    end = {within: Const(0 if scan.from_the_end else SCAN_CHUNK - 1)}
    totals, *factors = (gather_at(lowering, each, end) for each in local)
    of_totals = Scan(scan.function, totals, chunk, scan.from_the_end, *factors)
    own, inside = (apply(function, Index(dim), SCAN_CHUNK) for function in ("floor_div", "remainder"))
    before = apply("add", own, 1 if scan.from_the_end else -1)
    carried = gather_at(
        lowering, _stored(lowering, of_totals, space.memory_order(totals.axes)), {chunk: before}
    )
    if operator.identity != 0:  # which a load outside its buffer gives
        carried = apply("where", in_range(space, before, chunk), carried, identity)
    result, *factors = (gather_at(lowering, each, {chunk: own, within: inside}) for each in local)
    if scan.function == RESTARTED_SUM:
        return apply("add", apply("where", factors[0], carried, 0.0), result)
    return apply(operator.primitive, reduce(partial(apply, "mul_or_zero"), factors, carried), result)


def _stored(lowering: Lowering, scan: Scan, order: tuple[str, ...]) -> Load:
    space = lowering.space
    name = space.labels.get(scan, Label()).name or "running"
    buffer = space.add_temporary(
        name, holder_of(scan.kind, space.real), (dim for dim in order if dim in scan.axes)
    )
    lowering.writes.append(Write(buffer.name, scan, buffer.dims, scans=(scan.axis, scan.from_the_end)))
    return buffer.load()


def finish_in_scans(lowering: Lowering) -> None:
    """A scan that only writes of its own size read, element by element, needs no temporary."""
    writes, readers = dict(enumerate(lowering.writes)), defaultdict[str, set[int]](set)
    for place, write in writes.items():
        for tensor in _tensors_read(write.operands):
            readers[tensor].add(place)
    for place in [place for place, write in writes.items() if write.scans]:
        scan = writes[place]
        users = {at: writes[at] for at in sorted(readers[scan.tensor]) if at in writes}
        if not all(_may_finish(user, scan) for user in users.values()):
            continue
        load = lowering.space.buffers[scan.tensor].load()
        new = substitute([user.value for user in users.values()], {load: scan.value}, lowering.space.labels)
        writes |= {at: replace(user, value=new[user.value], scans=scan.scans) for at, user in users.items()}
        for tensor in _tensors_read([writes.pop(place).value]):
            readers[tensor].update(users)
    lowering.writes = list(writes.values())


def fuse_scans(lowering: Lowering) -> None:
    """Puts scans in place of the reads of their results, and lets their kernels take any other work."""
    space, writes = lowering.space, lowering.writes
    scanning, nodes = [write for write in writes if write.scans], walk(operands_of(writes))
    domains = {write.domain for write in writes if not write.scans}
    domains |= {domain_of(node) for node in nodes if isinstance(node, Reduce)}
    has_company = len(scanning) > 1 or any(d >= write.domain for write in scanning for d in domains)
    if not has_company or not lowering.options.take(LoweringOption.FUSED_SCANS):
        return
    stored = {w.tensor: w.value for w in scanning if space.buffers[w.tensor].temporary}
    scans = {name: scan for name, scan in stored.items() if isinstance(scan, Scan)}
    for read in (node for node in nodes if isinstance(node, Lookup) and node.tensor in scans):
        if not _lags(read, scans[read.tensor]):
            del scans[read.tensor]

    @cache
    def fused(node: Node) -> Node:
        if not isinstance(node, Load | Lookup) or node.tensor not in scans:
            return node
        scan = rewrite([scans[node.tensor]], fused, space.labels)[scans[node.tensor]]
        assert isinstance(scan, Scan)
        if isinstance(node, Load):
            return scan
        before = ExclusiveScan(scan.function, scan.value, scan.axis, scan.from_the_end, scan.factor)
        if SCANS[scan.function].identity == 0:  # which a read outside its buffer gives too
            return before
        return apply("where", in_range(space, node.positions[0], scan.axis), before, constant(0, scan.kind))

    kept = [replace(write, scans=None) for write in writes if write.tensor not in scans]
    lowering.writes = rewritten(kept, rewrite(operands_of(kept), fused, space.labels))


def _lags(read: Lookup, scan: Scan) -> bool:
    """Whether it reads each result one step after the scan has found it."""
    before = with_one_shift(apply("add", Index(scan.axis), 1 if scan.from_the_end else -1))
    return read.indexed == (scan.axis,) and with_one_shift(read.positions[0]) is before


def _tensors_read(roots: Iterable[Node]) -> set[str]:
    return {node.tensor for node in walk(roots) if isinstance(node, Load | Lookup)}


def _may_finish(user: Write, scan: Write) -> bool:
    if not (user.is_plain and user.domain == scan.domain and user.scans in (None, scan.scans)):
        return False
    elsewhere = [node for node in walk([user.value]) if isinstance(node, Reduce | Lookup)]
    return scan.tensor not in _tensors_read(elsewhere)
