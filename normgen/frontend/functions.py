"""Finds the functions that a file can call, and checks what holds of them whatever they are called with."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from normgen.diagnostics import Code, Diagnostics, Mistake, Span, listing, suggestion
from normgen.errors import SpecError
from normgen.frontend import syntax
from normgen.frontend.calls import is_built_in, unknown_function
from normgen.frontend.limits import MAX_FILE_SIZE, MAX_USED_FILES
from normgen.frontend.parse import parse
from normgen.frontend.signature import check_not_constant
from normgen.frontend.sizes import sums_in
from normgen.frontend.source import normalize, read_spec
from normgen.frontend.spellings import CONSTANTS, number_of
from normgen.resources import STD_FUNCTIONS

_LONGEST_PATH = 500  # that a message shows


@dataclass(eq=False)
class CheckedFunction:
    name: syntax.Name
    definition: syntax.Function | None  # None: it has a mistake, which is reported
    sees: "Functions" = field(repr=False)  # those that its file can call

    @property
    def formals(self) -> tuple[syntax.Formal, ...]:
        return self.definition.formals if self.definition else ()

    @cached_property
    def plain_formals(self) -> list[syntax.Formal]:
        return [formal for formal in self.formals if formal.default is None]

    @cached_property
    def defaults(self) -> dict[str, tuple[syntax.Literal, ...]]:
        return {each.name.text: (each.default,) for each in self.formals if each.default is not None}


Functions = dict[str, CheckedFunction]


def callable_functions(
    declarations: Sequence[syntax.Declaration],
    path: Path | None,
    diagnostics: Diagnostics,
    unsaved: Mapping[str, str],
) -> Functions:
    """A file's own, and those of the files that it uses. Text that no file holds has no `path`.

    `unsaved` has texts that stand in for files, by real path.
    """
    return _Files(diagnostics, unsaved).functions_of(declarations, path)[1]


class _Files:
    def __init__(self, diagnostics: Diagnostics, unsaved: Mapping[str, str]) -> None:
        self._diagnostics, self._unsaved = diagnostics, unsaved
        self._read: dict[str, Functions] = {}  # each file's own, by its real path
        self._open: dict[str, Path] = {}  # those whose `use` lines are being followed

    def functions_of(
        self, declarations: Sequence[syntax.Declaration], path: Path | None
    ) -> tuple[Functions, Functions]:
        """The file's own, and all that it can call."""
        visible: Functions = {}
        if path is not None:
            self._open[os.path.realpath(path)] = path
        offered: set[str] = set()
        for line in (line for line in declarations if isinstance(line, syntax.Use)):
            if (real := self._used(line, path)) not in offered:
                offered.add(real)
                for function in self._read[real].values():
                    self._offer(visible, function, line.span)
        if path is not None:
            self._open.popitem()
        own = [
            CheckedFunction(each.name, each if isinstance(each, syntax.Function) else None, visible)
            for each in declarations
            if isinstance(each, syntax.Function)
            or (isinstance(each, syntax.Unparsed) and each.keyword == "fn")
        ]
        for function in own:
            self._offer(visible, function, function.name.span)
        for function in own:
            earlier = len(self._diagnostics.mistakes)
            if function.definition is not None:
                _check(function.definition, visible, self._diagnostics)
            if len(self._diagnostics.mistakes) > earlier or not (
                function.definition and function.definition.is_whole
            ):
                function.definition = None
        _refuse_recursion(own, self._diagnostics)
        return {function.name.text: function for function in own}, visible

    def _offer(self, visible: Functions, function: CheckedFunction, span: Span) -> None:
        first = visible.setdefault(function.name.text, function)
        if first is not function:
            here, there = (self._diagnostics.place_of(each.name.span) for each in (function, first))
            message, note = f"two functions are called `{first.name.text}`", f"they are at {there} and {here}"
            self._diagnostics.add(Mistake(Code.DUPLICATE, message, span, "rename one", note))

    def _used(self, line: syntax.Use, user: Path | None) -> str:
        """Reads the file, unless it has been read. Gives its real path."""
        try:
            path = _path_of(line, user)
            if (real := os.path.realpath(path)) in self._open:
                cycle = [*list(self._open.values())[list(self._open).index(real) :], path]
                fix = "move the functions that both need into a file of their own"
                note = " uses ".join(each.name for each in cycle)
                raise Mistake(Code.BAD_USE, "these files use each other in a cycle", line.span, fix, note)
            if real not in self._read:
                self._read[real] = self.functions_of(self._parsed(path, line.span), path)[0]
        except Mistake as mistake:
            # Each call of the missing functions would be one more error.
            self._diagnostics.add(mistake)
            self._diagnostics.raise_if_any()
        return real

    def _parsed(self, path: Path, span: Span) -> list[syntax.Declaration]:
        if len(self._read) + len(self._open) > MAX_USED_FILES:
            message = f"this spec uses more files than the limit of {MAX_USED_FILES}"
            raise Mistake(Code.LIMIT, message, span, "put their functions into fewer")
        try:
            typed = self._unsaved.get(os.path.realpath(path))
            text = read_spec(path) if typed is None else normalize(typed, path)
        except SpecError as error:
            message, _, fix = str(error).removeprefix("error: ").partition("\nhelp: ")
            raise Mistake(Code.BAD_USE, message, span, fix) from None
        start = self._diagnostics.add_file(text, str(path), span)
        if start + len(text) > MAX_FILE_SIZE and path != STD_FUNCTIONS:
            message = f"with this file, the spec is over the limit of {MAX_FILE_SIZE >> 20} MiB"
            raise Mistake(Code.LIMIT, message, span, "move the functions into a smaller one")
        return parse(text, self._diagnostics, start)


def _path_of(line: syntax.Use, user: Path | None) -> Path:
    if not line.is_path:
        if line.target != "std":
            fix = f'write `use std`, or a path in quotes, as in `use "{line.target}.norm"`'
            raise Mistake(Code.BAD_USE, f"there is no library `{line.target}`", line.span, fix)
        return STD_FUNCTIONS
    if user is None:
        fix = "save the spec and `load` it, or paste the functions in"
        raise Mistake(Code.BAD_USE, "text that is no file can only `use std`", line.span, fix)
    path = user.parent / line.target.replace("\\", "/")
    if not os.path.isfile(path):
        fix = f"the path is relative to {user.name}" + ("; add `.norm`" * os.path.isfile(f"{path}.norm"))
        raise Mistake(Code.BAD_USE, f"there is no file {path!s:.{_LONGEST_PATH}}", line.span, fix)
    return path


def _check(function: syntax.Function, visible: Functions, diagnostics: Diagnostics) -> None:
    known: set[str] = set()
    last = None  # the first formal that no plain one may follow
    for formal in function.formals:
        with diagnostics.collecting():
            _claim(formal.name, known)
            _check_formal(formal, last)
        if last is None and (formal.takes_axes or formal.default is not None):
            last = formal
    implied = {f"*{each.name.text}" for each in function.formals if each.takes_axes} | CONSTANTS.keys()
    for line in function.body:
        known |= {name.text for written in sums_in([line], visible) for name in written.names}
        for name in (name for read in _names_read(line, visible, diagnostics) for name in read.factors):
            if name.text not in known and name.text not in implied and function.is_whole:
                otherwise = "a function sees only its parameters; pass it as one"
                fix = suggestion(name.text, known, otherwise)
                diagnostics.add(Mistake(Code.UNKNOWN_NAME, f"unknown name `{name.text}`", name.span, fix))
                known.add(name.text)
        with diagnostics.collecting():
            if isinstance(line, syntax.Return) and line is not function.body[-1]:
                raise Mistake(
                    Code.BAD_FUNCTION, "statements follow this `return`", line.span, "move it to the end"
                )
            for target in line.targets if isinstance(line, syntax.Statement) and not line.is_update else ():
                _claim(target, known)
    if function.is_whole and not any(isinstance(line, syntax.Return) for line in function.body):
        message, fix = f"`{function.name.text}` returns nothing", "end it with `return value`"
        diagnostics.add(Mistake(Code.BAD_FUNCTION, message, function.name.span, fix))


def _claim(name: syntax.Name, known: set[str]) -> None:
    check_not_constant(name)
    if name.text in known:
        fix = "each name has one value; give the new one its own name"
        raise Mistake(Code.DUPLICATE, f"`{name.text}` already has a value", name.span, fix)
    known.add(name.text)


def _check_formal(formal: syntax.Formal, last: syntax.Formal | None) -> None:
    name = formal.name
    if formal.default is not None:
        number_of(formal.default)
        if formal.takes_axes:
            raise Mistake(
                Code.BAD_FUNCTION, f"`*{name.text}` has no default", formal.default.span, "remove it"
            )
    elif last is not None:
        fix = "write the plain parameters first, then any `*A`, and then those with a default"
        raise Mistake(Code.BAD_FUNCTION, f"`{name.text}` comes after `{last.name.text}`", name.span, fix)


def _names_read(
    line: syntax.Statement | syntax.Return, visible: Functions, diagnostics: Diagnostics
) -> Iterator[syntax.Name]:
    if isinstance(line, syntax.Statement) and line.is_update:
        yield from (*line.targets, *(place.name for place in line.places))
    for part in syntax.parts_of(line):
        if isinstance(part, syntax.Name):
            yield part
        elif isinstance(part, syntax.Subscript):
            yield from (place.name for place in part.places)
        elif isinstance(part, syntax.Call) and part.function.text not in visible:
            if is_built_in(part.function.text):
                yield from (keyword.name for keyword in part.keywords)
            else:
                diagnostics.add(unknown_function(part.function, visible))


def _refuse_recursion(functions: Sequence[CheckedFunction], diagnostics: Diagnostics) -> None:
    """Files cannot use each other in a cycle, so one of calls lies within a file."""
    calls = {
        function: {
            function.sees[part.function.text]: part
            for line in function.definition.body
            for part in syntax.parts_of(line)
            if isinstance(part, syntax.Call) and part.function.text in function.sees
        }
        for function in functions
        if function.definition is not None
    }
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as error:
        first, second, *_ = cycle = error.args[1][::-1]
        others = f" through {listing(each.name.text for each in cycle[1:-1][:5])}" * (len(cycle) > 2)
        fix = "a call is expanded in place, so write each step out"
        if is_built_in(first.name.text):
            fix = "it hides the built-in of that name; give it another"
        message = f"`{first.name.text}` calls itself{others}"
        diagnostics.add(Mistake(Code.BAD_FUNCTION, message, calls[first][second].span, fix))
        for function in functions:
            function.definition = None
