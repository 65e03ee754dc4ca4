"""One version of an open file: its errors and its hovers, as the protocol has them."""

import os
from collections.abc import Mapping
from pathlib import Path

from lsprotocol import types
from pygls.uris import from_fs_path

from normgen import frontend
from normgen.diagnostics import Mistake, Span
from normgen.lsp.positions import Positions

_SOURCE = "normgen"
_MOST_TYPES = 5  # of a name in a function, which has one for each call


class CheckedDocument:
    def __init__(
        self, uri: str, text: str, path: Path | None, opened: Mapping[str, str], encoding: str
    ) -> None:
        """`opened` has the text of each file that is open in the editor, by its real path."""
        self._uri, self._encoding, self._opened = uri, encoding, opened
        self._analysis = frontend.analyze(text, str(path or uri), path, opened)
        self._positions = {str(path or uri): Positions(text, encoding)}
        self._own = self._positions[str(path or uri)]

    @property
    def used_files(self) -> set[str]:
        """By their real paths."""
        return {os.path.realpath(file.name) for file in self._analysis.diagnostics.files[1:]}

    def diagnostics(self) -> list[types.Diagnostic]:
        if refusal := self._analysis.refusal:
            return [
                types.Diagnostic(
                    self._own.range(0, 0), refusal, types.DiagnosticSeverity.Error, source=_SOURCE
                )
            ]
        return list(map(self._diagnostic, self._analysis.diagnostics.in_order()))

    def hover(self, position: types.Position) -> types.Hover | None:
        offset, text = self._own.offset(position), self._analysis.diagnostics.files[0].text
        found = [
            (span, of)
            for span, of in self._analysis.names
            if span.start <= offset < span.end and text[span.start : span.end].isidentifier()
        ]
        if not found:
            return None
        span = found[0][0]
        distinct = list(dict.fromkeys(of for _, of in found))[:_MOST_TYPES]
        lines = dict.fromkeys(f"{text[span.start : span.end]}: {each.text}" for each in distinct)
        note = distinct[0].note if len(distinct) == 1 and span.call is None else ""
        markdown = "\n".join(["```norm", *lines, "```", note]).rstrip()
        return types.Hover(
            types.MarkupContent(types.MarkupKind.Markdown, markdown), self._own.range(span.start, span.end)
        )

    def _diagnostic(self, mistake: Mistake) -> types.Diagnostic:
        """A mistake in another file shows at the call or the `use` line that leads to it."""
        diagnostics, span = self._analysis.diagnostics, mistake.span
        shown = diagnostics.nearest_in_spec(span)
        related = [(call, "in this call") for call in span.calls]
        lines = [mistake.message, mistake.note, f"help: {mistake.help}"]
        if shown is not span:
            related.insert(0, (span, mistake.message))
            lines[0] = f"{diagnostics.place_of(span)}: {mistake.message}"
        return types.Diagnostic(
            self._own.range(shown.start, shown.end),
            "\n".join(filter(None, lines)),
            types.DiagnosticSeverity.Error,
            code=str(mistake.code),
            source=_SOURCE,
            related_information=[
                types.DiagnosticRelatedInformation(self._location(where), note)
                for where, note in related
                if where is not shown
            ],
        )

    def _location(self, span: Span) -> types.Location:
        file = self._analysis.diagnostics.file_of(span)
        if file.name not in self._positions:
            text = self._opened.get(os.path.realpath(file.name), file.text)
            self._positions[file.name] = Positions(text, self._encoding)
        uri = from_fs_path(os.path.normpath(file.name)) if file.start else self._uri
        place = self._positions[file.name].range(span.start - file.start, span.end - file.start)
        return types.Location(uri or self._uri, place)
