"""The settings that the tuner tries for each family."""

from itertools import product

from normgen.schedule.tiling import Knobs, Spread, Tiling


def _grid(**choices: tuple[int, ...]) -> list[Knobs]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _at(occupancies: list[tuple[int, int]], settings: list[Knobs]) -> list[Knobs]:
    return [
        {"threads": threads, "per_sm": count, **rest} for threads, count in occupancies for rest in settings
    ]


def knobs_to_try(tiling: Tiling) -> list[Knobs]:
    """Variations on the default tiling of a program's largest stage."""
    # Whether neighbours in memory belong to different slabs or table columns.
    across = tiling.runs[0] is not tiling.main and tiling.runs[0].spread is not Spread.WHOLE
    if tiling.family == "general":
        return _grid(threads=(128, 256, 512), packs=(1, 2, 4)) + _grid(sliced=(0, 1), line=(512, 2048))
    if tiling.family == "gather":
        return _grid(threads=(256, 512, 1024), packs=(2, 4), lanes=(1, 2, 4))
    if tiling.family == "team":
        return [*(_team_columns() if across else _team_rows()), {"stagger": 0}]
    if across:
        return _grid(lanes=(2, 4, 8), packs=(6, 12), line=(64, 128), depth=(0, 2))
    if not tiling.spread(Spread.WALK):
        shares = _grid(packs=(1, 2, 4, 8), registers=(40, 64, 96))
        return shares + _grid(threads=(64, 256), team_family=(0, 1))
    if tiling.clustered:
        return _grid(cluster=(1, 2, 4, 8), threads=(256, 512), packs=(2, 4), depth=(1, 2))
    teams = {} if tiling.team == 1 else {"team": (4, 8, 16)}
    return _at([(128, 1), (128, 2), (256, 1), (256, 2)], _grid(packs=(2, 4), depth=(1, 2, 3), **teams))


def _team_rows() -> list[Knobs]:
    settings = _grid(packs=(2, 4), fill=(100, 200)) + _grid(packs=(2,), solo=(1,), stay=(0, 1))
    return _at([(256, 4), (512, 1), (512, 2), (1024, 1)], settings)


def _team_columns() -> list[Knobs]:
    shapes = {"line": (128, 256, 512, 1024), "fill": (100, 200), "pinned": (0, 1)}
    short_vectors = _at([(512, 2)], _grid(lanes=(4,), packs=(4,), **shapes))
    return _at([(256, 2), (512, 1)], _grid(**shapes)) + short_vectors
