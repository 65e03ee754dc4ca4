"""The configs that the tuner tries for each family."""

from itertools import product

from normgen.schedule.config import (
    Config,
    GeneralConfig,
    RowConfig,
    SearchConfig,
    TableConfig,
    TeamConfig,
    WalkConfig,
)
from normgen.schedule.tiling import Family, Spread, Tiling

_OTHER_PLANS = [*(SearchConfig(rank=rank) for rank in (1, 2, 3)), SearchConfig(plain=1)]


def configs_to_try(tiling: Tiling) -> list[Config]:
    """The next cheapest plans, and variations on the default tiling of a program's largest stage."""
    # Whether neighbours in memory belong to different slabs or table columns.
    across = tiling.runs[0] is not tiling.main and tiling.runs[0].spread is not Spread.WHOLE
    match tiling.family:
        case Family.GENERAL:
            own = _general()
        case Family.TABLE:
            own = _table()
        case Family.SCAN | Family.RUNS:
            own = _walks(tiling.family is Family.RUNS)
        case Family.TEAM:
            own = [*(_team_columns() if across else _team_rows()), TeamConfig(stagger=0)]
        case Family.ROW if across:
            own = _row_columns()
        case Family.ROW | Family.SUMS:
            own = _rows(tiling)
    return [*own, *_OTHER_PLANS]


def _general() -> list[Config]:
    shares = [GeneralConfig(threads, packs) for threads, packs in product((128, 256, 512), (1, 2, 4))]
    return [
        *shares,
        *(GeneralConfig(sliced=sliced, line=line) for sliced, line in product((0, 1), (512, 2048))),
    ]


def _walks(has_steps: bool) -> list[Config]:
    settings = (
        product((128,), (1, 2, 4), (None,), (4, 8, 16, 32))
        if has_steps
        else product((128, 512), (2, 4, 8), (2, 4), (None,))
    )
    return [WalkConfig(*setting) for setting in settings]


def _table() -> list[Config]:
    return [TableConfig(*setting) for setting in product((256, 512, 1024), (2, 4), (1, 2, 4))]


def _row_columns() -> list[Config]:
    settings = product((2, 4, 8), (6, 12), (64, 128), (0, 2))
    return [
        RowConfig(lanes=lanes, packs=packs, line=line, depth=depth) for lanes, packs, line, depth in settings
    ]


def _rows(tiling: Tiling) -> list[Config]:
    if not tiling.spread(Spread.PERSISTENT):
        shares = [
            RowConfig(packs=packs, registers=most) for packs, most in product((1, 2, 4, 8), (40, 64, 96))
        ]
        return [*shares, RowConfig(threads=64), RowConfig(threads=256), SearchConfig(team_family=1)]
    if tiling.clustered:
        return [
            RowConfig(cluster=cluster, threads=threads, packs=packs, depth=depth)
            for cluster, threads, packs, depth in product((1, 2, 4, 8), (256, 512), (2, 4), (1, 2))
        ]
    teams = (None,) if tiling.team == 1 else (4, 8, 16)
    return [
        RowConfig(threads=threads, per_sm=per_sm, packs=packs, depth=depth, team=team)
        for threads, per_sm, packs, depth, team in product((128, 256), (1, 2), (2, 4), (1, 2, 3), teams)
    ]


def _team_rows() -> list[Config]:
    configs: list[Config] = []
    for threads, per_sm in (256, 4), (512, 1), (512, 2), (1024, 1):
        configs += [
            TeamConfig(threads, packs, per_sm=per_sm, fill=fill)
            for packs, fill in product((2, 4), (100, 200))
        ]
        configs += [TeamConfig(threads, 2, per_sm=per_sm, solo=1, stay=stay) for stay in (0, 1)]
    return configs


def _team_columns() -> list[Config]:
    return [
        TeamConfig(threads, packs, lanes, line, per_sm, fill, pinned)
        for threads, per_sm, lanes, packs in ((256, 2, None, None), (512, 1, None, None), (512, 2, 4, 4))
        for line, fill, pinned in product((128, 256, 512, 1024), (100, 200), (0, 1))
    ]
