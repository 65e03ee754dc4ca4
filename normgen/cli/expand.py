"""`normgen expand`."""

from argparse import Namespace

from normgen.cli import spec


def run(options: Namespace) -> int:
    checked = spec.read(options)
    if options.ops:
        print("\n\n".join(op.text.strip() for op in checked.ops))
    else:
        print(checked.expanded.rstrip("\n"))
    return 0
