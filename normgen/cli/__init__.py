"""The `normgen` command."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from normgen.cli.options import parse_options
from normgen.errors import Error

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a spec may hold what the terminal cannot show
    options = parse_options(arguments)
    try:
        # Imported only now, so that `--help` and `check` do not wait for the whole compiler.
        status: int = import_module(f"normgen.cli.{options.command}").run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return _PIPE_CLOSED
    except Error as error:
        return _fail(str(error))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(
            f"{place}{error.strerror or error}\nhelp: check the path, its permissions and the free space"
        )
    except MemoryError as error:
        return _fail(f"out of memory ({error})\nhelp: choose smaller sizes with --for")
    return status


def _fail(message: str) -> int:
    print(message if message.startswith(("error:", "error[")) else f"error: {message}", file=sys.stderr)
    return 1
