"""Asks every family for its tilings of a stage."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from normgen.schedule.families import gather, general, owners, row, runs, scan, sums, team
from normgen.schedule.families.config import Config, Knobs
from normgen.schedule.families.family import Family
from normgen.schedule.loop_ir.space import MEMBER
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import Tiling
from normgen.schedule.target import Target

# Of two tilings that cost the same, the earlier family's wins.
FAMILIES: dict[str, Family[Any]] = {
    module.FAMILY.name: module.FAMILY for module in (row, team, sums, scan, owners, gather, general, runs)
}


def tilings(stage: Stage, target: Target, knobs: Knobs) -> Iterator[Tiling]:
    """Each family's usual one, and then all the others."""
    others: list[Iterator[Tiling]] = []
    for family in FAMILIES.values():
        if (
            family.scans == bool(stage.scans)
            and family.takes_members == (MEMBER in stage.domain | stage.serial)
            and family.applies(stage)
            and not (family.is_fallback and others)
        ):
            own = iter(family.tilings(stage, target, family.config.of(knobs)))
            if usual := next(own, None):
                others.append(own)
                yield usual
    yield from chain(*others)


def variations_of(tiling: Tiling) -> Sequence[Config]:
    """The configs that a tuner tries in its place."""
    return FAMILIES[tiling.family].candidates(tiling)
