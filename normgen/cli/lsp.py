"""`normgen lsp`."""

import signal
from argparse import Namespace

from normgen.errors import Error


def run(options: Namespace) -> int:
    try:
        from normgen.lsp.server import serve
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("pygls", "lsprotocol"):
            raise
        raise Error(
            "the language server needs pygls 2 or later\n"
            'help: install normgen with the extra `lsp`, or run `pip install "pygls>=2"`'
        ) from None
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or pygls would wait for one more line of input
    serve()
    return 0
