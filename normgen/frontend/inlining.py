"""Expands the calls of functions in an op, so that what is left is an op of built-ins alone.

An argument that is a name or a number takes its parameter's place. Any other, and each value of the function,
becomes a statement of the op under a name that the op does not use.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from normgen.diagnostics import Code, Diagnostics, Mistake, Span, listing, suggestion
from normgen.frontend import syntax
from normgen.frontend.expressions import too_deep
from normgen.frontend.functions import CheckedFunction, Functions
from normgen.frontend.limits import MAX_CALL_DEPTH, MAX_EXPANSION, MAX_NESTING, MAX_TOKEN_LENGTH, MAX_TOKENS
from normgen.frontend.scope import AlreadyReported
from normgen.frontend.sizes import sum_of, sums_in
from normgen.frontend.spellings import CONSTANTS
from normgen.frontend.syntax import Expression, Keyword, Name, Number
from normgen.frontend.unparse import statement_text

_LARGEST_INLINE = 24  # parts of a returned value; a larger one gets a name
_DEEPEST = 3 * MAX_NESTING  # of expressions within calls within expressions, which Python's stack must hold


@dataclass(frozen=True)
class _Frame:
    """Where an expression stands: in the op, or in one call of a function."""

    functions: Functions
    bound: dict[str, tuple[Name | Number, ...]] | None = None  # what each name of the function stands for
    call: Span | None = None
    depth: int = 0

    def at(self, span: Span) -> Span:
        return span._replace(call=self.call)


class Inliner:
    """Of one spec."""

    def __init__(self, functions: Functions, diagnostics: Diagnostics) -> None:
        self.functions, self.diagnostics = functions, diagnostics
        self.steps_left = MAX_EXPANSION

    def expanded(self, op: syntax.Op) -> syntax.Op:
        """The very same op, if it calls no function."""
        return _Expansion(self, op).whole() if any(map(self.calls_one, op.statements)) else op

    def calls_one(self, statement: syntax.Statement) -> bool:
        parts = syntax.parts_of(statement) if self.functions else ()
        calls = (part for part in parts if isinstance(part, syntax.Call))
        receives_several = len(statement.targets) > 1 and not _is_split(statement.value, self.functions)
        return receives_several or any(call.function.text in self.functions for call in calls)


class _Expansion:
    def __init__(self, inliner: Inliner, op: syntax.Op) -> None:
        self._inliner, self._op = inliner, op
        self._statements: list[syntax.Statement] = []
        entries = op.header.entries + op.header.outputs
        slots = [slot for entry in entries if entry.type.shape for slot in entry.type.shape.slots]
        self._declared = {name.text for name in [*(e.name for e in op.header.entries), *sum(slots, ())]}
        self._declared |= {
            name.text for each in sums_in(op.statements, inliner.functions) for name in each.names
        }
        self._taken = self._declared | op.unparsed | {entry.name.text for entry in entries}
        self._assigned = op.unparsed.union(name.text for each in op.statements for name in each.targets)
        self._taken |= self._assigned
        for statement in op.statements:
            self._taken |= {part.text for part in syntax.parts_of(statement) if isinstance(part, Name)}
        self._numbers: Counter[str] = Counter()
        self._steps = self._nesting = 0
        self._written: syntax.Statement | None = None  # the one that is being expanded

    def whole(self) -> syntax.Op:
        frame, faulty = _Frame(self._inliner.functions), set(self._op.unparsed)
        for statement in self._op.statements:
            self._written = statement
            count = len(self._statements)
            if not self._inliner.calls_one(statement):
                self._statements.append(statement)
            elif self._steps <= MAX_TOKENS:
                with self._inliner.diagnostics.collecting(), suppress(AlreadyReported):
                    self._statement(statement, frame)
                    count = -1
                if count >= 0:
                    del self._statements[count:]
            if len(self._statements) == count:
                faulty |= {name.text for name in statement.targets}
            self._declared |= {name.text for name in statement.targets}
        return self._op._replace(statements=tuple(self._statements), unparsed=frozenset(faulty))

    def _emit(self, statement: syntax.Statement) -> None:
        self._statements.append(statement._replace(text=statement_text(statement), written=self._written))

    def _fresh(self, hint: Name) -> Name:
        name, stem = hint.text, hint.text[: MAX_TOKEN_LENGTH - 10]
        while name in self._taken:
            self._numbers[stem] += 1
            name = f"{stem}_{self._numbers[stem] + 1}"
        self._taken.add(name)
        return Name(name, hint.span)

    def _named(self, hint: Name, value: Expression) -> Name:
        self._emit(syntax.Statement((name := self._fresh(hint),), False, value))
        return name

    def _statement(self, statement: syntax.Statement, frame: _Frame) -> None:
        targets, value = statement.targets, statement.value
        if statement.is_update:
            places = tuple(self._place(place, frame) for place in statement.places)
            target = self._name(targets[0], frame, "an input")
            self._emit(syntax.Statement((target,), True, self._one(value, frame), places))
            return
        if isinstance(value, syntax.Call) and _is_split(value, frame.functions):
            call = self._built_in(value, frame)
            if frame.bound is not None:
                targets = tuple(self._fresh(Name(name.text, frame.at(name.span))) for name in targets)
                frame.bound.update(
                    (old.text, (new,)) for old, new in zip(statement.targets, targets, strict=True)
                )
            self._emit(syntax.Statement(targets, False, call))
            return
        values = self._several(value, frame)
        if len(values) != len(targets):
            raise _miscounted(value, len(values), len(targets), frame)
        for target, found in zip(targets, values, strict=True):
            if frame.bound is None:
                self._emit(syntax.Statement((target,), False, found))
            else:
                frame.bound[target.text] = (self._atom(Name(target.text, frame.at(target.span)), found),)

    def _atom(self, hint: Name, value: Expression) -> Name | Number:
        return value if isinstance(value, Name | Number) else self._named(hint, value)

    def _step(self, span: Span, count: int = 1) -> None:
        self._steps += count
        self._inliner.steps_left -= count
        if self._inliner.steps_left < 0:
            message = f"the calls in this spec expand to more than the limit of {MAX_EXPANSION:,} tokens"
            self._inliner.diagnostics.add(
                Mistake(Code.LIMIT, message, span.outermost, "split it into several")
            )
            self._inliner.diagnostics.raise_if_any()
        if self._steps > MAX_TOKENS:
            raise too_large(span.outermost)
        if self._nesting > _DEEPEST:
            raise too_deep(span)

    def _several(self, expression: Expression, frame: _Frame) -> list[Expression]:
        span = frame.at(expression.span)
        self._step(span)
        self._nesting += 1
        try:
            match expression:
                case Name() if frame.bound is not None and len(expression.factors) > 1:
                    axes = (_axis(axis) for name in expression.factors for axis in self._several(name, frame))
                    return [Name(f"({' '.join(each.text for axis in axes for each in axis.factors)})", span)]
                case Name(text) if frame.bound is not None:
                    bound = frame.bound.get(text.removeprefix("*")) or [Number(CONSTANTS[text], span)]
                    self._step(span, sum(map(_count_names, bound)) - 1)  # it may stand for many axes
                    return [each._replace(span=span) for each in bound]
                case Name() | Number():
                    return [expression._replace(span=span)]
                case syntax.Unary(operator, operand):
                    return [syntax.Unary(operator, self._one(operand, frame), span)]
                case syntax.Chain(operands, operators):
                    moved = tuple(Name(operator.text, frame.at(operator.span)) for operator in operators)
                    return [syntax.Chain(tuple([self._one(each, frame) for each in operands]), moved, span)]
                case syntax.Subscript(source, places):
                    source = self._one(source, frame)
                    return [
                        syntax.Subscript(source, tuple([self._place(place, frame) for place in places]), span)
                    ]
                case syntax.Call(name) if name.text in frame.functions:
                    return self._call(frame.functions[name.text], expression, frame)
                case syntax.Call() if _is_split(expression, frame.functions):
                    call = self._built_in(expression, frame)
                    parts = tuple(self._fresh(Name("part", span)) for _ in sum_of(call).terms)
                    self._emit(syntax.Statement(parts, False, call))
                    return list(parts)
                case syntax.Call():
                    return [self._built_in(expression, frame)]
        finally:
            self._nesting -= 1

    def _built_in(self, call: syntax.Call, frame: _Frame) -> syntax.Call:
        function, arguments = (
            Name(call.function.text, frame.at(call.function.span)),
            self._arguments(call, frame),
        )
        places = tuple([self._place(keyword, frame) for keyword in call.keywords])
        return syntax.Call(function, tuple(arguments), places, frame.at(call.span))

    def _one(self, expression: Expression, frame: _Frame) -> Expression:
        values = self._several(expression, frame)
        if len(values) != 1:
            raise _miscounted(expression, len(values), 1, frame)
        return values[0]

    def _arguments(self, call: syntax.Call, frame: _Frame) -> list[Expression]:
        """A name may stand for several axes."""
        found: list[Expression] = []
        for argument in call.arguments:
            found += (
                self._several(argument, frame) if isinstance(argument, Name) else [self._one(argument, frame)]
            )
        return found

    def _name(self, name: Name, frame: _Frame, wanted: str) -> Name:
        found = self._one(name, frame)
        if not isinstance(found, Name):
            raise Mistake(
                Code.BAD_ARGUMENTS, f"expected {wanted}, found a number", found.span, f"pass {wanted}"
            )
        return found

    def _place(self, place: Keyword, frame: _Frame) -> Keyword:
        fill = place.otherwise
        if fill is not None:
            bound = frame.bound.get(fill.text, ()) if frame.bound and isinstance(fill, Name) else ()
            known = next((each for each in bound if isinstance(each, Number)), fill)
            fill = known._replace(span=frame.at(fill.span))
        return Keyword(self._name(place.name, frame, "an axis"), self._one(place.value, frame), fill)

    def _call(self, function: CheckedFunction, call: syntax.Call, caller: _Frame) -> list[Expression]:
        if (definition := function.definition) is None:
            raise AlreadyReported
        if caller.depth == MAX_CALL_DEPTH:
            message = f"these calls nest deeper than the limit of {MAX_CALL_DEPTH}"
            raise Mistake(Code.LIMIT, message, caller.at(call.span), "write some of them out")
        bound = self._bind(function, call, caller)
        for name in (name for written in sums_in(definition.body, function.sees) for name in written.names):
            if name.text not in bound:  # an axis of the function's own, which the sum gives its size
                bound[name.text] = (self._fresh(name),)
        frame = _Frame(function.sees, bound, caller.at(call.span), caller.depth + 1)
        results = []
        for line in definition.body:
            if isinstance(line, syntax.Statement):
                self._statement(line, frame)
                continue
            for value in line.values:
                results += (
                    self._several(value, frame)
                    if isinstance(value, syntax.Call)
                    else [self._one(value, frame)]
                )
        hint = Name(call.function.text, caller.at(call.span))
        return [self._named(hint, value) if _is_large(value) else value for value in results]

    def _bind(
        self, function: CheckedFunction, call: syntax.Call, caller: _Frame
    ) -> dict[str, tuple[Name | Number, ...]]:
        arguments, plain, defaults = self._arguments(call, caller), function.plain_formals, function.defaults
        takes_axes = any(formal.takes_axes for formal in plain)
        if len(arguments) < len(plain) or (len(arguments) > len(plain) and not takes_axes):
            count = f"{len(plain)}{' or more' * takes_axes} argument{'s' * (len(plain) != 1 or takes_axes)}"
            message = f"`{function.name.text}` takes {count} by position, not {len(arguments)}"
            raise Mistake(Code.BAD_ARGUMENTS, message, caller.at(call.span), f"write `{_usage(function)}`")
        bound: dict[str, tuple[Name | Number, ...]] = {}
        for place, formal in enumerate(plain):
            if formal.takes_axes:
                bound[formal.name.text] = tuple(map(_axis, arguments[place:]))
            else:
                bound[formal.name.text] = (self._argument(formal.name, arguments[place], caller),)
        for name, value, otherwise in call.keywords:
            if name.text not in defaults:
                known = f"those with a default are {listing(defaults)}; write `{_usage(function)}`"
                message = f"`{function.name.text}` has no keyword `{name.text}`"
                raise Mistake(
                    Code.BAD_ARGUMENTS, message, caller.at(name.span), suggestion(name.text, defaults, known)
                )
            if name.text in bound:
                raise Mistake(
                    Code.DUPLICATE, f"`{name.text}` is given twice", caller.at(name.span), "remove one"
                )
            if otherwise is not None:
                message, fix = "a keyword takes no `else`", "choose with `where(condition, a, b)`"
                raise Mistake(Code.BAD_ARGUMENTS, message, caller.at(otherwise.span), fix)
            bound[name.text] = (self._argument(name, self._one(value, caller), caller),)
        return defaults | bound

    def _argument(self, formal: Name, value: Expression, caller: _Frame) -> Name | Number:
        hint = Name(formal.text, value.span)
        is_one = isinstance(value, Name) and len(value.factors) == 1
        if caller.bound is None and is_one and isinstance(value, Name) and value.text not in self._declared:
            if value.text not in self._assigned | {"inf", *CONSTANTS}:
                fix = suggestion(value.text, self._declared, "assign it first, or add it to the signature")
                raise Mistake(Code.UNKNOWN_NAME, f"unknown name `{value.text}`", value.span, fix)
            return self._named(hint, value)  # so that it is refused here, even if nothing reads it
        return self._atom(hint, value)


def too_large(span: Span) -> Mistake:
    message = f"with its calls expanded, this op is over the limit of {MAX_TOKENS:,} tokens"
    return Mistake(Code.LIMIT, message, span, "split it into smaller ops")


def _is_split(value: Expression, functions: Functions) -> bool:
    return isinstance(value, syntax.Call) and value.function.text == "split" and "split" not in functions


def _count_names(value: Name | Number) -> int:
    return len(value.factors) if isinstance(value, Name) else 1


def _is_large(value: Expression) -> bool:
    return sum(1 for _ in syntax.parts_of(value)) > _LARGEST_INLINE


def _axis(argument: Expression) -> Name:
    if not isinstance(argument, Name):
        fix = "parameters with a default are passed by keyword"
        raise Mistake(Code.BAD_ARGUMENTS, "expected an axis, found a value", argument.span, fix)
    return argument


def _usage(function: CheckedFunction) -> str:
    formals = (
        f"{formal.name.text}, ..."
        if formal.takes_axes
        else formal.name.text + " = ..." * (formal.default is not None)
        for formal in function.formals
    )
    return f"{function.name.text}({', '.join(formals)})"


def _miscounted(expression: Expression, found: int, wanted: int, frame: _Frame) -> Mistake:
    span = frame.at(expression.span)
    if isinstance(expression, Name) and found > 1:
        message = f"`{expression.text}` stands for {found} axes, and one is needed here"
        return Mistake(Code.BAD_ARGUMENTS, message, span, "pass one, or make it a plain parameter")
    fix = (
        "receive each in a name of its own, as in `a, b = f(x)`"
        if found > 1
        else "assign each on its own line"
    )
    return Mistake(
        Code.BAD_ARGUMENTS, f"this gives {found} value{'s' * (found > 1)}, not {wanted}", span, fix
    )
