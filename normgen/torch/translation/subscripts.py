"""`tensor[key]` as ATen operators. PyTorch's own skips a slice that spans the example."""

from typing import Any

import torch
from torch import Tensor

from normgen.torch.translation.refusal import Untranslatable

aten = torch.ops.aten


def subscript(tensor: Tensor, key: Any) -> Tensor:
    items = list(key) if isinstance(key, tuple) else [key]
    skipped = tensor.dim() - sum(item is not None and item is not Ellipsis for item in items)
    place, picks = 0, {}
    for item in items:
        if item is Ellipsis:
            place += skipped
        elif item is None:
            tensor, place = tensor.unsqueeze(place), place + 1
        elif isinstance(item, slice):
            if any(bound is not None for bound in (item.start, item.stop, item.step)):
                step = 1 if item.step is None else item.step
                tensor = aten.slice.Tensor(tensor, place, item.start, item.stop, step)
            place += 1
        elif isinstance(item, Tensor):
            picks[place], place = item, place + 1
        elif isinstance(item, int | torch.SymInt) and not isinstance(item, bool):
            tensor = aten.select.int(tensor, place, item)
        else:
            raise Untranslatable(f"it indexes with a {type(item).__name__}")
    return aten.index.Tensor(tensor, [picks.get(at) for at in range(max(picks) + 1)]) if picks else tensor
