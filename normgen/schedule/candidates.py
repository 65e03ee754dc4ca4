"""The settings that the tuner tries for each family."""

from itertools import product

from normgen.schedule.tiling import Knobs, Spread, Tiling


def _grid(**choices: tuple[int, ...]) -> list[Knobs]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _occupancies(pairs: list[tuple[int, int]], settings: list[Knobs]) -> list[Knobs]:
    return [{"threads": threads, "per_sm": per_sm, **rest} for threads, per_sm in pairs for rest in settings]


def knobs_to_try(tiling: Tiling) -> list[Knobs]:
    """Variations on the default tiling of a program's largest stage."""
    across = tiling.runs[0] is not tiling.main and tiling.runs[0].spread is not Spread.WHOLE
    if tiling.family == "general":
        return _grid(threads=(128, 256, 512), packs=(1, 2, 4))
    if tiling.family == "gather":
        return _grid(
            threads=(128, 256, 512),
            packs=(1, 2, 4),
            **{"line": (32, 64, 128)} if across else {"lanes": (4, 8)},
        )
    if tiling.family == "team":
        lines = {"line": (64, 128, 256)} if across else {}
        settings = _grid(packs=(2, 4), fill=(100, 200), **lines) + _grid(packs=(4,), solo=(1,))
        return _occupancies([(256, 2), (512, 1)] + [(256, 4), (512, 2)] * (not across), settings)
    if across:
        return _grid(lanes=(2, 4, 8), packs=(3, 6, 12), line=(64, 128))
    if not tiling.spread(Spread.WALK):
        return (
            _grid(packs=(1, 2, 4, 8), registers=(40, 64), late=(0, 1))
            + _grid(packs=(2, 4), depth=(2,), per_sm=(2, 4))
            + _grid(threads=(64, 256, 512))
        )
    teams = {"team": (8, 16)} if tiling.team != 1 else {}
    return _occupancies(
        [(512, 1), (256, 1), (256, 2), (128, 3), (256, 4)],
        _grid(packs=(1, 2, 4), depth=(2, 4) if not teams else (3,), **teams),
    )
