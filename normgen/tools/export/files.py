"""The text of every exported file."""

from collections.abc import Sequence

from normgen.codegen.render import environment, headers
from normgen.codegen.text import Names
from normgen.ir.op import Op
from normgen.resources import TEMPLATES
from normgen.schedule.target import Target
from normgen.tools.builds import Usage, plan_side_by_side
from normgen.tools.export.launchers import launcher_view, launchers
from normgen.tools.export.views import OpView

_FOLDER = TEMPLATES / "export"
_LONGEST_NAME = 100  # file systems stop at 255 bytes
# With the folder on the include path, a header with one of these names would hide the real one.
_TAKEN_FILES = """normgen assert ctype errno fenv float limits locale math signal stdarg stdbool stddef stdint
stdio stdlib string strings time wchar features alloca endian memory"""


def op_views(ops: Sequence[Op], targets: Sequence[Target], usage: Usage) -> list[OpView]:
    functions, files = Names(), Names(_TAKEN_FILES)
    by_op = [launchers(op, targets, usage, functions) for op in ops]
    plan_side_by_side([choice.unit for own in by_op for launcher in own for choice in launcher.choices])
    return [
        OpView(
            files.fresh(op.name[:_LONGEST_NAME].lower()),  # some file systems ignore case
            # A backslash at its end would join the next line to a comment.
            [line.rstrip("\\ \t") for line in op.text.splitlines()],
            list(headers()),
            [launcher_view(op, launcher) for launcher in own],
        )
        for op, own in zip(ops, by_op, strict=True)
    ]


def exported_files(ops: Sequence[OpView]) -> dict[str, str]:
    """By path within the folder."""
    files = {f"include/{name}": text for name, text in headers().items()}
    files |= {f"include/{name}": (_FOLDER / name).read_text("utf-8") for name in ("launch.cuh", "layout.cuh")}
    files["normgen.h"] = (_FOLDER / "normgen.h").read_text("utf-8")
    for op in ops:
        for suffix in ("h", "cu"):
            files[f"{op.name}.{suffix}"] = environment().get_template(f"export/op.{suffix}.j2").render(op=op)
    return files
