"""docs/language.md says what the checker does."""

import re
from pathlib import Path

from normgen import frontend
from normgen.diagnostics import MAX_ERRORS
from normgen.frontend import limits
from normgen.ir.dtypes import DType
from normgen.ir.primitives import PRIMITIVES

MANUAL = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")


def test_the_examples_check():
    examples = "\n".join(re.findall(r"```norm\n(.*?)```", MANUAL, re.DOTALL))
    ops = frontend.check(examples)
    assert list(ops) == re.findall(r"^(?:op|norm|gather) (\w+)", examples, re.MULTILINE)
    assert len(ops) + sum(len(op.builds) for op in ops.values()) == 12


def test_every_function_and_dtype_is_listed():
    functions = {name for name, primitive in PRIMITIVES.items() if primitive.callable_in_spec}
    assert functions | {dtype.value for dtype in DType} <= set(re.findall(r"`(\w+)[`(]", MANUAL))


def test_the_limits_are_the_real_ones():
    table = MANUAL[MANUAL.index("| what | limit |") :]
    assert re.findall(r"\| (-?\d.*) \|", table) == [
        f"{limits.MAX_FILE_SIZE >> 20} MiB",
        f"{limits.MAX_TOKENS:,}",
        str(limits.MAX_TOKEN_LENGTH),
        str(limits.MAX_NESTING),
        str(limits.MAX_SIGNATURE),
        str(limits.MAX_AXES),
        str(limits.MAX_CHAIN),
        f"{-limits.MAX_POSITION} to {limits.MAX_POSITION - 1}",
        str(MAX_ERRORS),
    ]
