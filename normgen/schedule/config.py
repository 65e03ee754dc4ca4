"""What a tuner may set in place of a family's own choices. None leaves the choice to the family."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Self

# A config as it is stored. The names are those of the fields, so a field is never renamed.
Knobs = Mapping[str, int]


@dataclass(frozen=True)
class Config:
    @classmethod
    def of(cls, knobs: Knobs) -> Self:
        """Passes over the knobs of other families and releases."""
        return cls(**{field.name: knobs[field.name] for field in fields(cls) if field.name in knobs})

    @property
    def knobs(self) -> Knobs:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class SearchConfig(Config):
    rank: int | None = None  # takes the plan that so many others cost less than
    plain: int | None = None  # takes the first stage that can be tiled each time, and its usual tiling
    team_family: int | None = None  # even where the row family could hold the slab


@dataclass(frozen=True)
class RowConfig(Config):
    threads: int | None = None
    packs: int | None = None
    lanes: int | None = None
    line: int | None = None  # bytes of neighbouring slabs in a tile
    depth: int | None = None  # tiles that are fetched ahead
    per_sm: int | None = None  # blocks
    registers: int | None = None  # of a thread
    team: int | None = None  # blocks
    cluster: int | None = None  # blocks


@dataclass(frozen=True)
class TeamConfig(Config):
    threads: int | None = None
    packs: int | None = None
    lanes: int | None = None
    line: int | None = None
    per_sm: int | None = None
    fill: int | None = None  # a block's share of a slab, in percent of what it holds
    pinned: int | None = None  # see `Tiling.pinned`
    solo: int | None = None  # whether a block has a slab to itself
    stay: int | None = None  # and then goes on to the next
    stagger: int | None = None  # in percent of the usual delay


@dataclass(frozen=True)
class GeneralConfig(Config):
    threads: int | None = None
    packs: int | None = None
    line: int | None = None  # bytes of a picked row in a slice
    sliced: int | None = None  # see `Tiling.sliced`


@dataclass(frozen=True)
class TableConfig(Config):
    threads: int | None = None
    packs: int | None = None
    lanes: int | None = None
    line: int | None = None  # bytes of the columns in a table


@dataclass(frozen=True)
class WalkConfig(Config):
    threads: int | None = None
    packs: int | None = None
    lanes: int | None = None
    steps: int | None = None  # of a thread along a run


def chosen(setting: int | None, default: object) -> bool:
    return bool(default if setting is None else setting)
