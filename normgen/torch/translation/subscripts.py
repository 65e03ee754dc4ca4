"""`tensor[key]`, read or written, as ATen operators. PyTorch's own skips a slice that spans the example."""

from typing import Any

import torch
from torch import Tensor

from normgen.torch.translation.refusal import Untranslatable

aten = torch.ops.aten


def subscript(tensor: Tensor, key: Any) -> Tensor:
    view, indices = _view(tensor, key)
    return aten.index.Tensor(view, indices) if indices else view


def assign(tensor: Tensor, key: Any, value: Any) -> None:
    view, indices = _view(tensor, key)
    if not isinstance(value, Tensor):
        value = view.new_full((), value)
    rank = view.dim() + sum(ids.dim() - _spanned(ids) for ids in indices if ids is not None)
    while value.dim() > rank and value.shape[0] == 1:
        value = value.squeeze(0)
    if indices:
        aten.index_put_.default(view, indices, value)
    else:
        aten.copy_.default(view, value)


def _spanned(item: Any) -> int:
    """How many dimensions an item of a key takes."""
    if isinstance(item, Tensor) and item.dtype is torch.bool:
        return item.dim()
    return item is not None and item is not Ellipsis


def _view(tensor: Tensor, key: Any) -> tuple[Tensor, list[Tensor | None]]:
    """What the key's slices and numbers leave, and the tensors that pick from that."""
    items = list(key) if isinstance(key, tuple) else [key]
    skipped = tensor.dim() - sum(map(_spanned, items))
    place, indices = 0, list[Tensor | None]()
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
        elif isinstance(item, int | torch.SymInt) and not isinstance(item, bool):
            tensor = aten.select.int(tensor, place, item)
        else:
            indices += [None] * (place - sum(1 if of is None else _spanned(of) for of in indices))
            indices.append(_as_index(item))
            place += _spanned(indices[-1])
    return tensor, indices


def _as_index(item: Any) -> Tensor:
    if isinstance(item, Tensor):
        return item
    if isinstance(item, list | tuple) and item and all(type(each) is int for each in item):
        return torch.tensor(item)
    raise Untranslatable(f"the translator has no rule for such a {type(item).__name__} as an index")
