"""`normgen.torch.trace`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from normgen.binding.cases import Case, encode
from normgen.errors import CallError, SpecError
from normgen.runtime.inspection import definition_in
from normgen.runtime.library import loads
from normgen.runtime.operator import Operator, restore
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.runs import TensorFacts, TracedCode
from normgen.torch.translation.structure import structured
from normgen.torch.translation.variants import ANY_SIZE, all_cases, extents_of, views_of
from normgen.torch.translation.writer import Spec


def trace(function_or_module: Callable[..., Any], /, *arguments: Any) -> Operator:
    """The op that computes what this PyTorch code does. Its `__doc__` is its spec.

    Its inputs are the tensors in the arguments, then a module's parameters and buffers. A call gives what
    the code would give, or raises `CallError`.
    """
    if not callable(function_or_module):
        raise CallError(f"`trace` takes a function or a module, not {type(function_or_module).__name__}")
    name = getattr(function_or_module, "__name__", type(function_or_module).__name__)
    name = re.sub(
        r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name.replace("<lambda>", "traced")
    ).lower()
    code = TracedCode(function_or_module, name, arguments)
    if not code.tensors():
        raise CallError("`trace` needs example tensors, as in `trace(function, x, weight)`")
    try:
        return _traced(code)
    except Untranslatable as reason:
        raise Untranslatable(f"cannot trace `{name}`: {reason}") from reason.__cause__


def operator_of(spec: Spec) -> Operator:
    return _load(spec.text)


@lru_cache(1024)
def _load(text: str) -> Operator:
    try:
        ops = loads(text)
    except SpecError as error:
        raise Untranslatable(f"the language refuses its formula\n{error}") from None
    return ops[next(iter(ops))]


def _traced(code: TracedCode) -> Operator:
    examples = [TensorFacts.of(name, tensor) for name, tensor in code.tensors()]
    run = code.run(examples)
    if run.case.refusal:
        raise Untranslatable(run.case.refusal) from run.error
    _load(run.case.text)
    # A batch of one is a batch all the same, wherever the code treats a larger one alike.
    count = len(code.given())
    widened = [_widened(each, examples[0]) for each in examples[:count]] + examples[count:]
    if widened != examples and _serves((wide := code.run(widened)).case, examples):
        examples, run = widened, wide
    if not any(value.dtype.is_floating_point and value.dtype.itemsize < 4 for value in run.recorder.shapes):
        code = replace(code, rounds=False)  # a formula with no roundings has none in other dtypes
    code, op = replace(code, template=run.template), definition_in(_load(run.case.text)).op
    traced = restore(op.text, True, "", encode(all_cases(code, examples, run.case, op)))
    return structured(traced, code.arguments, [tensor for _, tensor in code.owned()], run.template)


def _widened(example: TensorFacts, first: TensorFacts) -> TensorFacts:
    """Only a tensor that has all of the first one's leading dimensions shares its sizes of one."""
    shape, leading = example.view.shape, first.view.shape
    shared = len(leading) if shape == leading else len(leading) - 1
    if shared < 1 or shape[:shared] != leading[:shared]:
        return example
    return example.resized([ANY_SIZE if size == 1 and at < shared else size for at, size in enumerate(shape)])


def _serves(case: Case, examples: Sequence[TensorFacts]) -> bool:
    """Whether the case's op takes tensors of the examples' sizes and strides."""
    if case.refusal:
        return False
    try:
        op = definition_in(_load(case.text)).op
        extents_of(op, examples)
    except (Untranslatable, CallError):
        return False
    return case.unmet(views_of(op, examples)) is None
