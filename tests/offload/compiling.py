"""Compiles with the backend, and compares with the plain code."""

import copy
import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import torch

import normgen.torch  # noqa: F401  (it registers the backend)
from normgen.torch.report import Report
from tests.offload.support import assert_same, randomised, step

EVERYWHERE = {"normgen.everywhere": True}


def compiled(function, fullgraph=True, **options):
    return torch.compile(function, backend="normgen", options=EVERYWHERE, fullgraph=fullgraph, **options)


class Log(BufferingHandler):
    """What the backend has logged."""

    @property
    def reports(self):
        return [value for record in self.buffer for value in record.args if isinstance(value, Report)]

    @property
    def ops(self):
        return [title for report in self.reports for title in report.swapped.values()]

    @property
    def left(self):
        return [reason for report in self.reports for reason in report.left.values()]

    @property
    def text(self):
        return "\n".join(record.getMessage() for record in self.buffer)


@contextmanager
def logged():
    logger, log = logging.getLogger("normgen.torch"), Log(capacity=10_000)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(log)
    try:
        yield log
    finally:
        logger.removeHandler(log)
        logger.setLevel(level)


def strides(tensor):
    return tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1)


def check(function, inputs, tolerance=None, **options):
    """Results, their strides, and gradients. Gives the log."""
    with logged() as log:
        actual = step(compiled(function, **options), inputs)
    expected = step(function, inputs)
    assert_same(actual, expected, tolerance)
    results = len(actual) - sum(getattr(tensor, "requires_grad", False) for tensor in inputs)
    assert list(map(strides, actual[:results])) == list(map(strides, expected[:results]))
    return log


def check_module(module, *inputs, tolerance=2e-4, compile=compiled, **options):
    """As `check`, with the module's state afterwards."""
    original = randomised(module)
    twin = copy.deepcopy(original)
    with logged() as log:
        actual = step(compile(twin, **options), inputs, twin.parameters())
    expected = step(original, inputs, original.parameters())
    assert_same(actual, expected, tolerance)
    assert strides(actual[0]) == strides(expected[0])
    torch.testing.assert_close(twin.state_dict(), original.state_dict(), rtol=tolerance, atol=tolerance)
    return log
