"""`normgen expand`."""

from argparse import Namespace

from normgen.cli import spec
from normgen.tools.derivatives import backward_spec


def run(options: Namespace) -> int:
    checked = spec.read(options)
    if options.backward:
        print(backward_spec(checked.ops))
    elif options.ops:
        print("\n\n".join(op.text.strip() for op in checked.ops))
    else:
        print(checked.expanded.rstrip("\n"))
    return 0
