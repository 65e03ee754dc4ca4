"""The gather family: a block keeps the indexed dim in shared memory, so random access stays on chip."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product

from normgen.schedule.families.config import Config
from normgen.schedule.families.family import Family
from normgen.schedule.families.vectors import vector_width_along
from normgen.schedule.loop_ir.effects import Lookup, Write
from normgen.schedule.loop_ir.positions import is_regular
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import SECTOR, Run, Spread, Tiling, power_of_two_above
from normgen.schedule.target import Target

TABLE_THREADS = (512, 1024)  # the second where atomics on columns would collide on banks
SHORTEST_TABLE_WORK = 64  # rows for each block, below which filling its table does not pay


@dataclass(frozen=True)
class GatherConfig(Config):
    threads: int | None = None
    packs: int | None = None
    vector_width: int | None = None
    line: int | None = None  # bytes of the columns in a table


def _applies(stage: Stage) -> bool:
    return stage.is_pointwise and bool(stage.order) and not (stage.serial or stage.is_overflow_fixup)


def _tilings(stage: Stage, target: Target, config: GatherConfig) -> Iterator[Tiling]:
    """One, for the first access that a table suits."""
    space = stage.space
    scatters = [
        write
        for write in stage.writes
        if write.zeroed and write.alone and space.buffers[write.tensor].dtype is space.real
    ]
    lookups = [read for read in stage.reads if isinstance(read, Lookup) and not read.counts]
    lookups = [read for read in lookups if not all(map(is_regular, read.positions))]
    options: list[Lookup | Write] = [*scatters[:1], *lookups]
    return islice(filter(None, (_tile(stage, access, target, config) for access in options)), 1)


def _tile(stage: Stage, access: Lookup | Write, target: Target, config: GatherConfig) -> Tiling | None:
    space, innermost = stage.space, stage.order[0]
    buffer = space.buffers[access.tensor]
    if buffer.dtype.is_packed or len(access.indexed) != 1 or innermost not in access.positions[0].axes:
        return None  # whole vectors move together, and plain accesses are as good
    (indexed,) = access.indexed
    paired, length = buffer.dims - {indexed}, space.dims[indexed].limit
    rows = tuple(dim for dim in stage.order if dim not in paired)
    contiguous = innermost if innermost in paired else indexed
    if length is None or not rows or buffer.strides[contiguous] != 1 or space.typical(rows) * 4 < length:
        return None
    if access.positions[0].axes.isdisjoint(rows):
        return None  # one gather for all rows, which no table would serve twice
    # Atomics on a table's columns collide on its banks, unless neighbouring threads take neighbours.
    spread_out = isinstance(access, Write) and innermost in paired
    item, threads = buffer.dtype.size, min(config.threads or TABLE_THREADS[spread_out], target.limits.threads)
    runs: list[Run] = []
    if innermost in paired:
        width = min((config.line or 2 * SECTOR) // item, power_of_two_above(space.dims[innermost].typical))
        while width * item > SECTOR and length * width * item > target.shared_per_block(2):
            width //= 2
        vector_width = min(
            vector_width_along(stage, (innermost,)), config.vector_width or (1 if spread_out else 4), width
        )
        runs.append(Run((innermost,), Spread.GRID, width // vector_width, vector_width=vector_width))
        threads //= runs[0].threads
    table_bytes = length * item * (runs[0].width if runs else 1)
    others = tuple(dim for dim in stage.order[1:] if dim in paired)
    blocks = space.typical(paired) // (runs[0].width if runs else 1)
    # A block reads all the rows of its table, so there must be blocks enough and work enough for each.
    if (
        table_bytes > target.shared_per_block(1)
        or blocks < target.sms // 2
        or space.typical(rows) < SHORTEST_TABLE_WORK
    ):
        return None
    vector_width = 1 if runs else min(vector_width_along(stage, rows), config.vector_width or 4)
    vectors = space.typical(rows) // vector_width
    threads = min(threads, power_of_two_above(vectors))
    packs = config.packs or max(1, min(4 if spread_out else 2, vectors // threads))
    main = Run(rows, Spread.STEPS, threads, packs, vector_width)
    runs.append(main)
    if others:
        runs.append(Run(others, Spread.GRID))
    return Tiling(stage, FAMILY.name, tuple(runs), main, 1, shared_table=access)


def _candidates(tiling: Tiling) -> list[GatherConfig]:
    return [GatherConfig(*setting) for setting in product((256, 512, 1024), (2, 4), (1, 2, 4))]


FAMILY = Family("Gather", GatherConfig, _applies, _tilings, _candidates)
