"""Ops as functions of their float tensors."""

import os

import numpy as np
import torch

import normgen
from normgen.adapters.torch import aten
from normgen.passes.derive import with_gradients
from normgen.runtime.inspection import definition_in
from normgen.runtime.operator import Operator
from tests import constructs
from tests.kernels.random_constructs import random_case_with_parts, random_full_case
from tests.kernels.random_ops import random_case
from tests.std.cases import CASES, as_tensor, as_tuple
from tests.torch.helpers import bound

FIRST = int(os.environ.get("NORMGEN_FUZZ_START", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("NORMGEN_FUZZ_CASES", 12)))


def declaration(op):
    return definition_in(op).op


def derived(op, *step):
    return Operator(definition_in(op).derived(*step))


def example(name):
    """An op of the library or of `constructs`, with arrays in f64 and keywords."""
    if name in CASES:
        return getattr(normgen.std, name), list(CASES[name].arrays().values()), CASES[name].keywords
    arrays, keywords = constructs.arguments(name)
    return constructs.OPS[name], list(map(widened, arrays)), keywords


def random_example(seed):
    case = (random_case, random_full_case, random_case_with_parts)[seed % 3](seed)
    return normgen.loads(case.spec).fuzzed, list(case.inputs.values()), case.keywords


def widened(array):
    return np.array(array, np.float64 if "float" in array.dtype.name and array.itemsize > 1 else None)


EXAMPLES = [*CASES, *constructs.OPS]
WITH_GRADIENTS = [name for name in EXAMPLES if with_gradients(declaration(example(name)[0]))[1]]


def tensors_for(op, arrays, device="cpu"):
    tensors = [as_tensor(array, device) for array in arrays]
    is_packed = (getattr(each.dtype, "is_packed", False) for each in declaration(op).inputs)
    return [
        of.view(torch.float4_e2m1fn_x2) if packed else of
        for of, packed in zip(tensors, is_packed, strict=False)
    ]


def as_function(op, arrays, keywords, device="cpu", call=None):
    """From the inputs that have a gradient to the outputs that do, and leaves for it. State starts afresh."""
    declared, (wrt, outputs) = declaration(op), with_gradients(declaration(op))
    given = dict(zip((each.name for each in declared.inputs), tensors_for(op, arrays, device), strict=False))
    wrt = [name for name in wrt if name in given and name not in declared.updates]

    def function(*leaves):
        inputs = {name: of.clone() if name in declared.updates else of for name, of in given.items()}
        inputs.update(zip(wrt, leaves, strict=True))
        results = as_tuple((call or op)(*inputs.values(), **keywords))
        return tuple(of for of, each in zip(results, declared.outputs, strict=True) if each.name in outputs)

    return function, [given[name].requires_grad_() for name in wrt]


def by_pytorch(op):
    """The op as PyTorch's own operators."""
    return lambda *inputs, **keywords: tuple(aten.call(*bound(op, inputs, keywords)))


def like(tensors, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(each.shape, generator=generator, dtype=torch.float64).to(each) for each in tensors]


def derivatives(function, leaves, order):
    """The outputs, and for each order the gradients of a fixed mix of the results before."""
    found = [function(*leaves)]
    for seed in range(order):
        # Through `asinh`, so that the gradients of the outputs depend on the leaves too.
        loss = sum(
            (each.asinh() * weight).sum()
            for each, weight in zip(found[-1], like(found[-1], seed), strict=True)
        )
        options = {"create_graph": seed + 1 < order, "materialize_grads": True}
        is_constant = not getattr(loss, "requires_grad", False)
        found.append(
            [*map(torch.zeros_like, leaves)] if is_constant else torch.autograd.grad(loss, leaves, **options)
        )
    return found
