"""`normgen expand`."""

from argparse import Namespace

from normgen import frontend
from normgen.cli import spec


def run(options: Namespace) -> int:
    checked = spec.read(options)
    if options.ops:
        print("\n\n".join(op.text.strip() for op in checked.ops))
    else:
        print(frontend.expand(checked.text, checked.filename).rstrip("\n"))
    return 0
