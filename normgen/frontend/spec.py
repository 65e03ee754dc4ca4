"""Checks a whole spec: parses it, expands its short forms and calls, and checks its ops and `build` lines."""

import gc
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from normgen.diagnostics import Code, Diagnostics, Mistake, Span, listing, suggestion
from normgen.errors import SpecError
from normgen.frontend import syntax
from normgen.frontend.builds import check_build, size_steps
from normgen.frontend.functions import callable_functions
from normgen.frontend.inlining import Inliner, too_large
from normgen.frontend.limits import MAX_EXPANSION, MAX_FILE_SIZE, MAX_SIZE_STEPS, MAX_TOKENS
from normgen.frontend.ops import check_op
from normgen.frontend.parse import count_tokens, parse
from normgen.frontend.short_forms import expand_short_form
from normgen.frontend.source import normalize
from normgen.frontend.types import TypedName
from normgen.ir.op import Build, Line, Op

_LARGE_TEXT = 100_000  # characters


def check(text: str, filename: str = "<string>", path: Path | None = None) -> dict[str, Op]:
    """The ops of a spec, by name. Raises one `SpecError` that shows every mistake.

    `path` is that of the spec's file, if it has one.
    """
    return _check(Diagnostics(normalize(text, filename), filename), path, {})[0]


class Analysis(NamedTuple):
    """What an editor shows of a spec, right or wrong."""

    diagnostics: Diagnostics
    names: list[TypedName]
    refusal: str  # an error that has no place


def analyze(text: str, filename: str, path: Path | None, unsaved: Mapping[str, str]) -> Analysis:
    """As `check`, but it raises nothing. `unsaved` has texts that stand in for files, by real path."""
    analysis = Analysis(Diagnostics("", filename), [], "")
    try:
        analysis = analysis._replace(diagnostics=Diagnostics(normalize(text, filename), filename))
        _check(analysis.diagnostics, path, unsaved, analysis.names)
    except SpecError as error:
        if not analysis.diagnostics.mistakes:
            return analysis._replace(refusal=str(error).removeprefix("error: "))
    return analysis


def expand(text: str, filename: str = "<string>", path: Path | None = None) -> str:
    """The checked spec with its short forms and calls written out, so that it needs no other file."""
    text = normalize(text, filename)
    pieces, position = [], 0
    for span, expansion in _check(Diagnostics(text, filename), path, {})[1].items():
        pieces += [text[position : span.start], expansion]
        position = span.end
        while not expansion and text.startswith(("\n", " ", ";"), position):
            position += 1
    return "".join([*pieces, text[position:]])


def uses_others(text: str) -> bool:
    """Of a spec that has been checked."""
    return _has(syntax.Use, text)


def declares_functions(text: str) -> bool:
    """Of a spec that has been checked."""
    return _has(syntax.Function, text)


def _has(kind: type, text: str) -> bool:
    return any(isinstance(each, kind) for each in parse(text, Diagnostics(text, "")))


def parse_build(op: Op, arguments: str) -> Build:
    """The `build` line of `op` that has these arguments, such as `x: bf16[8192, 4096]`."""
    filename = "<build line>"
    text = normalize(f"build {op.name}({arguments})", filename)
    diagnostics = Diagnostics(text, filename)
    lines = parse(text, diagnostics)
    if len(lines) != 1 and not diagnostics.mistakes:
        fix = "give only the arguments, as in `x: bf16[8192, 4096]`"
        diagnostics.add(Mistake(Code.SYNTAX, "expected the arguments of one call", Span(0, len(text)), fix))
    diagnostics.raise_if_any()
    assert isinstance(lines[0], syntax.Build)
    build = check_build(lines[0], op, diagnostics)
    diagnostics.raise_if_any()
    return build


@dataclass
class _WrittenOut:
    """A short form with no mistake. Its op is made only when it is needed."""

    text: str
    line: int

    @cached_property
    def op(self) -> Op:
        (op,) = check(self.text).values()
        return replace(op, lines={each: Line(self.line, each) for each in op.lines})


def _check(
    diagnostics: Diagnostics,
    path: Path | None,
    unsaved: Mapping[str, str],
    names: list[TypedName] | None = None,
) -> tuple[dict[str, Op], dict[Span, str]]:
    """The ops, and the text that each declaration expands to, where that is another."""
    text = diagnostics.files[0].text
    with _garbage_collection(paused=len(text) > _LARGE_TEXT):
        declarations = parse(text, diagnostics)
        inliner = Inliner(callable_functions(declarations, path, diagnostics, unsaved), diagnostics)
        declared, expansions = _check_declarations(declarations, inliner, names)
        # A spec past a limit skips the rest, which is the most work for each character.
        if any(mistake.code is Code.LIMIT for mistake in diagnostics.mistakes):
            diagnostics.raise_if_any()
        lines = [line for line in declarations if isinstance(line, syntax.Build)]
        builds = _check_builds(lines, declared, diagnostics)
        diagnostics.raise_if_any()
        ops = {name: _op_of(each) for name, each in declared.items()}
        return {name: replace(op, builds=tuple(builds[name])) for name, op in ops.items() if op}, expansions


@contextmanager
def _garbage_collection(paused: bool) -> Iterator[None]:
    """All that a check makes stays in use, and searching it for garbage takes a third of a long check."""
    if not (paused and gc.isenabled()):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _op_of(declared: Op | _WrittenOut | None) -> Op | None:
    return declared.op if isinstance(declared, _WrittenOut) else declared


def _check_declarations(
    declarations: list[syntax.Declaration], inliner: Inliner, names: list[TypedName] | None
) -> tuple[dict[str, Op | _WrittenOut | None], dict[Span, str]]:
    """The ops, with None where there is a mistake, and the expansions."""
    diagnostics = inliner.diagnostics
    # All before any is checked, so that a spec which expands too far is refused early.
    inlined_ops = {each.span: inliner.expanded(each) for each in declarations if isinstance(each, syntax.Op)}
    ops: dict[str, Op | _WrittenOut | None] = {}
    expansions: dict[Span, str] = {}
    for declaration in declarations:
        if isinstance(declaration, syntax.Function | syntax.Use):
            expansions[declaration.span] = ""
        if isinstance(declaration, syntax.Build | syntax.Function | syntax.Use):
            continue
        name = declaration.name
        if isinstance(declaration, syntax.Unparsed):
            ops.setdefault(name.text, None)
            continue
        if ops.get(name.text) is not None:
            diagnostics.add(
                Mistake(Code.DUPLICATE, f"`{name.text}` is declared twice", name.span, "rename one")
            )
        if isinstance(declaration, syntax.Op):
            inlined = inlined_ops[declaration.span]
            ops[name.text] = op = check_op(inlined, diagnostics, inliner.functions, names)
            if op is not None and inlined is not declaration:
                expansions[declaration.span] = op.text
                if count_tokens(op.text) > MAX_TOKENS:
                    diagnostics.add(too_large(name.span))
        elif (expansion := expand_short_form(declaration, diagnostics)) is not None:
            expansions[declaration.span] = expansion
            ops[name.text] = _WrittenOut(expansion, diagnostics.line_of(declaration.span))
        else:
            ops[name.text] = None
    added = sum(len(expansion) - (span.end - span.start) for span, expansion in expansions.items())
    if inliner.steps_left < MAX_EXPANSION and len(diagnostics.files[0].text) + added > MAX_FILE_SIZE:
        message = f"with its calls expanded, this spec is over the limit of {MAX_FILE_SIZE >> 20} MiB"
        diagnostics.add(Mistake(Code.LIMIT, message, [*expansions][-1], "split it into several"))
    _check_size_steps(declarations, ops, diagnostics)
    return ops, expansions


def _check_size_steps(
    declarations: list[syntax.Declaration], ops: Mapping[str, object], diagnostics: Diagnostics
) -> None:
    lines = [line for line in declarations if isinstance(line, syntax.Build)]
    counts = Counter(line.op.text for line in lines)
    steps = sum(
        count * size_steps(op) for name, count in counts.items() if isinstance(op := ops.get(name), Op)
    )
    if steps > MAX_SIZE_STEPS:
        message = (
            f"the sizes of these `build` lines take over the limit of {MAX_SIZE_STEPS:,} steps to derive"
        )
        fix = "write `?` for sizes that vary, and keep fewer lines"
        diagnostics.add(Mistake(Code.LIMIT, message, lines[-1].op.span, fix))


def _check_builds(
    lines: list[syntax.Build], ops: Mapping[str, Op | _WrittenOut | None], diagnostics: Diagnostics
) -> dict[str, list[Build]]:
    builds: dict[str, list[Build]] = {name: [] for name in ops}
    for line in lines:
        name = line.op.text
        if name not in ops:
            fix = suggestion(
                name, ops, f"this file declares {listing(ops) if len(ops) < 10 else 'no such op'}"
            )
            diagnostics.add(Mistake(Code.UNKNOWN_OP, f"unknown op `{name}`", line.op.span, fix))
        elif (op := _op_of(ops[name])) is not None:
            builds[name].append(check_build(line, op, diagnostics))
    return builds
