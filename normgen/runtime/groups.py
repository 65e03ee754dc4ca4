"""What `sharded=` says, and what the runtime needs of a group of ranks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir.op import Op, shape_axes
from normgen.passes.shard.partition import check_shardable
from normgen.runtime import plugins


class Group(ABC):
    """Ranks that exchange a table of i64 with a row for each. Objects for the same ranks are equal."""

    name = ""  # in graphs, if it stands for the same ranks in every run

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def refusal(self, array: Any) -> str | None:
        """Why a table cannot be exchanged where this array lives, if it cannot."""

    @abstractmethod
    def table(self, beside: Any, columns: int, header: int) -> Any:
        """Zeros, but for `header` in the first column from this rank's row down."""

    @abstractmethod
    def window(self, table: Any, view: View, offset: int) -> Any:
        """The table's memory from `offset` bytes on, as an array."""

    @abstractmethod
    def add_up(self, table: Any) -> None:
        """Makes every rank's table the sum of all of them, in order with the current stream."""


class Sharding(NamedTuple):
    axis: str
    group: Group


def parse_sharding(op: Op, sharded: Any) -> Sharding | None:
    if not isinstance(sharded, Mapping):
        raise CallError(
            f"{op.name}: `sharded` must be a dict from an axis to a process group, "
            f"not {type(sharded).__name__}; the axes are {', '.join(op.axes)}"
        )
    if not sharded:
        return None
    if len(sharded) > 1:
        raise CallError(
            f"{op.name}: `sharded` names {len(sharded)} axes, and takes one; "
            "leave out those that no reduction, `size`, `index` or `dropout` spans"
        )
    ((axis, group),) = sharded.items()
    if axis not in op.axes:
        raise CallError(f"{op.name}: `sharded` names {axis!r}, but the axes are {', '.join(op.axes)}")
    if not any(axis in shape_axes(tensor.shape) for tensor in op.inputs):
        raise CallError(f"{op.name}: `{axis}` cannot be sharded, because no input has it")
    check_shardable(op.name, (), op.sizes, axis)  # before a shard's size can break a rule of sizes
    if isinstance(group, Group):
        return Sharding(axis, group)
    for adapter in plugins.adapters_for(group.__class__):
        if hasattr(adapter, "group_of") and (found := adapter.group_of(group)):
            return Sharding(axis, found)
    raise CallError(
        f"{op.name}: the group for `{axis}` is {group!r}; pass a process group that this rank is in, "
        "such as `torch.distributed.group.WORLD` after `init_process_group`"
    )
