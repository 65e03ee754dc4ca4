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
        return _grid(threads=(128, 256, 512), packs=(1, 2, 4))
    if tiling.family == "gather":
        shapes = {"line": (32, 64, 128)} if across else {"lanes": (2, 4)}
        return _grid(threads=(256, 512, 1024), packs=(1, 2, 4), **shapes)
    if tiling.family == "team":
        return _team_columns() if across else _team_rows()
    if across:
        return _grid(lanes=(2, 4, 8), packs=(6, 12), line=(64, 128), depth=(0, 2))
    if not tiling.spread(Spread.WALK):
        once = _grid(packs=(1, 2, 4, 8), registers=(40, 64), late=(0, 1))
        return once + _grid(packs=(2, 4), depth=(2,), per_sm=(2, 4)) + _grid(threads=(64, 256, 512))
    rest = {"depth": (2, 4)} if tiling.team == 1 else {"depth": (3,), "team": (8, 16)}
    return _at([(512, 1), (256, 1), (256, 2), (128, 3), (256, 4)], _grid(packs=(1, 2, 4), **rest))


def _team_rows() -> list[Knobs]:
    settings = _grid(packs=(2, 4), fill=(100, 200)) + _grid(packs=(4,), solo=(1,))
    return _at([(256, 2), (512, 1), (256, 4), (512, 2), (1024, 1)], settings)


def _team_columns() -> list[Knobs]:
    wide = _at([(256, 2), (512, 1)], _grid(line=(64, 128, 256, 1024), fill=(100, 200)))
    short = _at(
        [(512, 2), (1024, 1), (512, 1)], _grid(lanes=(4,), packs=(4,), line=(128, 256), fill=(100, 200))
    )
    return wide + short + _at([(256, 2), (512, 1)], _grid(packs=(2, 4)))
