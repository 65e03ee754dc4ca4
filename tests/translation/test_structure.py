"""Traced code that takes containers or complex tensors, or returns more than tensors."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import normgen
from normgen.torch import trace
from tests.offload.support import step
from tests.translation.test_assumptions import normal


def modulated(x, table, pair):
    return x * table["scale"] ** table["power"] - table["shift"] + pair[0] / pair[1][0]


def arguments(*shape):
    table = {"scale": normal(shape[-1]), "power": 2, "shift": normal(shape[-1])}
    return normal(*shape), table, (normal(*shape), [normal(1)])


def rotated(x, phases):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * phases).flatten(-2)


def windows(x):
    padded = F.pad(x, (0, -x.shape[1] % 4))
    return {"windows": padded.view(-1, 4), "sizes": (padded.shape, x.shape[1] // 2), "mask": None}


def test_containers_come_as_they_did_or_unpacked():
    op, (x, table, pair) = trace(modulated, *arguments(2, 3)), arguments(4, 5)
    expected = modulated(x, table, pair)
    assert_close(op(x, table, pair), expected)
    assert_close(op(x, dict(reversed(table.items())), list(pair)), expected)
    assert_close(op(x, table["scale"], table["shift"], pair[0], pair[1][0]), expected)


def test_a_container_that_holds_other_things_is_refused():
    op, (x, table, pair) = trace(modulated, *arguments(2, 3)), arguments(4, 5)
    with pytest.raises(normgen.CallError, match="fixed at 2"):
        op(x, table | {"power": 3}, pair)
    with pytest.raises(normgen.CallError, match="what its example did"):
        op(x, table, (*pair, x))


def test_code_that_changes_its_container_is_refused():
    def cached(x, cache):
        cache["last"] = x * cache["last"]
        return x + 1

    with pytest.raises(normgen.Error, match="changes a list or dictionary"):
        trace(cached, normal(3), cache := {"last": (last := normal(3))})
    assert cache["last"] is last


def test_a_complex_input_stays_complex():
    op = trace(rotated, normal(2, 8), torch.complex(normal(4), normal(4)))
    inputs = normal(3, 6).requires_grad_(), torch.complex(normal(3), normal(3)).requires_grad_()
    assert_close(step(op, inputs), step(rotated, inputs))
    assert_close(op(inputs[0], phases=inputs[1].conj()), rotated(inputs[0], inputs[1].conj()))
    with pytest.raises(normgen.CallError, match="must be complex"):
        op(inputs[0], normal(3, 2))


def test_a_complex_result():
    def code(angles):
        return torch.polar(torch.ones_like(angles), angles) * 0.5

    assert_close(trace(code, normal(2, 3))(angles := normal(4, 5)), code(angles))


def test_sizes_and_constants_come_back_in_their_containers():
    op = trace(windows, normal(2, 6))
    for x in (normal(3, 8), normal(5, 9)):
        assert_close(op(x), windows(x))


@pytest.mark.parametrize(
    "code, make",
    [
        (modulated, arguments),
        (rotated, lambda *shape: (normal(*shape), torch.complex(*normal(2, shape[-1] // 2)))),
        (windows, lambda *shape: (normal(*shape),)),
    ],
)
def test_it_can_be_pickled_and_compiled(code, make):
    op, inputs = trace(code, *make(2, 6)), make(3, 10)
    copy = pickle.loads(pickle.dumps(op))
    assert copy == op and hash(copy) == hash(op)
    torch.compiler.reset()
    compiled = torch.compile(lambda *given: copy(*given), backend="aot_eager", fullgraph=True)
    assert_close(compiled(*inputs), code(*inputs))
