"""docs/language.md says what the checker does, and docs/library.md what `use std` offers."""

import math
import re
from pathlib import Path

import pytest

import normgen
from normgen import frontend
from normgen.diagnostics import MAX_ERRORS
from normgen.frontend import limits
from normgen.frontend.calls import BUILT_INS
from normgen.ir.dtypes import DType
from normgen.ir.ranking import MOST_PLACES
from normgen.resources import STD_FUNCTIONS

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "language.md").read_text(encoding="utf-8")
LIBRARY = (DOCS / "library.md").read_text(encoding="utf-8")


def test_the_examples_check():
    examples = "\n".join(re.findall(r"```norm\n(.*?)```", MANUAL, re.DOTALL))
    ops = frontend.check(examples)
    assert list(ops) == re.findall(r"^(?:op|norm|gather) (\w+)", examples, re.MULTILINE)
    assert len(ops) + sum(len(op.builds) for op in ops.values()) == 21


def test_every_function_and_dtype_is_listed():
    assert {*BUILT_INS, *(dtype.value for dtype in DType)} <= set(re.findall(r"`(\w+)[`(]", MANUAL))


def test_the_functions_of_the_library_are_listed_with_their_parameters():
    declared = re.findall(r"^fn (.*) {", STD_FUNCTIONS.read_text(encoding="utf-8"), re.MULTILINE)
    assert re.findall(r"^\| `(\w+\(.*?\))`", LIBRARY, re.MULTILINE) == declared


def test_the_limits_are_the_real_ones():
    table = MANUAL[MANUAL.index("| what | limit |") :]
    assert re.findall(r"\| (-?\d.*) \|", table) == [
        f"{limits.MAX_FILE_SIZE >> 20} MiB",
        str(limits.MAX_USED_FILES),
        f"{limits.MAX_TOKENS:,}",
        f"{limits.MAX_EXPANSION:,}",
        str(limits.MAX_CALL_DEPTH),
        str(limits.MAX_TOKEN_LENGTH),
        str(limits.MAX_NESTING),
        str(limits.MAX_SIGNATURE),
        str(limits.MAX_AXES),
        str(limits.MAX_TERMS),
        "2^63 - 1",
        f"{limits.MAX_SIZE_STEPS:,}",
        str(limits.MAX_CHAIN),
        str(MOST_PLACES),
        f"2^{limits.MAX_WINDOW_BITS}",
        f"{-limits.MAX_POSITION} to {limits.MAX_POSITION - 1}",
        str(MAX_ERRORS),
    ]


def test_the_scales_that_the_library_page_allocates_are_whole_tiles():
    torch = pytest.importorskip("torch")
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", LIBRARY, re.DOTALL) if "tiles" in block]
    names = {"math": math, "normgen": normgen, "torch": torch, "x": torch.ones(130, 80), "weight": None}
    exec(code, names)
    assert names["scales"].shape == (256 * 8,)
    assert names["scales"].float().count_nonzero() == 130 * 5
