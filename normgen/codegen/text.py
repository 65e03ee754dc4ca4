"""Turning users' names, statements and numbers into C that cannot mean anything else."""

import math
import re

import numpy as np

from normgen.ir.dtypes import DType, Kind

C_TYPES = {
    DType.F64: "double",
    DType.F32: "float",
    DType.F16: "ng::f16",
    DType.BF16: "ng::bf16",
    DType.F8E4M3: "ng::f8e4m3",
    DType.F8E5M2: "ng::f8e5m2",
    DType.F8E8M0: "ng::f8e8m0",
    DType.F4E2M1: "ng::f4e2m1",
    DType.I64: "ng::i64",
    DType.I32: "int",
    DType.I16: "short",
    DType.I8: "signed char",
    DType.U8: "unsigned char",
    DType.BOOL: "bool",
}

_LANGUAGE = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
char32_t class compl concept const consteval constexpr constinit const_cast continue co_await co_return
co_yield decltype default delete do double dynamic_cast else enum explicit export extern false float for
friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
protected public register reinterpret_cast requires restrict return short signed sizeof static
static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename
typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
threadIdx blockIdx blockDim gridDim warpSize assert errno linux unix math_errhandling offsetof"""
_SKELETON = """ng i j tile slot step turn prefetched_steps prefetch scratch scan_scratch team
cluster table cells shared block job own_job work steps_ahead again is_last_read
THREADS PACKS VECTOR_WIDTH DEPTH"""
_LONGEST_COMMENT = 240  # a statement is quoted beside each of its reductions


def identifier(name: str) -> str:
    """The name as a C identifier, which no macro has: those are in capitals or start with `_`."""
    text = re.sub(r"[^A-Za-z0-9]+", "_", name.replace("d.", "d", 1) if name.startswith("d.") else name).strip(
        "_"
    )
    if not text[:1].isalpha() or text.startswith(("cuda", "CU")):
        text = f"v{text}"
    return text.lower() if len(text) > 2 and re.match(r"[A-Z][A-Z0-9_]", text) else text


class Names:
    """Hands out each identifier once, and none of the words in `taken`."""

    def __init__(self, taken: str = _SKELETON) -> None:
        self._taken = set(f"{_LANGUAGE} {taken}".split())
        self._next: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        name = base = identifier(hint)
        while name in self._taken:
            self._next[base] = self._next.get(base, 1) + 1
            name = f"{base}{self._next[base]}"
        self._taken.add(name)
        return name


def comment(text: str) -> str:
    """One line of printable ASCII, with no backslash (or trigraph for one) to join it to the next."""
    if len(text) > _LONGEST_COMMENT:
        text = f"{text[:_LONGEST_COMMENT]} ..."
    return "// " + re.sub(r"[^ -~]|[\\?]", " ", text).strip()


def literal(value: bool | int | float, kind: Kind, real: DType) -> str:
    if kind is Kind.BOOL:
        return "true" if value else "false"
    if kind is Kind.INT:
        return "(-9223372036854775807LL - 1)" if value == -(2**63) else f"{int(value)}LL"
    with np.errstate(over="ignore"):
        number = real.numpy.type(value)
    if math.isfinite(number):
        return str(number) + ("f" if real is DType.F32 else "")
    text = "ng::nan()" if math.isnan(number) else "ng::infinity()" if number > 0 else "-ng::infinity()"
    return text if real is DType.F32 else f"double({text})"


def grouped(text: str) -> str:
    """The expression in parentheses, unless it is one term already."""
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if depth == 0 and character in " -!":
            return f"({text})"
    return text


def add(*terms: str) -> str:
    return " + ".join(term for term in terms if term != "0") or "0"


def multiply(left: str, right: str) -> str:
    if "0" in (left, right):
        return "0"
    if "1" in (left, right):
        return right if left == "1" else left
    return f"{grouped(left)} * {grouped(right)}"


def both(*conditions: str) -> str:
    return " && ".join(dict.fromkeys(condition for condition in conditions if condition != "true")) or "true"


def guarded(condition: str, statement: str) -> str:
    return statement if condition == "true" else f"if ({condition}) {statement}"
