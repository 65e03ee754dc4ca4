"""What a tuner may set in place of the scheduler's own choices."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Self

# A config as it is stored. The names are those of the fields, so a field is never renamed.
Knobs = Mapping[str, int]


@dataclass(frozen=True)
class Config:
    """Typed settings. A field that is None leaves the choice to the scheduler."""

    @classmethod
    def of(cls, knobs: Knobs) -> Self:
        """Passes over the knobs of other families and releases."""
        return cls(**{field.name: knobs[field.name] for field in fields(cls) if field.name in knobs})

    @property
    def knobs(self) -> Knobs:
        return {name: value for name, value in asdict(self).items() if value is not None}


def chosen(setting: int | None, default: object) -> bool:
    return bool(default if setting is None else setting)
