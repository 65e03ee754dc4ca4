"""Checks the statements of an op against its signature, and assembles the `Op`."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from normgen.diagnostics import Code, Diagnostics, Mistake, suggestion
from normgen.frontend import syntax
from normgen.frontend.expressions import Expressions
from normgen.frontend.limits import MAX_CHAIN
from normgen.frontend.orders import check_order
from normgen.frontend.scope import AlreadyReported, SymbolTable
from normgen.frontend.signature import DeclaredOutput, check_not_constant, check_signature
from normgen.frontend.types import TypedName, typed_names
from normgen.ir.graph import Label, Labels, depths, walk
from normgen.ir.nodes import Cast, Gather, Load, Map, Node, Put
from normgen.ir.op import Line, Op, Output, Shape, shape_axes, shape_text
from normgen.ir.verify import crossed_axes


def check_op(
    declaration: syntax.Op, diagnostics: Diagnostics, functions: Iterable[str], names: list[TypedName] | None
) -> Op | None:
    """The op, or None once its mistakes are reported. Either way it adds to `names`, if they are wanted."""
    earlier = len(diagnostics.mistakes)
    with diagnostics.collecting():
        body = _Body(declaration, diagnostics, functions)
        op = body.check()
        is_right = len(diagnostics.mistakes) == earlier and not declaration.unparsed
        nodes = walk(op.values) if is_right else []
        if any(isinstance(node, Gather) for node in nodes):
            op = _widen_gathered_inputs(op, nodes)
        if names is not None:
            names += typed_names(declaration, op.inputs, body.scope)
        if is_right:
            _check_chains(nodes, declaration.header.name)
            return op
    return None


class _Body:
    def __init__(self, declaration: syntax.Op, diagnostics: Diagnostics, functions: Iterable[str]) -> None:
        self._declaration = declaration
        self._diagnostics = diagnostics
        self._signature = check_signature(declaration, diagnostics)
        self.scope = SymbolTable(declaration, self._signature)
        self._expressions = Expressions(self.scope, diagnostics, functions)
        self._targets: dict[str, syntax.Name] = {}  # where each name is assigned or updated
        self._updates: dict[str, Node] = {}
        self._labels: Labels = {}

    def check(self) -> Op:
        header, statements = self._declaration.header, self._declaration.statements
        for statement in statements:
            if len(statement.targets) > 1:
                self._split(statement)
                continue
            value = self._expressions.value_of(statement.value)
            with self._diagnostics.collecting(), suppress(AlreadyReported):
                if statement.is_update:
                    value = self._update(statement, value)
                else:
                    self._assign(statement.targets[0], value)
            if value is not None:
                self._label(value, statement.targets[0], statement)
        if not (header.outputs or self._declaration.unparsed or any(line.is_update for line in statements)):
            message = f"`{header.name.text}` has no output, and writes no state"
            self._diagnostics.add(
                Mistake(Code.BAD_SIGNATURE, message, header.name.span, "add one, as in `-> y`")
            )
        outputs = []
        for declared in self._signature.outputs.values():
            with self._diagnostics.collecting(), suppress(AlreadyReported):
                outputs.append(self._output(declared))
        return Op(
            header.name.text,
            tuple(self._signature.inputs.values()),
            tuple(self._signature.parameters.values()),
            tuple(outputs),
            self._updates,
            self._labels,
            text="\n".join([f"{header.text} {{", *(f"    {line.text}" for line in statements), "}"]),
            probabilities=tuple(self._expressions.calls.probabilities),
            sizes=self._signature.sizes,
            lines={each.text: self._line_of(each.written or each) for each in statements},
        )

    def _line_of(self, statement: syntax.Statement) -> Line:
        return Line(self._diagnostics.line_of(statement.targets[0].span), statement.text)

    def _split(self, statement: syntax.Statement) -> None:
        """Any other statement with several targets called a function, and has been expanded."""
        assert isinstance(statement.value, syntax.Call)
        parts, count = self._expressions.parts_of(statement.value), len(statement.targets)
        if parts is not None and len(parts) != count:
            message, fix = (
                f"this gives {len(parts)} values, not {count}",
                "receive one for each term of the sum",
            )
            self._diagnostics.add(Mistake(Code.BAD_ARGUMENTS, message, statement.value.span, fix))
            parts = None
        for place, target in enumerate(statement.targets):
            with self._diagnostics.collecting():
                self._assign(target, parts[place] if parts else None)
            if parts:
                self._label(parts[place], target, statement)

    def _assign(self, target: syntax.Name, value: Node | None) -> None:
        name = target.text
        check_not_constant(target)
        if name in self._signature.inputs:
            fix = f"give the new value its own name, or overwrite the input with `{name} <- value`"
            raise Mistake(Code.DUPLICATE, f"`{name}` is an input and cannot be assigned", target.span, fix)
        if name in self.scope.values or name in self._targets:
            fix = "each name has one value; give the new one its own name"
            raise Mistake(Code.DUPLICATE, f"`{name}` already has a value", target.span, fix)
        self._targets[name] = target
        if value is None:
            self.scope.faulty.add(name)
        else:
            self.scope.values[name] = value

    def _update(self, statement: syntax.Statement, value: Node | None) -> Node | None:
        (target,) = statement.targets
        tensor = self.scope.input(target, Code.BAD_UPDATE, "`<-` overwrites an input; `=` names a value")
        if tensor.name in self._targets:
            message = f"`{tensor.name}` is updated twice"
            raise Mistake(Code.BAD_UPDATE, message, target.span, "combine the two statements")
        self._targets[tensor.name] = target
        if statement.places:
            value = self._put(tensor.load(), statement, value)
        elif value is not None:
            self._check_is_held(value)
            self._check_fits(value, tensor.shape, target)
        if value is not None:
            self._updates[tensor.name] = value
        return value

    def _put(self, state: Load, statement: syntax.Statement, value: Node | None) -> Put:
        places = self._expressions.places_of(statement.places)
        for name in (name for place in statement.places for name in place.name.factors):
            self.scope.axis_of(state, name, "write along")
        reported = places.are_reported()
        if value is None:
            raise AlreadyReported
        put = Put(value, places.indexed, places.positions, state.axes, reported)
        if extra := value.axes - put.domain:
            raise Mistake(
                Code.SHAPE_MISMATCH,
                f"this value does not fit the elements of `{state.tensor}` that are written",
                statement.targets[0].span,
                f"reduce over {self.scope.describe(extra)}, or give positions that vary along it",
                f"they have {self.scope.describe(put.domain)}",
            )
        return put

    def _check_is_held(self, value: Node) -> None:
        if self.scope.is_held(value.axes):
            return
        if not self._signature.is_whole:
            raise AlreadyReported
        raise Mistake(
            Code.OUTER_PRODUCT,
            "no input, output or gather result has all the axes of this value",
            self._expressions.outer_products[value],
            "check the axes in the signature; an outer product needs a reduction, or an output with them all",
            f"it would have {self.scope.describe(value.axes)}",
        )

    def _label(self, value: Node, target: syntax.Name, statement: syntax.Statement) -> None:
        unnamed = Label("", statement.text)
        for node in walk([value], stop=self._labels.__contains__):
            if node.operands:
                self._labels.setdefault(node, unnamed)
        if not isinstance(value, Load | Put) and not self._labels.get(value, Label()).name:
            self._labels[value] = Label(target.text, statement.text)

    def _output(self, declared: DeclaredOutput) -> Output:
        name = declared.name.text
        if name not in self.scope.values:
            if name in self.scope.faulty or self._declaration.unparsed:
                raise AlreadyReported
            locals_ = self._targets.keys() - self._signature.inputs.keys() - self._signature.outputs.keys()
            fix = suggestion(name, sorted(locals_), f"add a statement `{name} = ...`")
            raise Mistake(Code.UNASSIGNED_OUTPUT, f"`{name}` is never assigned", declared.name.span, fix)
        value = self.scope.values[name]
        self._check_is_held(value)
        shape = self._inferred_shape(declared.name, value) if declared.shape is None else declared.shape
        self._check_fits(value, shape, self._targets[name])
        order = declared.order and check_order(declared.order, shape, self._signature.inputs)
        return Output(name, shape, declared.dtype, value, order=order)

    def _inferred_shape(self, name: syntax.Name, value: Node) -> Shape:
        for tensor in self._signature.inputs.values():
            if tensor.load().axes == value.axes:
                return tensor.shape
        if not self._signature.is_whole:
            raise AlreadyReported
        shape = shape_text(tuple((axis,) for axis in self.scope.order(value.axes)))
        raise Mistake(
            Code.SHAPE_MISMATCH,
            f"`{name.text}` needs a shape",
            name.span,
            f"declare it, as in `{name.text}: {shape}`",
            f"its value has {self.scope.describe(value.axes)}, and no input has just the same",
        )

    def _check_fits(self, value: Node, shape: Shape, target: syntax.Name) -> None:
        if extra := value.axes.difference(shape_axes(shape)):
            raise Mistake(
                Code.SHAPE_MISMATCH,
                f"this value does not fit `{target.text}: {shape_text(shape)}`",
                target.span,
                f"reduce over {self.scope.describe(extra)}, or change the shape in the signature",
                f"the value has {self.scope.describe(value.axes)}",
            )


def _check_chains(nodes: list[Node], name: syntax.Name) -> None:
    links = {node for node in nodes if not isinstance(node, Map | Put) and crossed_axes(node)}
    if len(links) > MAX_CHAIN and (longest := max(depths(nodes, links.__contains__).values())) > MAX_CHAIN:
        message = f"this op has a chain of {longest} reductions and gathers, over the limit of {MAX_CHAIN}"
        raise Mistake(Code.LIMIT, message, name.span, "split it into smaller ops")


def _widen_gathered_inputs(op: Op, nodes: list[Node]) -> Op:
    """Lets an input with no dtype take any, if all that happens to it is gathers that are stored."""
    origin: dict[Node, str] = {}  # the input whose elements a node holds unchanged
    gathered, computed_with = set(), set(op.updates)
    for node in nodes:
        operands = node.operands
        if isinstance(node, Load):
            origin[node] = node.tensor
        elif isinstance(node, Gather) and node.source in origin:
            origin[node] = origin[node.source]
            gathered.add(origin[node])
            operands = node.positions
        elif isinstance(node, Cast) and isinstance(node.to, str):
            computed_with.add(node.to)
        computed_with.update(origin[operand] for operand in operands if operand in origin)
    computed_with.update(origin[value] for value in op.updates.values() if value in origin)
    only_moved = gathered - computed_with
    inputs = (
        replace(i, dtype="any") if i.dtype == "float" and i.name in only_moved else i for i in op.inputs
    )
    return replace(op, inputs=tuple(inputs))
