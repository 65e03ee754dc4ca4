"""Names a region by what it does, which is how a profiler then shows its kernels."""

from collections.abc import Sequence

from torch.fx import Node

from normgen.torch.compiling.effects import is_view
from normgen.torch.compiling.traits import traits_of

_MOST_WORDS = 5
_COPIES = {"to", "type_as", "clone", "contiguous", "reshape", "flatten", "view", "detach", "copy"}
_COPIES |= {"empty", "empty_like", "new_empty", "slice", "select", "alias", "mT", "transpose", "permute"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "pow"}


def title_of(members: Sequence[Node]) -> str:
    """Such as `add_layer_norm`. Plain arithmetic is the first to go from a name that is too long."""
    operators = [
        name.strip("_") for node in members if not is_view(node) for name in traits_of(node).operators
    ]
    words = list(dict.fromkeys(name for name in operators if name not in _COPIES))
    kept = sorted(words, key=_ARITHMETIC.__contains__)[:_MOST_WORDS]
    return "_".join(word for word in words if word in kept) or ("copy" if operators else "views")
