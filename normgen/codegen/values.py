"""The C expression for each node of a stage, under the name that the spec gave it."""

from collections import Counter
from collections.abc import Callable
from functools import reduce
from math import frexp

import numpy as np

from normgen.codegen.naming import name_for
from normgen.codegen.places import Places
from normgen.codegen.plan import BAD_INDEX, Address
from normgen.codegen.scope import Scope
from normgen.codegen.text import C_TYPES, both, comment, grouped, literal, multiply
from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import Label, walk
from normgen.ir.nodes import Cast, Const, Index, Load, Map, Node, Param, Reduce, Size, is_map
from normgen.ir.notation import INFIX
from normgen.ir.primitives import PRIMITIVES, Helper, Typing, operand_kinds
from normgen.passes.simplify import choices
from normgen.schedule.loop_ir.effects import InRange, Lookup, Write
from normgen.schedule.loop_ir.nest import ROLLED, STEP, TILE, TURN, Loops
from normgen.schedule.loop_ir.positions import is_roll, span_of, spans_of

_LONGEST_INLINE = 80
_MOST_READS = 64  # of one element; each is a call, and NVRTC inlines those in quadratic time
_ARITHMETIC = INFIX["+"], INFIX["*"]  # the levels at which C and the language agree
_SLOW_IN_64_BITS = "maximum", "minimum", "clamp", "floor_div", "remainder"  # and never narrowed by NVRTC
_MAY_OVERFLOW = "add", "sub", "mul", "neg"  # which C++ leaves undefined for signed integers

Reader = Callable[[Scope, Node], str]


def _precedence(node: Node) -> int:
    """Of an arithmetic operator. Any other node has 0, and goes in brackets unless it is one term."""
    if not isinstance(node, Map) or len(node.operands) != 2:
        return 0
    level = INFIX.get(PRIMITIVES[node.function].symbol, 0)
    return level if level in _ARITHMETIC else 0


def is_computed(node: Node) -> bool:
    return isinstance(node, Map | Cast | InRange)


def _needs_both_sides(choice: Map) -> bool:
    """Whether a warp would seldom skip one. Then `?:` would only cost a branch for each element."""
    condition, *sides = choice.operands
    follows_data = any(isinstance(node, Load | Lookup | InRange) for node in walk([condition]))
    return follows_data and any(map(is_computed, sides))


class Values:
    """Emits each value of a stage once, in the outermost scope that has its operands."""

    def __init__(self, places: Places) -> None:
        self.places, self.frame, self.signature, self.nest = (
            places,
            places.frame,
            places.signature,
            places.nest,
        )
        self.space, stage = places.space, places.tiling.stage
        self.readers: dict[type, Reader] = {}  # for loads and reductions, which live in arrays
        self.reduced: set[Node] = set()  # the values that are computed from a reduction of this stage
        for node in stage.nodes:
            if isinstance(node, Reduce) or not self.reduced.isdisjoint(node.operands):
                self.reduced.add(node)
        self.dear = set(self.reduced)  # and those from a costly function, which NVRTC may not find again
        for node in stage.nodes:
            is_costly = (
                isinstance(node, Map) and node.kind is Kind.REAL and PRIMITIVES[node.function].is_costly
            )
            if (is_costly and node.axes >= stage.domain) or not self.dear.isdisjoint(node.operands):
                self.dear.add(node)
        users: list[Node | Write] = [*stage.nodes, *stage.writes]
        self._uses = Counter(operand for user in users for operand in user.operands)
        self._added = {
            o for node in stage.nodes if is_map(node, "add", "sub", "neg", "where") for o in node.operands
        }
        self._strict, self._quick = stage.strict_nodes, stage.quick_nodes
        bounded = spans_of(stage.nodes, self.space)
        self._wrapping = {
            node for node in stage.nodes if node.kind is Kind.INT and is_map(node, *_MAY_OVERFLOW)
        }.difference(bounded)
        self._inlined: dict[Node, int] = {}  # with the precedence of its operator
        self._sweeping = frozenset({STEP, TURN, self.nest.pack_loops.get(places.tiling.main, STEP)})

    def loops(self, node: Node) -> Loops:
        """A value that waits for a reduction exists only inside a tile."""
        waits = node in self.reduced or not self.reduced.isdisjoint(node.operands)
        return self.nest.of(node.axes) | {TILE} if waits else self.nest.of(node.axes)

    def product(self, left: Node, right: Node) -> Node:
        """One that the stage does not have."""
        product = Map("mul", (left, right), Kind.REAL)
        if not self.reduced.isdisjoint(product.operands):
            self.reduced.add(product)
        return product

    def label(self, node: Node) -> Label:
        return self.space.labels.get(node, Label())

    def of(self, scope: Scope, node: Node, kind: Kind | None = None) -> str:
        """The node as `kind`, after defining whatever it needs."""
        if kind is not None and kind is not node.kind:
            if isinstance(node, Const):
                return literal(node.value, kind, self.space.real)
            text = self.position(scope, node) if node.kind is Kind.INT else self.of(scope, node)
            return f"{self.signature.type_of(kind)}({text})"

        def is_known(node: Node) -> bool:
            return not is_computed(node) or scope.find(node) is not None or bool(self._hoisted(scope, node))

        if is_known(node):
            return scope.find(node) or self._leaf(scope, node)
        for needed in walk([node], stop=is_known):
            if not is_known(needed):
                scope.once(needed, self.loops(needed), lambda home, n=needed: self._define(home, n))  # type: ignore[misc]
        return self.of(scope, node)

    def is_short(self, node: Node) -> bool:
        """Whether it is an integer that fits 32 bits."""
        span = span_of(node, self.space) if node.kind is Kind.INT else None
        return span is not None and -(2**31) <= span[0] <= span[1] < 2**31

    def position(self, scope: Scope, node: Node) -> str:
        """An integer, as an `int` where it fits. The compiler then works it out in 32 bits throughout."""
        if not self.is_short(node):
            return self.of(scope, node, Kind.INT)
        return str(node.value) if isinstance(node, Const) else f"int({self.of(scope, node)})"

    def _hoisted(self, scope: Scope, node: Node) -> Loops:
        """A value's loops that lie inside a sweep which does not change it, as for a column's statistic."""
        loops = self.loops(node)
        idle = (scope.loops & self._sweeping) - loops
        inside = frozenset(loop for loop in loops if idle and loop > min(idle))
        return inside if inside.isdisjoint(ROLLED) else frozenset()

    def keep(self, scope: Scope, *nodes: Node) -> None:
        """Computes values for all of a thread's elements, into arrays that later sweeps read."""
        for loops in sorted(dict.fromkeys(self.loops(node) - scope.loops for node in nodes), key=len):
            with scope.inside(loops) as body:
                for node in nodes:
                    if self.loops(node) - scope.loops != loops or scope.find(node):
                        continue
                    name = self.signature.name(("kept", node), name_for(node, self.space.labels))
                    array = name + self.frame.subscripts(loops)
                    body.emit(f"{array} = {self._expression(body, node)};{self._quote(node)}")
                    scope.emit(f"{self.signature.type_of(node.kind)} {name}{self.frame.dimensions(loops)};")
                    scope.define(node, array)
                    self._inlined.pop(node, None)

    def fits(self, node: Node, dtype: DType) -> bool:
        """Whether the node only ever selects among values of an integer dtype, so needs no saturation."""
        return dtype.kind is Kind.INT and all(self._is_of(choice, dtype) for choice in choices(node))

    def _is_of(self, node: Node, dtype: DType) -> bool:
        if isinstance(node, Const):
            limits = np.iinfo(dtype.numpy)
            return node.kind is Kind.INT and limits.min <= node.value <= limits.max
        return isinstance(node, Load | Lookup) and self.space.buffers[node.tensor].dtype is dtype

    def _leaf(self, scope: Scope, node: Node) -> str:
        signature = self.signature
        match node:
            case Map() | Cast() | InRange():
                self.keep(scope.outermost(self.loops(node) - self._hoisted(scope, node)), node)
                return self.of(scope, node)
            case Const():
                return literal(node.value, node.kind, self.space.real)
            case Param():
                return signature.keyword(node.name, node.kind)
            case Size():
                sizes = [signature.size(dim) for dim in self.space.ordered(node.of)] or ["1"]
                return grouped(reduce(multiply, sizes[1:], f"ng::i64({sizes[0]})"))
            case Index():
                return f"ng::i64({self.places.coordinate(scope, node.axis, self.nest.all_vector_loops)})"
        assert isinstance(node, Load | Lookup | Reduce)
        text = self.readers[type(node)](scope, node)
        if self._uses[node] <= _MOST_READS or isinstance(node, Reduce):
            return text

        def define(home: Scope) -> str:
            name = signature.names.fresh(f"{node.tensor.removeprefix('saved.')}_here")
            home.emit(f"const auto {name} = {text};")
            return name

        return scope.once(("element", node), scope.loops, define)

    def _quote(self, node: Node) -> str:
        """The statement, beside the very value that it assigns or whose gradient this is."""
        label = self.label(node)
        assigned = label.statement.partition("=")[0].strip()
        quotes = label.name and assigned in (label.name, f"gradient of {label.name.removeprefix('d_')}")
        return f"  {comment(label.statement)}" if quotes else ""

    def _define(self, scope: Scope, node: Node) -> str:
        text = self._expression(scope, node)
        reports = isinstance(node, InRange) and node.reported is not Const(False)  # so no `?:` may skip it
        is_constant = all(isinstance(leaf, Const | Map) for leaf in walk([node])) if not node.axes else False
        is_used_once = self._uses[node] <= 1 and not (self.label(node).name or reports)
        if (is_used_once or is_constant) and len(text) <= _LONGEST_INLINE:
            self._inlined[node] = _precedence(node)
            return text
        name = self.signature.name(node, name_for(node, self.space.labels))
        scope.emit(f"const {self.signature.type_of(node.kind)} {name} = {text};{self._quote(node)}")
        return name

    def _expression(self, scope: Scope, node: Node) -> str:
        if isinstance(node, Cast):
            assert isinstance(node.to, DType)
            return self.as_computed(
                f"ng::round_to<{C_TYPES[node.to]}>({self.of(scope, node.value)})", node.to
            )
        if isinstance(node, InRange):
            return self._in_range(scope, node)
        assert isinstance(node, Map)
        primitive, kinds = PRIMITIVES[node.function], operand_kinds(node.function, node.arguments)
        if node.function == "where":  # both branches may have lost their kind to a constant
            kinds = (Kind.BOOL, node.kind, node.kind)
        texts = [self.of(scope, operand, kind) for operand, kind in zip(node.arguments, kinds, strict=True)]
        if primitive.typing is Typing.COMPARE and all(map(self.is_short, node.operands)):
            texts = [self.position(scope, operand) for operand in node.operands]
        if node.function in _SLOW_IN_64_BITS and all(map(self.is_short, (node, *node.operands))):
            narrow = [self.position(scope, operand) for operand in node.operands]
            name = "wrap" if is_roll(node) else f"{node.function}<int>"
            return f"ng::i64({self._call(Helper(name), *narrow)})"
        form = primitive.cuda
        could_fuse = primitive.unfused and primitive.error.pinned and node in self._added
        if node.kind is Kind.REAL and (node in self._strict or could_fuse):
            form = primitive.unfused or form
            if primitive.shared_divisor and primitive.error.pinned and node.arguments[1].axes < node.axes:
                texts[1] = self._call(primitive.shared_divisor, texts[1])
        elif primitive.shared_divisor and self._shares_divisor(node):
            texts[1] = self._call(primitive.shared_divisor, texts[1])
        elif primitive.quick and node in self._quick:
            form = primitive.quick
        if node.function == "where" and node.kind is Kind.REAL and _needs_both_sides(node):
            form = Helper("where")
        if node in self._wrapping:
            form = Helper(f"wrapping_{node.function}")
        if isinstance(form, Helper):
            return self._call(form, *texts)
        own = _precedence(node)
        for place, operand in enumerate(node.arguments):
            binds = own and self._inlined.get(operand, 0) >= own + place
            texts[place] = texts[place] if binds else grouped(texts[place])
        return form.format(*texts, real=self.signature.real)

    def _call(self, helper: Helper, *arguments: str) -> str:
        return f"ng::{helper.name.format(real=self.signature.real)}({', '.join(arguments)})"

    def _in_range(self, scope: Scope, node: InRange) -> str:
        index, size = self.of(scope, node.index, Kind.INT), self.of(scope, node.size)
        if node.reported is Const(False):
            return f"ng::in_range({self.position(scope, node.index)}, {self.position(scope, node.size)})"
        exists = self.places.exists(scope, node.axes, self.nest.all_vector_loops)
        reported = both(grouped(self.of(scope, node.reported)), exists)
        record = self.signature.argument("ng::i64*", "bad_index", Address(BAD_INDEX))
        return f"ng::check_range({index}, {size}, {reported}, {record})"

    def _shares_divisor(self, node: Map) -> bool:
        """Whether a thread divides many reals by one value, so that a reciprocal pays."""
        dividend, divisor = node.arguments
        is_power_of_two = (
            isinstance(divisor, Const) and abs(frexp(divisor.value)[0]) == 0.5
        )  # already a product
        repeated = self.loops(node) - self.loops(divisor) - ROLLED
        return bool(repeated) and dividend.kind is Kind.REAL and not is_power_of_two

    def as_computed(self, text: str, stored: DType) -> str:
        """A widened element of that dtype, in the type that the kernel computes its kind in."""
        widened = DType.F64 if stored is DType.F64 else DType.F32
        is_other = stored.kind is Kind.REAL and widened is not self.space.real
        return f"{self.signature.real}({text})" if is_other else text
