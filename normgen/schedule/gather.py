"""The gather family: a block keeps the picked dim in shared memory, so random access stays on chip."""

from normgen.schedule.effects import Lookup, Write
from normgen.schedule.stage import Stage
from normgen.schedule.target import Target
from normgen.schedule.tiling import SECTOR, Knobs, Run, Spread, Tiling, lanes_along, power_of_two_above


def tile_table(stage: Stage, target: Target, knobs: Knobs) -> Tiling | None:
    if stage.inner or stage.side or not stage.order:
        return None
    space = stage.space
    scatters = [
        write for write in stage.writes if write.zeroed and space.buffers[write.tensor].dtype is space.real
    ]
    lookups = [read for read in stage.reads if isinstance(read, Lookup) and not read.counts]
    options: list[Lookup | Write] = [*scatters[:1], *lookups]
    return next(filter(None, (_tile(stage, access, target, knobs) for access in options)), None)


def _tile(stage: Stage, access: Lookup | Write, target: Target, knobs: Knobs) -> Tiling | None:
    space, innermost = stage.space, stage.order[0]
    buffer = space.buffers[access.tensor]
    if len(access.picked) != 1 or innermost not in access.positions[0].axes:
        return None  # whole vectors move together, and plain accesses are as good
    (picked,) = access.picked
    paired, length = buffer.dims - {picked}, space.dims[picked].limit
    rows = tuple(dim for dim in stage.order if dim not in paired)
    contiguous = innermost if innermost in paired else picked
    if length is None or not rows or buffer.strides[contiguous] != 1 or space.typical(rows) * 4 < length:
        return None
    # Atomics on a table's columns collide on its banks, unless neighbouring threads take neighbours.
    spread_out = isinstance(access, Write) and innermost in paired
    item, threads = buffer.dtype.size, min(knobs.get("threads", 1024 if spread_out else 512), target.threads)
    runs: list[Run] = []
    if innermost in paired:
        width = min(knobs.get("line", 2 * SECTOR) // item, power_of_two_above(space.dims[innermost].typical))
        while width * item > SECTOR and length * width * item > target.shared_per_block(2):
            width //= 2
        lanes = min(lanes_along(stage, (innermost,)), knobs.get("lanes", 1 if spread_out else 4), width)
        runs.append(Run((innermost,), Spread.GRID, width // lanes, lanes=lanes))
        threads //= runs[0].threads
    table_bytes = length * item * (runs[0].width if runs else 1)
    others = tuple(dim for dim in stage.order[1:] if dim in paired)
    blocks = space.typical(paired) // (runs[0].width if runs else 1)
    # A block reads all the rows of its table, so there must be blocks enough and work enough for each.
    if table_bytes > target.shared_per_block(1) or blocks < target.sms // 2 or space.typical(rows) < 64:
        return None
    lanes = 1 if runs else min(lanes_along(stage, rows), knobs.get("lanes", 4))
    vectors = space.typical(rows) // lanes
    threads = min(threads, power_of_two_above(vectors))
    packs = knobs.get("packs", max(1, min(4 if spread_out else 2, vectors // threads)))
    main = Run(rows, Spread.STEPS, threads, packs, lanes)
    return Tiling(
        stage, "gather", (*runs, main, *[Run(others, Spread.GRID)] * bool(others)), main, 1, tabled=access
    )
