"""What a tuner may set in place of the scheduler's own choices."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Self

# A config as it is stored. A knob keeps its name for ever: that of its field, or the one given here.
Knobs = Mapping[str, int]
_STORED_AS = {"vector_width": "lanes"}


@dataclass(frozen=True)
class Config:
    """Typed settings. A field that is None leaves the choice to the scheduler."""

    @classmethod
    def of(cls, knobs: Knobs) -> Self:
        """Passes over the knobs of other families and releases."""
        return cls(**{field.name: knobs.get(_STORED_AS.get(field.name, field.name)) for field in fields(cls)})

    @property
    def knobs(self) -> Knobs:
        return {
            _STORED_AS.get(name, name): value for name, value in asdict(self).items() if value is not None
        }


def chosen(setting: int | None, default: object) -> bool:
    return bool(default if setting is None else setting)
