"""`torch.ops.normgen.call`, which stands for a whole call in an exported program.

It says nothing of what is saved for backward, so the program holds in later releases, and whichever
gradients its user wants. Run or decomposed, it is the call again.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch

from normgen.adapters.torch.derived import Bound
from normgen.adapters.torch.torch_ops import LIBRARY, encode_parameters, parameters_of, read_and_written
from normgen.binding.signature import Options
from normgen.ir.dtypes import DType
from normgen.runtime.definition import definition_in_any_release

# `names` are those of `read` and then of `written`, which has the state and any `out=`. The others come back.
LIBRARY.define(
    "call(str op, Tensor[] read, Tensor(a!)[] written, str names, float[] reals, SymInt[] integers, "
    "str out_dtype, bool deterministic) -> Tensor[]"
)
_is_inside = ContextVar("is_inside", default=False)


def is_wanted(bound: Bound) -> bool:
    return torch.compiler.is_exporting() and not _is_inside.get() and bound.definition.sharding is None


def call(bound: Bound, tensors: Sequence[Any]) -> list[torch.Tensor]:
    definition, options = bound.definition, bound.options
    op, given = definition.op, definition.signature.by_name(tensors)
    read, written = read_and_written(definition, given)
    settings = *encode_parameters(op, bound.parameters), str(options.out_dtype or ""), options.deterministic
    lists = [*read.values()], [*written.values()], " ".join(read | written)
    fresh = iter(torch.ops.normgen.call(definition.handle, *lists, *settings))
    return [given[output.name] if output.name in given else next(fresh) for output in op.outputs]


def _call(handle: str, read: list[Any], written: list[Any], names: str, *settings: Any) -> list[torch.Tensor]:
    definition, given = (
        definition_in_any_release(handle),
        dict(zip(names.split(), read + written, strict=True)),
    )
    op, (out_dtype, deterministic) = definition.op, settings[2:]
    options = Options(None, DType(out_dtype) if out_dtype else None, deterministic)
    outputs = [output.name for output in op.outputs]
    out = None if given.keys().isdisjoint(outputs) else [given.get(name) for name in outputs]
    token = _is_inside.set(True)
    try:
        bound = Bound(definition, parameters_of(op, settings), options)
        results = bound([given.get(each.name) for each in op.inputs], out=out)
    finally:
        _is_inside.reset(token)
    fresh = [result for name, result in zip(outputs, results, strict=True) if name not in given]
    return fresh or [torch.empty(0)]  # PyTorch cannot load a program with an empty list


LIBRARY.impl("call", _call, "CompositeImplicitAutograd")
