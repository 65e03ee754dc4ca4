"""Sorts the values that need every rank into rounds, and makes the programs around each exchange."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from normgen.errors import CallError
from normgen.ir.dtypes import Kind, holder_of
from normgen.ir.graph import replace, walk
from normgen.ir.nodes import (
    NO_AXES,
    Axes,
    Cast,
    Concat,
    Gather,
    Leaf,
    Load,
    Map,
    Node,
    Placing,
    Put,
    Reduce,
    Scan,
    Scatter,
    Split,
    Top,
    unknown_kind,
)
from normgen.ir.primitives import PRIMITIVES, Typing
from normgen.ir.program import Program, Role, Tensor
from normgen.ir.segments import in_sums
from normgen.ir.sizes import SizeRules
from normgen.ir.verify import mentioned_axes, verify
from normgen.passes.save import may_drift
from normgen.passes.shard.header import AGREED, END, HEADERS, TOTAL, agreement
from normgen.passes.shard.merges import RANK, merged
from normgen.passes.shard.values import Crossing, RankValues
from normgen.passes.simplify import ungathered
from normgen.passes.state import kept_if_empty


@dataclass(frozen=True)
class Round:
    """One exchange. It has no parts and no `local` if only the shards' sizes are needed.

    Merging is a program of its own because no size of a shard enters it: every rank runs the same kernel
    on the same numbers, and gets the same bits. So the last one also computes the outputs and state that
    all ranks have in common.
    """

    local: Program | None
    parts: tuple[tuple[Tensor, Tensor], ...]  # what `local` stores, and the same of all ranks along RANK
    merge: Program | None


@dataclass(frozen=True)
class Partition:
    rounds: tuple[Round, ...]
    last: Program  # has all the stores of the original, so nothing of the caller's is written before it

    @property
    def programs(self) -> list[Program]:
        return [program for r in self.rounds for program in (r.local, r.merge) if program] + [self.last]


def partition(program: Program, axis: str, rules: SizeRules) -> Partition:
    check_shardable(program.name, walk(program.stores.values()), rules, axis)

    def mergeable(node: Node) -> Node:
        crosses = isinstance(node, Scatter) and axis in node.over
        return (
            in_sums(node)
            if isinstance(node, Scatter) and crosses and node.function in ("mean", "var")
            else node
        )

    return _Partitioner(program.rewritten(mergeable), axis).partition()


def check_shardable(name: str, nodes: Iterable[Node], rules: SizeRules, axis: str) -> None:
    if obstacle := obstacle_to_sharding(nodes, rules, axis):
        raise CallError(
            f"{name}: `{axis}` cannot be sharded, because the op {obstacle} it; "
            "shard another axis, or collect this one on each rank first"
        )


def obstacle_to_sharding(nodes: Iterable[Node], rules: SizeRules, axis: str) -> str | None:
    """What the op does with the axis that a rank could not do with its shard."""
    in_nodes = filter(None, (_obstacle(node, axis) for node in nodes))
    return next(in_nodes, "has a derived size or a sum of sizes with" if axis in rules.axes else None)


def _obstacle(node: Node, axis: str) -> str | None:
    match node:
        case Gather() if axis in node.indexed:
            return "gathers along"
        case Scatter() if axis in node.indexed:
            return "gathers, or has segments, along"
        case Put() if axis in node.indexed or axis in node.domain - node.spans:
            return "has an indexed write whose positions cross"
        case Scan() if axis == node.axis:
            return f"takes a `{node.function}` along"
        case Top() if axis in (node.axis, node.into):
            return "takes an `argmax`, `argmin` or `argtop` along"
        case Split() | Concat() if axis in node.sum.axes:
            return "takes a `split` or `concat` along"
        case _ if not isinstance(node, Leaf | Map | Cast | Reduce | Placing | Scan | Top | Split | Concat):
            raise unknown_kind(node)
    return None


class _Partitioner:
    def __init__(self, program: Program, axis: str) -> None:
        self._program, self._axis = program, axis
        self._axes = (RANK, *program.axes)
        self._tensors = {
            tensor.name: tensor for tensor in (*program.tensors.values(), TOTAL, END, HEADERS, AGREED)
        }
        stores = {name: self._guarded(name, value) for name, value in program.stores.items()}
        self._values = values = RankValues(program, axis, stores.values())
        self._stores = {
            name: values.share(value)
            if program.tensors[name].role is Role.GRADIENT and axis not in program.tensors[name].axes
            else values.whole[value]
            for name, value in stores.items()
        }
        self._compared = {
            ungathered(operand)
            for node in values.whole.values()
            if isinstance(node, Map) and PRIMITIVES[node.function].typing is Typing.COMPARE
            for operand in node.operands
        }
        self._stored_earlier: dict[Node, Node] = {}

    def _guarded(self, name: str, value: Node) -> Node:
        new = self._tensors[name]
        if new.role is not Role.STATE:
            return value
        return kept_if_empty(
            value, self._tensors.setdefault(new.owner, Tensor(new.owner, new.axes, new.dtype))
        )

    def partition(self) -> Partition:
        due = list(self._sorted())
        rounds = tuple(self._round(n, crossings, n == len(due)) for n, crossings in enumerate(due, 1))
        return Partition(rounds, self._piece(self._program.name, self._stores))

    def _sorted(self) -> Iterator[list[Crossing]]:
        """The crossings that the stores need, each in the earliest round that it can be in."""
        crossings = self._values.crossings
        needed = set(walk(self._stores.values()))
        for load in reversed(crossings):
            if load in needed:
                needed.update(walk([crossings[load].local], stop=needed.__contains__))
        ready: dict[Node, int] = {TOTAL.load(): 1, END.load(): 1}  # after so many rounds
        for load in filter(needed.__contains__, crossings):
            for node in walk([crossings[load].local], stop=ready.__contains__):
                ready.setdefault(node, max((ready.get(operand, 0) for operand in node.operands), default=0))
            ready[load] = ready[crossings[load].local] + 1
        for number in range(1, max((ready[node] for node in needed & ready.keys()), default=0) + 1):
            yield [crossing for load, crossing in crossings.items() if ready.get(load) == number]

    def _round(self, number: int, crossings: list[Crossing], is_last: bool) -> Round:
        parts: dict[Node, tuple[Tensor, Tensor]] = {}

        def exchange(local: Node) -> Node:
            if local not in parts:
                kind = local.function if isinstance(local, Reduce) else "sum" if local.axes else "scalar"
                holds = local.kind if isinstance(local, Reduce | Scatter) else Kind.REAL
                own = self._declare(f"part.{kind}", local.axes, holds)
                parts[local] = own, self._declare(f"parts.{kind}", local.axes | {RANK}, holds)
            return parts[local][1].load()

        results = {c.result.name: merged(c.local, exchange, self._program.real) for c in crossings}
        self._tensors |= {crossing.result.name: crossing.result for crossing in crossings}
        kept = {value: self._declare("kept.value", value.axes) for value in self._tied_values(crossings)}
        stored = {local: own for local, (own, _) in parts.items()} | kept
        name = f"{self._program.name}_round{number}"
        local = self._piece(name, {of.name: value for value, of in stored.items()}) if stored else None
        results |= self._take_common(results) if is_last else {}
        results |= {AGREED.name: agreement()} if number == 1 else {}
        merge = self._piece(f"{name}_merge", results) if results else None
        self._stored_earlier |= {value: tensor.load() for value, tensor in stored.items() if value.operands}
        return Round(local, tuple(parts.values()), merge)

    def _take_common(self, merged: dict[str, Node]) -> dict[str, Node]:
        """Results that lack the axis, by the tensor that the last program then copies each from."""
        formulas: dict[Node, Node] = {self._tensors[name].load(): value for name, value in merged.items()}
        common = {}
        for name, value in self._stores.items():
            role = self._tensors[name].role
            is_own = self._axis in self._tensors[name].axes or role is Role.GRADIENT or role.is_for_backward
            if value.operands and not (is_own or isinstance(value, Put)):
                tensor = self._declare("common.value", value.axes, value.kind)
                common[tensor.name] = replace([value], formulas, self._values.labels)[value]
                self._stores[name] = tensor.load()
        return common

    def _tied_values(self, crossings: Iterable[Crossing]) -> Iterator[Node]:
        """Values that are compared with their own extreme, and could round differently if computed again."""
        for crossing in crossings:
            local = crossing.local
            compared = crossing.result.load() in self._compared
            if (
                compared
                and isinstance(local, Reduce | Scatter)
                and local.value.kind is Kind.REAL
                and may_drift(local)
            ):
                yield local.value

    def _declare(self, name: str, axes: Axes, kind: Kind = Kind.REAL) -> Tensor:
        ordered = tuple(axis for axis in self._axes if axis in axes)
        dtype = holder_of(kind, self._program.real)
        tensor = Tensor(f"{name}{len(self._tensors)}", ordered, dtype, Role.EXCHANGED)
        self._tensors[tensor.name] = tensor
        return tensor

    def _piece(self, name: str, stores: dict[str, Node]) -> Program:
        program, labels = self._program, self._values.labels
        new = replace(stores.values(), self._stored_earlier, labels)
        stores = {stored: new[value] for stored, value in stores.items()}
        nodes = walk(stores.values())
        names = [node.tensor for node in nodes if isinstance(node, Load)] + list(stores)
        tensors = {name: self._tensors[name] for name in names}
        axes = NO_AXES.union(*map(mentioned_axes, nodes), *(tensor.axes for tensor in tensors.values()))
        piece = Program(
            name,
            tuple(axis for axis in self._axes if axis in axes),
            tensors,
            stores,
            program.real,
            {node: labels[node] for node in nodes if node in labels and node.operands},
            (program.model_axes | {RANK}) & axes,
            program.batch_axes & axes,
            program.is_derivative,
        )
        verify(piece)
        return piece
