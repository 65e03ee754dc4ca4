"""Results go to standard output, and progress to standard error."""

import sys


def progress(done: int, total: int, what: str) -> None:
    print(f"[{done:{len(str(total))}}/{total}] {what}", file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
