"""Checks each open file whenever it, or a file that it uses, changes."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

import normgen
from normgen.lsp.document import CheckedDocument

_PAUSE = 0.1  # seconds without a keystroke before a check starts


class Server(LanguageServer):
    """Checks run one at a time in a thread, so that a newer text can overtake those that still wait."""

    def __init__(self) -> None:
        super().__init__(
            "normgen", normgen.__version__, text_document_sync_kind=types.TextDocumentSyncKind.Full
        )
        self._checks: dict[str, asyncio.Task[CheckedDocument]] = {}  # the latest of each open file
        self._used_files: dict[str, set[str]] = {}  # as its last finished check found them
        self._thread = ThreadPoolExecutor(1)

    def check(self, uri: str) -> None:
        if uri in self._checks:
            self._checks[uri].cancel()
        self._checks[uri] = asyncio.create_task(self._checked(uri))

    def check_users_of(self, uri: str) -> None:
        if path := _path_of(uri):
            for user in [user for user, used in self._used_files.items() if os.path.realpath(path) in used]:
                self.check(user)

    def check_all(self) -> None:
        for uri in list(self._checks):
            self.check(uri)

    def forget(self, uri: str) -> None:
        if uri in self._checks:
            self._checks.pop(uri).cancel()
        self._used_files.pop(uri, None)
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))

    async def latest(self, uri: str) -> CheckedDocument | None:
        """Waits for the check of the file's present text. None if it is not open."""
        while (task := self._checks.get(uri)) and not task.done():
            await asyncio.wait([task])
        return task.result() if task else None

    async def _checked(self, uri: str) -> CheckedDocument:
        await asyncio.sleep(_PAUSE)
        documents = {each: self.workspace.get_text_document(each) for each in self._checks}
        opened = {
            os.path.realpath(path): of.source for each, of in documents.items() if (path := _path_of(each))
        }
        text, version = documents[uri].source, documents[uri].version
        encoding = types.PositionEncodingKind(self.workspace.position_encoding).value
        checked = await asyncio.get_running_loop().run_in_executor(
            self._thread, CheckedDocument, uri, text, _path_of(uri), opened, encoding
        )
        self._used_files[uri] = checked.used_files
        self.text_document_publish_diagnostics(
            types.PublishDiagnosticsParams(uri, checked.diagnostics(), version)
        )
        return checked


def _path_of(uri: str) -> Path | None:
    """A buffer that was never saved has none."""
    path = to_fs_path(uri)
    return None if path is None else Path(path)


def serve() -> None:
    """On standard input and output, until the editor says `exit` or closes them."""
    server = Server()

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    def changed(params: types.DidOpenTextDocumentParams | types.DidChangeTextDocumentParams) -> None:
        server.check(params.text_document.uri)
        server.check_users_of(params.text_document.uri)

    @server.feature(types.TEXT_DOCUMENT_DID_SAVE)
    def saved(params: types.DidSaveTextDocumentParams) -> None:
        server.check_all()  # it may be a file that another was missing

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def closed(params: types.DidCloseTextDocumentParams) -> None:
        server.forget(params.text_document.uri)
        server.check_users_of(params.text_document.uri)

    @server.feature(types.TEXT_DOCUMENT_HOVER)
    async def hover(params: types.HoverParams) -> types.Hover | None:
        checked = await server.latest(params.text_document.uri)
        return checked.hover(params.position) if checked else None

    with open(sys.stdout.fileno(), "wb", closefd=False) as output:  # pygls closes what it writes to
        server.start_io(stdout=output)
