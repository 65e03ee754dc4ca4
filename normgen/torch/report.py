"""What was offloaded, and what was left and why."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

_NAMES_SHOWN = 3
ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "silu", "gelu", "mish"),
    *("hardswish", "hardsigmoid", "hardtanh"),
}


def summary(operators: Sequence[str]) -> str:
    """A few words for what these operators of PyTorch compute."""
    kinds = [name for name in operators if name.endswith("_norm") and not name.startswith("linalg")]
    if kinds:
        kind = kinds[0].replace("_", " ").replace("rms", "RMS")
    elif {"var", "std", "var_mean", "std_mean"} & set(operators) or {"mean", "sub"} <= set(operators):
        kind = "layer norm"
    elif {"linalg_vector_norm", "norm", "normalize", "sum"} & set(operators):
        kind = "L2 norm"
    else:
        kind = "RMS norm" if "mean" in operators else "elementwise"
    return " + ".join([kind, *(name for name in operators if name in ACTIVATIONS)])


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
