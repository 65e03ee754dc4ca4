"""What was offloaded, and what was left and why."""

from collections import defaultdict
from dataclasses import dataclass, field

_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Report:
    """Both mappings are by the name of a module or graph node: what it computes, or why it was left."""

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"normgen swapped {len(self.swapped)} and left {len(self.left)}"]
        for verb, entries in (("swapped", self.swapped), ("left", self.left)):
            groups = defaultdict(list)
            for name, description in entries.items():
                groups[description].append(name or "(the model itself)")
            for description, names in groups.items():
                more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
                lines.append(f"  {verb} {len(names)} x {description}")
                lines.append(f"    {', '.join(names[:_NAMES_SHOWN])}{more}")
        return "\n".join(lines)

    __repr__ = __str__
