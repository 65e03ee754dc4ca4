"""Checks a whole spec: parses it, expands its short forms, then checks its ops and `build` lines."""

from dataclasses import replace

from normgen.diagnostics import Code, Diagnostics, Mistake, Span, listing, suggestion
from normgen.frontend import syntax
from normgen.frontend.builds import check_build
from normgen.frontend.ops import check_op
from normgen.frontend.parse import parse
from normgen.frontend.short_forms import expand_short_form
from normgen.frontend.source import normalize
from normgen.ir.op import Build, Op


def check(text: str, filename: str = "<string>") -> dict[str, Op]:
    """The ops of a spec, by name. Raises one `SpecError` that shows every mistake."""
    return _check(normalize(text, filename), filename)[0]


def expand(text: str, filename: str = "<string>") -> str:
    """The checked spec with each short form written out as an `op`, and all else as it was."""
    text = normalize(text, filename)
    pieces, position = [], 0
    for span, expansion in _check(text, filename)[1].items():
        pieces += [text[position : span.start], expansion]
        position = span.end
    return "".join([*pieces, text[position:]])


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


def _check(text: str, filename: str) -> tuple[dict[str, Op], dict[Span, str]]:
    """The ops, and the text that each short form expands to."""
    diagnostics = Diagnostics(text, filename)
    declarations = parse(text, diagnostics)
    ops: dict[str, Op | None] = {}  # None where there is a mistake
    expansions: dict[Span, str] = {}
    for declaration in declarations:
        if isinstance(declaration, syntax.Build):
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
            ops[name.text] = check_op(declaration, diagnostics)
        elif (expansion := expand_short_form(declaration, diagnostics)) is not None:
            expansions[declaration.span] = expansion
            ops[name.text] = check(expansion, filename)[name.text]
        else:
            ops[name.text] = None
    builds = _check_builds(
        [line for line in declarations if isinstance(line, syntax.Build)], ops, diagnostics
    )
    diagnostics.raise_if_any()
    return {name: replace(op, builds=tuple(builds[name])) for name, op in ops.items() if op}, expansions


def _check_builds(
    lines: list[syntax.Build], ops: dict[str, Op | None], diagnostics: Diagnostics
) -> dict[str, list[Build]]:
    builds: dict[str, list[Build]] = {name: [] for name in ops}
    for line in lines:
        name = line.op.text
        if name not in ops:
            fix = suggestion(
                name, ops, f"this file declares {listing(ops) if len(ops) < 10 else 'no such op'}"
            )
            diagnostics.add(Mistake(Code.UNKNOWN_OP, f"unknown op `{name}`", line.op.span, fix))
        elif (op := ops[name]) is not None:
            builds[name].append(check_build(line, op, diagnostics))
    return builds
