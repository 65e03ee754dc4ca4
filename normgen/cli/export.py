"""`normgen export`."""

from argparse import Namespace
from pathlib import Path

from normgen.cli import spec
from normgen.cli.output import counted
from normgen.cli.targets import chosen_targets
from normgen.errors import DeviceError
from normgen.schedule.target import OLDEST_ARCH
from normgen.tools.builds import Usage
from normgen.tools.export.files import exported_files, op_views
from normgen.tools.folder import replace_files
from normgen.tools.python_modules import python_name


def run(options: Namespace) -> int:
    checked, targets = spec.read(options), chosen_targets(options)
    if (oldest := min(target.arch for target in targets)) < OLDEST_ARCH:
        raise DeviceError(f"sm_{oldest} is too old: normgen needs sm_{OLDEST_ARCH} or later")
    # Not the folder of `normgen compile`, whose files this command would replace.
    folder = options.output / f"{python_name(Path(checked.filename).name.removesuffix('.norm'))}_cuda"
    ops = op_views(checked.ops, targets, Usage(forward_only=options.forward_only))
    replace_files(folder, {name: text.encode() for name, text in exported_files(ops).items()}, checked.path)
    archs = ", ".join(f"sm_{target.arch}" for target in targets)
    print(f"wrote {folder}: {counted(len(ops), 'op')} for {archs}")
    for op in ops:
        functions = (function.name for launcher in op.launchers for function in launcher.functions)
        print(f"    {op.name}.h: {', '.join(functions)}")
    return 0
