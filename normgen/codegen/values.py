"""The C expression for each node of a stage, under the name that the spec gave it."""

from collections import Counter
from collections.abc import Callable
from functools import reduce

import numpy as np

from normgen.codegen.places import Places
from normgen.codegen.plan import BAD_INDEX, Address
from normgen.codegen.scope import UNROLLED, Loop, Scope
from normgen.codegen.text import C_TYPES, both, comment, grouped, literal, multiply
from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import Label, walk
from normgen.ir.nodes import Cast, Const, Index, Load, Map, Node, Param, Reduce, Size
from normgen.ir.primitives import PRIMITIVES, operand_kinds
from normgen.passes.simplify import choices, is_map
from normgen.schedule.effects import InRange, Lookup, Write

_LONGEST_INLINE = 80
_PRECEDENCE = {"add": 1, "sub": 1, "mul": 2, "div": 2}
_UNFUSED = {
    "add": "ng::unfused_add({0}, {1})",
    "sub": "ng::unfused_add({0}, -({1}))",
    "mul": "ng::unfused_mul({0}, {1})",
}
_QUICK = {"sigmoid": "ng::quick_sigmoid({0})", "silu": "ng::quick_silu({0})"}

Reader = Callable[[Scope, Node], str]


def _is_product(node: Node) -> bool:
    return is_map(node, "mul") and all(operand.kind is Kind.REAL for operand in node.operands)


class Values:
    def __init__(self, places: Places) -> None:
        self.places = places
        self.frame = places.frame
        stage = places.tiling.stage
        self.readers: dict[type, Reader] = {}  # for loads and reductions, which live in arrays
        self.loops: dict[Node, Loop] = {}
        self._after_statistics: set[Node] = set()  # the values that are computed from one
        for node in stage.nodes:
            saved = isinstance(node, Load) and node.tensor.startswith("saved.")
            if saved or isinstance(node, Reduce) or not self._after_statistics.isdisjoint(node.operands):
                self._after_statistics.add(node)
            # A value that waits for a reduction exists only inside a tile.
            self.loops[node] = places.loops(node.axes) | (Loop.TILE if stage.phases[node] else Loop.NONE)
        users: list[Node | Write] = [*stage.nodes, *stage.writes]
        self._uses = Counter(operand for user in users for operand in user.operands)
        self._inlined: dict[Node, int] = {}  # with the precedence of its operator

    def label(self, node: Node) -> Label:
        return self.frame.space.labels.get(node, Label())

    def is_assigned(self, node: Node) -> bool:
        """Whether the node is the very value that its statement assigns."""
        label = self.label(node)
        return bool(label.name) and label.statement.partition("=")[0].strip() == label.name

    def of(self, scope: Scope, node: Node, kind: Kind | None = None) -> str:
        """The node as `kind`, after defining whatever it needs."""
        if kind is not None and kind is not node.kind:
            if isinstance(node, Const):
                return literal(node.value, kind, self.frame.space.real)
            return f"{self.frame.type_of(kind)}({self.of(scope, node)})"

        def is_known(node: Node) -> bool:
            computed = isinstance(node, Map | Cast | InRange)
            return not computed or scope.find(node) is not None or self._is_per_lane(scope, node)

        if is_known(node):
            return scope.find(node) or self._leaf(scope, node)
        for needed in walk([node], stop=lambda node: is_known(node) or self._regrouped(node) is not node):
            if not is_known(needed):
                scope.once(needed, self.loops[needed], lambda home, n=needed: self._define(home, n))  # type: ignore[misc]
        return self.of(scope, node)

    def _is_per_lane(self, scope: Scope, node: Node) -> bool:
        """Whether each lane has one value for all packs and steps, as a column's statistic does."""
        sweeping = Loop.PACK | Loop.STEP
        return (
            Loop.LANE in self.loops[node] and bool(scope.loops & sweeping) and not self.loops[node] & sweeping
        )

    def _per_lane(self, scope: Scope, node: Node) -> str:
        name = self.frame.name(("per lane", node), f"{self.label(node).name or 'factor'}_by_lane")
        scope.emit(f"{self.frame.type_of(node.kind)} {name}[LANES];")
        with scope.inside(Loop.LANE) as body:
            body.emit(f"{name}[j] = {self.of(body, node)};")
        return f"{name}[j]"

    def fits(self, node: Node, dtype: DType) -> bool:
        """Whether the node only ever picks among values of an integer dtype, so needs no saturation."""
        return dtype.kind is Kind.INT and all(self._is_of(choice, dtype) for choice in choices(node))

    def _is_of(self, node: Node, dtype: DType) -> bool:
        if isinstance(node, Const):
            limits = np.iinfo(dtype.numpy)
            return node.kind is Kind.INT and limits.min <= node.value <= limits.max
        return isinstance(node, Load | Lookup) and self.frame.space.buffers[node.tensor].dtype is dtype

    def _leaf(self, scope: Scope, node: Node) -> str:
        frame = self.frame
        match node:
            case Map() | Cast() | InRange():
                outside = self.loops[node] & ~Loop.LANE
                return scope.once(("per lane", node), outside, lambda home: self._per_lane(home, node))
            case Const():
                return literal(node.value, node.kind, frame.space.real)
            case Param():
                return frame.keyword(node.name, node.kind)
            case Size():
                sizes = [frame.size(dim) for dim in frame.space.ordered(node.of)] or ["1"]
                return grouped(reduce(multiply, sizes[1:], f"ng::i64({sizes[0]})"))
            case Index():
                return f"ng::i64({self.places.coordinate(scope, node.axis, lane=True)})"
        assert isinstance(node, Load | Lookup | Reduce)
        return self.readers[type(node)](scope, node)

    def _define(self, scope: Scope, node: Node) -> str:
        text, label = self._expression(scope, node), self.label(node)
        reports = isinstance(node, InRange) and node.reported is not Const(False)  # so no `?:` may skip it
        if not (label.name or reports) and self._uses[node] <= 1 and len(text) <= _LONGEST_INLINE:
            self._inlined[node] = _PRECEDENCE.get(node.function, 0) if isinstance(node, Map) else 0
            return text
        name = self.frame.name(node, label.name or ("valid" if isinstance(node, InRange) else "t"))
        quote = f"  {comment(label.statement)}" if self.is_assigned(node) else ""
        scope.emit(f"const {self.frame.type_of(node.kind)} {name} = {text};{quote}")
        return name

    def _expression(self, scope: Scope, node: Node) -> str:
        frame = self.frame
        if isinstance(node, Cast):
            assert isinstance(node.to, DType)
            text = f"ng::round_to<{C_TYPES[node.to]}>({self.of(scope, node.value)})"
            return self.as_computed(text, node.to)
        if isinstance(node, InRange):
            index, size = self.of(scope, node.index, Kind.INT), self.of(scope, node.size)
            if node.reported is Const(False):
                return f"ng::in_range({index}, {size})"
            reported = both(
                grouped(self.of(scope, node.reported)), self.places.exists(scope, node.axes, True)
            )
            record = frame.argument("ng::i64*", "bad_index", Address(BAD_INDEX))
            return f"ng::check_range({index}, {size}, {reported}, {record})"
        node = self._regrouped(node)
        assert isinstance(node, Map)
        form, kinds = PRIMITIVES[node.function].cuda, operand_kinds(node.function, node.arguments)
        if node.function == "where":  # both branches may have lost their kind to a constant
            kinds = (Kind.BOOL, node.kind, node.kind)
        texts = [self.of(scope, operand, kind) for operand, kind in zip(node.arguments, kinds, strict=True)]
        if frame.space.strict and node.kind is Kind.REAL:
            form = _UNFUSED.get(node.function, form)
        elif node.function in _QUICK and frame.space.real is DType.F32 and node in self._after_statistics:
            form = _QUICK[node.function]
        elif node.function == "div" and self._shares_divisor(node):
            texts[1] = f"ng::Divisor({texts[1]})"
        if not (form.startswith("ng::") and form.count("(") == 1 and form.count("{") == len(texts)):
            own = _PRECEDENCE.get(node.function)
            for place, operand in enumerate(node.arguments):
                binds = own is not None and self._inlined.get(operand, 0) >= own + place
                texts[place] = texts[place] if binds else grouped(texts[place])
        text = form.format(*texts)
        return f"{frame.real}({text})" if node.function == "uniform" else text

    def _regrouped(self, node: Node) -> Node:
        """`(v * statistic) * w` as `v * (statistic * w)`, where only `v` changes from step to step."""
        if self.frame.space.strict or not (_is_product(node) and _is_product(node.operands[0])):
            return node
        (varying, statistic), weight = node.operands[0].operands, node.operands[1]
        fixed = Loop.STEP not in self.loops[statistic] | self.loops[weight]
        if not (fixed and Loop.STEP in self.loops[varying] and statistic in self._after_statistics):
            return node
        factor = Map("mul", (statistic, weight), Kind.REAL)
        self.loops[factor] = self.loops[statistic] | self.loops[weight]
        return Map("mul", (varying, factor), Kind.REAL)

    def _shares_divisor(self, node: Map) -> bool:
        """Whether a thread divides many reals by one computed value, so that a reciprocal pays."""
        dividend, divisor = node.arguments
        repeated = (self.loops[node] & ~self.loops[divisor]) & UNROLLED
        return bool(repeated) and dividend.kind is Kind.REAL and bool(divisor.axes)

    def as_computed(self, text: str, stored: DType) -> str:
        """A widened element of that dtype, in the type that the kernel computes its kind in."""
        widened = DType.F64 if stored is DType.F64 else DType.F32
        return (
            f"{self.frame.real}({text})"
            if stored.kind is Kind.REAL and widened is not self.frame.space.real
            else text
        )
