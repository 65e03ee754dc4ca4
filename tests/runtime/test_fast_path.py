"""The fast path fires, and does just what the checks in full would."""

import dataclasses

import numpy as np

import normgen
from normgen.runtime.inspection import with_knobs
from tests.emulator.memory import EmulatedArray
from tests.kernels.harness import cases
from tests.runtime import warm_and_cold
from tests.runtime.specs import numbers, ops
from tests.runtime.warm_and_cold import ABSENT, CHOICES, arguments, fresh_memory, views_of


def view_in(memory, host_memory, view):
    """The same view of the memory's copy on a device."""
    offset = view.ctypes.data - host_memory.ctypes.data
    if isinstance(memory, np.ndarray):
        return view
    if isinstance(memory, EmulatedArray):
        return dataclasses.replace(
            memory, host=np.ndarray(view.shape, view.dtype, memory.host, offset, view.strides)
        )
    return type(memory)(view.shape, view.dtype, memory.data + offset, view.strides)


MORE = {
    "wrt": [ABSENT, None, ["x"], ("w",), "w", ["x", "w"], ["y"]],
    "dy": ["other", "transposed", "w", None],
}


@cases("seed", [0], range(2))
def test_any_sequence_of_calls_gives_warm_what_it_gives_cold(place, seed):
    def outcome(op, step):
        host = fresh_memory()
        memory, views = place.put(host), views_of(host)
        inputs, keywords = arguments(step, lambda name: view_in(memory, host, views[name]))
        if step["wrt"] is ABSENT:
            results = op(*inputs, **keywords)
        else:
            results, pullback = op.vjp(*inputs, wrt=step["wrt"], **keywords)
            gradients = pullback(step["dy"] and view_in(memory, host, views[step["dy"]]))
            results += tuple(each for each in vars(gradients).values() if each is not None)
        return [(each.dtype, each.strides, each.tobytes()) for each in map(place.get, (*results, memory))]

    count = 1500 if isinstance(place.put(fresh_memory()), np.ndarray) else 60
    warm_and_cold.assert_warm_is_cold(seed, count, CHOICES | MORE, outcome)


def test_repeated_calls_of_every_form_take_the_fast_path(place, full_checks):
    scale, drop, track = map(with_knobs, (ops.scale, ops.drop, ops.track))

    def calls(turn):
        x, other, weight, row = (place.put(numbers(*shape)) for shape in [(3, 8), (3, 8), (8,), (5,)])
        scale(x)
        scale(x, weight, factor=turn + 0.5)
        scale(weight=weight, x=x, factor=turn)
        scale(x, None, out=x, sharded=None)
        scale(x, out=[other], deterministic=True, out_dtype=np.float32)
        drop(row, seed=turn, p=0.1 * turn)
        track(x, weight)
        _, pullback = scale.vjp(x, weight, wrt=["x"])
        pullback(other)
        pullback(x, accumulate={"x": other})

    calls(0)
    assert full_checks
    full_checks.clear()
    calls(1)
    assert not full_checks


def test_a_call_that_newer_ones_have_crowded_out_is_not_written_again(monkeypatch):
    embed, table = with_knobs(ops.embed), numbers(5, 4)
    for count in range(20):
        embed(table, np.zeros(count, int))
    monkeypatch.setattr("normgen.runtime.code.PythonCode.define", None)
    assert [len(embed(table, np.zeros(count, int))) for count in range(20)] == list(range(20))


def test_a_negative_zero_after_a_positive_one(place):
    op, x = normgen.loads("op f(x: [N], s = 1.0) -> y { y = x / s }").f, place.put(np.ones(4, "f"))
    assert [place.get(op(x, s=s))[0] for s in (0.0, 0.0, -0.0)] == [np.inf, np.inf, -np.inf]
