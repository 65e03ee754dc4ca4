"""`normgen check`."""

from argparse import Namespace

from normgen.cli import spec
from normgen.cli.output import counted


def run(options: Namespace) -> int:
    checked = spec.read(options, functions_will_do=True)
    print(f"{checked.filename}: {counted(len(checked.ops), 'op')}, no errors")
    return 0
