"""What every family of tilings answers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from normgen.schedule.families.config import Config
from normgen.schedule.loop_ir.stage import Stage
from normgen.schedule.loop_ir.tiling import Tiling
from normgen.schedule.target import Target

OwnConfig = TypeVar("OwnConfig", bound=Config)


@dataclass(frozen=True)
class Family(Generic[OwnConfig]):
    """One way to share out a stage's elements among threads and blocks."""

    name: str
    config: type[OwnConfig]
    applies: Callable[[Stage], bool]
    # All that may be fastest, the usual one first. There may be none, as where a group does not fit.
    tilings: Callable[[Stage, Target, OwnConfig], Iterable[Tiling]]
    # The configs that a tuner tries in place of this tiling's.
    candidates: Callable[[Tiling], Sequence[OwnConfig]]
    scans: bool = False  # only such a family is asked about a stage with a scan
    is_fallback: bool = False  # it is asked only if no family before it has a tiling
    takes_members: bool = False  # only such a family is asked about a stage along sorted segments
