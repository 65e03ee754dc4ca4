"""A `torch.distributed` process group as the ranks of a sharded call."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from normgen.adapters.torch import private
from normgen.binding.view import View
from normgen.caching import cached_on_owner
from normgen.errors import CallError
from normgen.ir.dtypes import DType
from normgen.runtime.definition import Definition
from normgen.runtime.groups import Group, parse_sharding

_EXCHANGED = {DType.F32: torch.float32, DType.F64: torch.float64, DType.I64: torch.int64}


class TorchGroup(Group):
    def __init__(self, group: Any) -> None:
        # Ops cache their calls for ever, which must not keep a destroyed group's threads and sockets.
        self._group = weakref.ref(group)

    def __eq__(self, other: object) -> bool:
        return type(other) is TorchGroup and self._group == other._group

    def __hash__(self) -> int:
        return hash(self._group)

    @property
    def group(self) -> Any:
        if (group := self._group()) is None:
            raise CallError("the process group of this call was destroyed; run backward before that")
        return group

    @property
    def rank(self) -> int:
        return self.group.rank()

    @property
    def size(self) -> int:
        return self.group.size()

    def refusal(self, array: Any) -> str | None:
        if not isinstance(array, torch.Tensor):
            return "a process group exchanges PyTorch tensors only; `torch.from_dlpack` makes them"
        backends = dist.get_backend_config(self.group)
        if f"{array.device.type}:" not in backends:
            return (
                f"the tensors are on {array.device}, but the process group's backends are {backends}; "
                "move them, or pass a group with a backend for that device"
            )
        return None

    def table(self, beside: torch.Tensor, columns: int, header: int) -> torch.Tensor:
        table = torch.zeros(self.size, columns, dtype=torch.int64, device=beside.device)
        table[self.rank :, 0].fill_(header)
        return table

    def window(self, table: torch.Tensor, view: View, offset: int) -> torch.Tensor:
        return table.view(_EXCHANGED[view.dtype]).as_strided(
            view.shape, view.strides, offset // view.dtype.size
        )

    def add_up(self, table: torch.Tensor) -> None:
        dist.all_reduce(table, group=self.group)


class _NamedGroup(TorchGroup):
    """Whichever has that name at the time, as for PyTorch's own collectives in a graph."""

    def __init__(self, name: str, rank: int, size: int) -> None:
        self._key, self.name = name, f"{name}, rank {rank} of {size}"

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def group(self) -> Any:
        return private.process_group(self._key)


def on_named_group(definition: Definition, axis: str, name: str) -> Definition:
    group = private.process_group(name)
    return _on_named_group(definition, axis, name, group.rank(), group.size())


@cached_on_owner
def _on_named_group(definition: Definition, axis: str, name: str, rank: int, size: int) -> Definition:
    sharding = parse_sharding(definition.op, {axis: _NamedGroup(name, rank, size)})
    assert sharding is not None
    return definition.on_shards(sharding)


def group_of(value: Any) -> Group | None:
    return TorchGroup(value) if isinstance(value, getattr(dist, "ProcessGroup", ())) else None
