"""What an op's body can see: its values, its axes and the tensors that those lie in."""

from normgen.diagnostics import Code, Mistake, Span, listing, suggestion
from normgen.frontend import syntax
from normgen.frontend.limits import MAX_AXES, MAX_TOKEN_LENGTH
from normgen.frontend.signature import DeclaredSignature
from normgen.frontend.spellings import CONSTANTS
from normgen.ir.nodes import Axes, AxisSum, Const, Factors, Node, Param, Size
from normgen.ir.op import Input, is_group, shape_axes


class AlreadyReported(Exception):
    """A value cannot be built because of a mistake that is reported already."""


class SymbolTable:
    """The value of each name at one point in an op's body."""

    def __init__(self, op: syntax.Op, signature: DeclaredSignature) -> None:
        self.signature = signature
        self.values: dict[str, Node] = {name: tensor.load() for name, tensor in signature.inputs.items()}
        for name, parameter in signature.parameters.items():
            is_size = name in signature.axes
            self.values[name] = Size(frozenset({name})) if is_size else Param(name, parameter.kind)
        self.values |= {name.text: Size(frozenset({name.text})) for name in signature.defaults}
        # Names whose definition has a mistake. Reading one is no further mistake.
        self.faulty = ({entry.name.text for entry in op.header.entries} | op.unparsed) - self.values.keys()
        self._assigned = {name.text for line in op.statements if not line.is_update for name in line.targets}
        shapes = [tensor.shape for tensor in signature.inputs.values()]
        shapes += [output.shape for output in signature.outputs.values() if output.shape is not None]
        self._holders = dict.fromkeys(shape_axes(shape) for shape in shapes)
        self._joined: dict[Factors, str] = {}
        self._orders: dict[Axes, tuple[str, ...]] = {}

    def value(self, name: syntax.Name) -> Node:
        if name.text in self.values:
            return self.values[name.text]
        if name.text in self.faulty:
            raise AlreadyReported
        if name.text in CONSTANTS and name.text not in (*self._assigned, *self.signature.axes):
            return Const(CONSTANTS[name.text])
        if len(name.factors) > 1:
            fix = "put an operator between values; only a function that takes an axis takes factors"
            raise Mistake(Code.SYNTAX, f"`{name.text}` is factors of an axis, not a value", name.span, fix)
        self.faulty.add(name.text)
        if name.text in self._assigned:
            message, fix = f"`{name.text}` is read before it is assigned", "assign it on an earlier line"
        elif name.text in self.signature.axes or is_group(name.text):
            message = f"`{name.text}` is an axis, not a value"
            fix = f"its length is `size({name.text})`; only reductions, `size` and `index` take axes"
        else:
            message = f"unknown name `{name.text}`"
            fix = suggestion(name.text, self.values, "assign it first, or add it to the signature")
        raise Mistake(Code.UNKNOWN_NAME, message, name.span, fix)

    def input(self, name: syntax.Name, code: Code, rule: str) -> Input:
        if name.text in self.faulty and name.text not in self.signature.inputs:
            raise AlreadyReported
        return self.signature.input_named(name, code, rule)

    def axis(self, name: syntax.Name) -> str:
        axes = self.signature.axes
        if name.text not in axes:
            note = (
                f"the axes of this op are {listing(axes)}"
                if len(axes) != 1
                else f"this op has only `{axes[0]}`"
            )
            fix = suggestion(name.text, axes, "use an axis that the signature names")
            if name.text in self.signature.parameters:
                fix = declaring(name.text)
            raise Mistake(Code.UNKNOWN_AXIS, f"unknown axis `{name.text}`", name.span, fix, note)
        return name.text

    def axis_of(self, value: Node, name: syntax.Name, action: str) -> str:
        """An axis that `value` has."""
        if self.axis(name) not in value.axes:
            raise Mistake(
                Code.MISSING_AXIS,
                f"cannot {action} `{name.text}`, which this value lacks",
                name.span,
                f"name one of its axes; it is the same all along `{name.text}`",
                f"the value has {self.describe(value.axes)}",
            )
        return name.text

    def joined(self, names: Factors, span: Span) -> AxisSum:
        """Makes up an axis that goes through the factors, for a function that needs a single one."""
        signature = self.signature
        if names not in self._joined:
            if len(signature.axes) == MAX_AXES:
                message = f"with one for these factors, this op is over the limit of {MAX_AXES} axes"
                raise Mistake(Code.LIMIT, message, span, "split it into smaller ops")
            axis = "_".join(names)[: MAX_TOKEN_LENGTH // 2]
            while axis in (*signature.axes, *self.values, *self._assigned):
                axis += "_"
            self._joined[names] = axis
            signature.axes += (axis,)
            signature.sizes.derived[axis] = Size(frozenset(names))
        return AxisSum(names, ((self._joined[names],),))

    def add_placed(self, source: Axes, replaced: dict[str, Axes]) -> None:
        """A result that has other axes in place of some of its source's."""
        kept = source.difference(replaced)
        axes = (
            self.order(replaced[axis] - kept) if axis in replaced else [axis] for axis in self.order(source)
        )
        self._holders[tuple(dict.fromkeys(axis for some in axes for axis in some))] = None

    def add_replaced(self, result: Axes, old: Factors, new: Factors) -> None:
        """A result that has the axes `new` where its source has `old`."""
        source = self.order(result.difference(new).union(old))
        axes = [axis for each in source for axis in (new if each in old else [each])]
        self._holders[tuple(dict.fromkeys([*axes, *new]))] = None

    def is_held(self, axes: Axes) -> bool:
        """Whether a tensor, or the result of a gather, has them all."""
        if axes not in self._orders:
            holder = next((holder for holder in self._holders if axes.issubset(holder)), None)
            if holder is None:
                return False
            self._orders[axes] = tuple(axis for axis in holder if axis in axes)
        return True

    def order(self, axes: Axes) -> tuple[str, ...]:
        """As the first tensor that holds them all has them, or else as the signature does."""
        return self._orders[axes] if self.is_held(axes) else self.signature.in_order(axes)

    def describe(self, axes: Axes) -> str:
        if not axes:
            return "no axes"
        return f"the {'axis' if len(axes) == 1 else 'axes'} {listing(self.signature.in_order(axes))}"


def declaring(parameter: str) -> str:
    return f"to make the parameter an axis, declare it as `{parameter}: axis`"
