"""Which of the plans that the search finds a tuner takes."""

from dataclasses import dataclass

from normgen.schedule.families.config import Config


@dataclass(frozen=True)
class SearchConfig(Config):
    rank: int | None = None  # takes the plan that so many others cost less than
    plain: int | None = None  # takes the first stage that can be tiled each time, and its usual tiling
    branched: int | None = None  # whether there is a branch for sorted ids, where there can be one


OTHER_PLANS = [
    *(SearchConfig(rank=rank) for rank in (1, 2, 3)),
    SearchConfig(plain=1),
    SearchConfig(branched=0),
    SearchConfig(branched=1),
]
