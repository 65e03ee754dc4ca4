"""An editor's side of the protocol, over the pipes of a real `normgen lsp`."""

import json
import queue
import subprocess
import sys
import threading
from pathlib import Path

PATIENCE = 60  # seconds


class Editor:
    def __init__(self, encodings=("utf-16",)):
        command = [sys.executable, "-m", "normgen", "lsp"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes)
        self._messages, self._version = queue.Queue(), 0
        threading.Thread(target=self._read, daemon=True).start()
        capabilities = {"general": {"positionEncodings": encodings}}
        self.capabilities = self.request("initialize", processId=None, capabilities=capabilities)[
            "capabilities"
        ]
        self.notify("initialized")

    def _read(self):
        while header := b"".join(iter(self._header_line, b"")):
            length = int(header.partition(b"Content-Length:")[2].split()[0])
            self._messages.put(json.loads(self.process.stdout.read(length)))

    def _header_line(self):
        return self.process.stdout.readline().removeprefix(b"\r\n")

    def _send(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def _await(self, is_wanted):
        while not is_wanted(message := self._messages.get(timeout=PATIENCE)):
            assert message.get("method") != "window/showMessage", message
        return message

    def notify(self, method, **params):
        self._send(method=method, params=params)

    def request(self, method, **params):
        self._send(id=method, method=method, **({"params": params} if params else {}))
        return self._await(lambda message: message.get("id") == method)["result"]

    def open(self, uri, text):
        """The file's errors."""
        self._version += 1
        document = {"uri": uri, "languageId": "norm", "version": self._version, "text": text}
        self.notify("textDocument/didOpen", textDocument=document)
        return self.errors(uri, self._version)

    def type(self, uri, text):
        """The new version."""
        self._version += 1
        document = {"uri": uri, "version": self._version}
        self.notify("textDocument/didChange", textDocument=document, contentChanges=[{"text": text}])
        return self._version

    def errors(self, uri, version=None):
        """The next that are published for the file, or for this version of it."""

        def is_wanted(message):
            params = message.get("params", {})
            return params.get("uri") == uri and version in (None, params.get("version"))

        return self._await(is_wanted)["params"]["diagnostics"]

    def hover(self, uri, line, character):
        position = {"line": line, "character": character}
        return self.request("textDocument/hover", textDocument={"uri": uri}, position=position)

    def quit(self):
        """The exit status."""
        with self.process:
            try:
                self.request("shutdown")
                self._send(method="exit")
                return self.process.wait(PATIENCE)
            finally:
                self.process.kill()
