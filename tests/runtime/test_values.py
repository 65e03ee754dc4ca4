"""An op is a value, and its text is its identity."""

import copy
import inspect
import multiprocessing
import pickle
import pydoc
from concurrent.futures import ProcessPoolExecutor

import pytest
from numpy.testing import assert_array_equal

import normgen
from normgen import std
from tests.runtime.specs import TEXT, numbers, ops


@pytest.mark.parametrize("name", dir(std))
def test_every_op_of_the_library_is_pickled_whole(name):
    op = getattr(std, name)
    again = pickle.loads(pickle.dumps(op))
    assert (again, hash(again), inspect.signature(again)) == (op, hash(op), inspect.signature(op))


def test_ops_differ_by_their_text():
    other = normgen.loads(TEXT.replace("factor = 2", "factor = 3"))
    assert ops.scale != other.scale and ops.swap == other.swap and ops.scale != "scale"


def test_an_op_that_has_run_is_copied(place):
    x = numbers(3, 8)
    ops.scale(place.put(x))
    for again in (copy.copy(ops.scale), copy.deepcopy(ops).scale, pickle.loads(pickle.dumps(ops)).scale):
        assert_array_equal(place.get(again(place.put(x))), 2 * x)


def test_an_op_goes_to_a_spawned_worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        assert_array_equal(worker.submit(ops.scale, numbers(3, 8), factor=4).result(), 4 * numbers(3, 8))


def test_the_pickle_of_0_2_opens():
    text = "op f(x: [N]) -> y {\n    y = 3 * x\n}"
    stored = b"cnormgen.runtime.operator\nrestore\n(V%s\nI01\nV\ntR." % text.replace("\n", r"\u000a").encode()
    assert_array_equal(pickle.loads(stored)(numbers(4)), 3 * numbers(4))


@pytest.mark.parametrize(
    ("header", "start"),
    [
        ("x: [D], w: [D] = 1, seed: int, eps = 0.5", "(x, w=None, *, seed, eps=0.5, out=None, "),
        ("x: [D], w: [D] = 1, mean: [D]", "(x, w, mean, *, out=None, "),
        ("x: [D], in: [D], w: [D] = 1, lambda = 2", "(x, in, /, w=None, *, out=None, "),
    ],
)
def test_the_signature(header, start):
    signature = inspect.signature(normgen.loads(f"op f({header}) -> y {{ y = x }}").f)
    assert str(signature).startswith(start + "out_dtype=None, deterministic=False, sharded=None")
    assert ("**" in str(signature)) == ("lambda" in header)


def test_help_shows_the_formula():
    assert "y = x * weight * factor" in pydoc.render_doc(ops.scale)
    assert "vjp" in pydoc.render_doc(normgen.Operator, renderer=pydoc.plaintext)
