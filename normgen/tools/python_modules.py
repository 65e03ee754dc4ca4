"""The Python files of a compiled package. No name or comment of the spec can break them."""

import keyword
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from textwrap import indent

from normgen.ir.dtypes import Kind
from normgen.ir.op import Op

_NOTICE = "Written by `normgen compile`, which will overwrite any change."

_INIT = f'''"""Compiled ops. {_NOTICE}"""

import normgen as _normgen

from . import _signatures

_ops = _normgen.load(__path__[0])

'''
_USED_BY_INIT = {"_normgen", "_signatures", "_ops"}

_SIGNATURES = f'''"""The types of the ops. {_NOTICE}"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from normgen import Pullback

Array = TypeVar("Array")
'''


def python_name(name: str, taken: Collection[str] = ()) -> str:
    """The name, with `_` for whatever Python forbids, and then after it until it is free."""
    name = "".join(
        letter if f"_{letter}".isidentifier() else "_" for letter in unicodedata.normalize("NFKC", name)
    )
    if not name.isidentifier():
        name = f"_{name}"
    if name.startswith("__"):  # Python's own, or mangled in a class
        name = f"_{name.lstrip('_')}"
    while keyword.iskeyword(name) or name in taken:
        name += "_"
    return name


def exported_names(ops: Iterable[Op]) -> dict[str, str]:
    """What the package calls each op."""
    return _python_names([op.name for op in ops], _USED_BY_INIT)


def python_modules(ops: Sequence[Op]) -> dict[str, str]:
    names = exported_names(ops)
    exports = [f'{names[op.name]}: _signatures.Op_{names[op.name]} = _ops["{op.name}"]\n' for op in ops]
    listed = [f'    "{name}",\n' for name in sorted(names.values())]
    return {
        "__init__.py": "".join([_INIT, *exports, "\n__all__ = [\n", *listed, "]\n"]),
        "_signatures.py": "\n\n".join([_SIGNATURES, *(_protocol(op, names[op.name]) for op in ops)]),
        "py.typed": "",
    }


def _python_names(names: Sequence[str], reserved: Collection[str] = ()) -> dict[str, str]:
    """Names that Python allows stay as they are, whatever the others turn into."""
    chosen = {name: name for name in names if python_name(name, reserved) == name}
    for name in names:
        if name not in chosen:
            chosen[name] = python_name(name, {*reserved, *chosen.values()})
    return chosen


def _protocol(op: Op, name: str) -> str:
    result = "Array" if len(op.outputs) == 1 else f"tuple[{', '.join(['Array'] * len(op.outputs))}]"
    result = result if op.outputs else "None"
    text = op.text.strip().replace("\\", "\\\\").replace('"', '\\"')
    wrt = "wrt: Iterable[str] | None = None"
    has_arch = "arch" in [each.name for each in op.inputs] + [each.name for each in op.parameters]
    arch = [] if has_arch else ["arch: str | int | None = None"]
    parts = [
        f'"""\n{text}\n"""\n',
        _method(op, "__call__", ["out: Any = None"], result),
        _method(op, "vjp", [wrt], f"tuple[{result}, Pullback]"),
        _method(op, "explain", ["out: Any = None", wrt, *arch], "list[dict[str, Any]]"),
    ]
    return f"class Op_{name}(Protocol):\n" + indent("\n".join(parts), "    ")


def _method(op: Op, method: str, own_keywords: list[str], result: str) -> str:
    names = _python_names([tensor.name for tensor in op.inputs] + [p.name for p in op.parameters])
    receiver = python_name("self", names.values())
    # An input may go without a default in Python only if all before it do.
    required = max((place for place, tensor in enumerate(op.inputs, 1) if tensor.default is None), default=0)
    arguments = [receiver]
    for place, tensor in enumerate(op.inputs):
        kind = "Any" if place else "Array"
        arguments.append(f"{names[tensor.name]}: {kind}" + (" = ..." if place >= required else ""))
    # What had to be renamed cannot be passed under its new name.
    renamed = [place for place, tensor in enumerate(op.inputs, 1) if names[tensor.name] != tensor.name]
    arguments.insert(1 + max(renamed, default=0), "/")
    arguments.append("*")
    for parameter in op.parameters:
        if names[parameter.name] == parameter.name:
            kind = "int" if parameter.kind is Kind.INT else "float"
            arguments.append(f"{parameter.name}: {kind}" + ("" if parameter.default is None else " = ..."))
    arguments += [*own_keywords, "out_dtype: Any = None", "deterministic: bool = False"]
    if any(name != written for name, written in names.items()):
        arguments.append(f"**{python_name('keywords', names.values())}: Any")
    return (
        f"def {method}(\n" + "".join(f"    {argument},\n" for argument in arguments) + f") -> {result}: ...\n"
    )
