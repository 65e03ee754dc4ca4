"""How long calls keep the host busy, on arrays so small that the GPU keeps up."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F

import normgen
from benchmarks.harness import gpu
from benchmarks.rows.row import Row
from normgen import std

ROUNDS = 41
CALLS = 100  # few enough that the launch queue never fills
DEPTH = 25  # of a stack
# The module, its arguments and the shape of its input.
STACKS = {
    "batch norm": ("BatchNorm2d", (64,), (8, 64, 14, 14)),
    "batch norm, channels-last": ("BatchNorm2d", (256,), (32, 256, 14, 14)),
    "group norm": ("GroupNorm", (32, 64), (8, 64, 14, 14)),
    "layer norm": ("LayerNorm", (768,), (256, 768)),
    "RMS norm": ("RMSNorm", (768,), (256, 768)),
}
NORM_AND_DROPOUT = """op f(x: [..., D], weight: [D], seed: int) -> y {
    y = dropout(x * rsqrt(mean(x * x, D) + 1e-6) * weight, 0.1, seed)
}"""


def microseconds(calls: Sequence[Callable[[], object]], count: int = CALLS) -> list[float]:
    """The calls take turns, because a machine's speed drifts."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, taken in zip(calls, samples, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                call()
            taken.append((time.perf_counter() - start) * 1e6 / count)
    return [statistics.median(taken) for taken in samples]


def cupy_times(row: Row) -> list[str]:
    op = getattr(std, row.op)
    arrays = [gpu.as_cupy(tensor) for tensor in gpu.make_inputs(row)]
    seeds = [gpu.as_cupy(gpu.make(output)) for output in row.outputs]
    calls = [lambda: op(*arrays), lambda: op.vjp(*arrays), lambda: op.vjp(*arrays)[1](*seeds)]
    return [f"{taken:.1f}" for taken in microseconds(calls)]


def function_times() -> list[list[str]]:
    """Forward calls on 32 x 4096."""
    from normgen.torch import rms_norm  # only here, because it takes seconds to import

    x, residual = torch.randn(2, 32, 4096, device="cuda", dtype=torch.bfloat16)
    weight, seeds = torch.ones_like(x[0]), itertools.count()
    dropped = std.dropout_add_rms_norm

    def theirs() -> object:
        return F.rms_norm(x, (4096,), weight, 1e-6)

    pairs = {
        "`std.rms_norm`": (theirs, lambda: std.rms_norm(x, weight, eps=1e-6)),
        "`normgen.torch.rms_norm`": (theirs, lambda: rms_norm(x, (4096,), weight, 1e-6)),
        "`std.dropout_add_rms_norm`, a new seed each time": (
            lambda: F.rms_norm(F.dropout(x, 0.1) + residual, (4096,), weight, 1e-6),
            lambda: dropped(x, residual, weight, seed=next(seeds)),
        ),
        "RMS norm and dropout with a new seed, against `F.rms_norm` alone": (
            theirs,
            _with_dropout(x, weight),
        ),
    }
    return [_line(name, *microseconds(pair)) for name, pair in pairs.items()]


def _with_dropout(x: torch.Tensor, weight: torch.Tensor) -> Callable[[], object]:
    op, seeds = normgen.loads(NORM_AND_DROPOUT).f, itertools.count()
    return lambda: op(x, weight, seed=next(seeds))


def stack_times(name: str) -> list[list[str]]:
    """Forward and backward, for each module of a stack."""
    kind, arguments, shape = STACKS[name]
    order = torch.channels_last if name.endswith("channels-last") else torch.contiguous_format
    x = torch.randn(shape, device="cuda").contiguous(memory_format=order).requires_grad_()
    cotangent, steps = torch.randn_like(x), []

    def step(model: torch.nn.Module, leaves: list[torch.Tensor]) -> None:
        model(x).backward(cotangent)
        for leaf in leaves:
            leaf.grad = None

    for library in (torch.nn, import_module("normgen.torch")):
        model = torch.nn.Sequential(*(getattr(library, kind)(*arguments) for _ in range(DEPTH))).cuda()
        steps.append(partial(step, model, [x, *model.parameters()]))
    theirs, ours = (taken / DEPTH for taken in microseconds(steps, 2))
    return [_line(f"{name} module, forward and backward", theirs, ours)]


def _line(name: str, theirs: float, ours: float) -> list[str]:
    return [name, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}"]
