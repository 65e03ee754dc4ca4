"""Bad arguments get an error that names the cause, and nothing is written."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import normgen
from tests.runtime.specs import numbers, ops

X, W = numbers(3, 8), numbers(8)
BUFFER = numbers(4, 8)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def repeating_rows():
    return np.lib.stride_tricks.as_strided(numbers(16), (3, 8), (16, 4))


CALLS = {
    "`x` is required": lambda: ops.scale(None, W),
    "got 3 inputs.*factor by keyword": lambda: ops.scale(X, W, 2.0),
    "both by position and by keyword": lambda: ops.scale(X, x=X),
    "did you mean `factor`": lambda: ops.scale(X, factr=1),
    "belongs to `scale.vjp": lambda: ops.scale(X, wrt=("x",)),
    "`factor` must be a real number, not str": lambda: ops.scale(X, factor="2"),
    "`factor` must be a real number, not ndarray": lambda: ops.scale(X, factor=W),
    "`factor` must be a real number, not NoneType": lambda: ops.scale(X, factor=None),
    "pass `seed=`": lambda: ops.drop(W),
    "`seed` must be an integer, not float": lambda: ops.drop(W, seed=1.0),
    "`seed` must be an integer, not bool": lambda: ops.drop(W, seed=True),
    "64-bit": lambda: ops.drop(W, seed=2**63),
    "cannot be -2": lambda: ops.centre(X, G=-2),
    "8 in .* no multiple of G = 3": lambda: ops.centre(X, G=3),
    "no multiple of G = 0": lambda: ops.centre(X, G=0),
    "`deterministic` must be": lambda: ops.scale(X, deterministic="yes"),
    "`x` is a list": lambda: ops.scale([1.0]),
    "MaskedArray": lambda: ops.scale(np.ma.array(X)),
    "`x` has the dtype complex64": lambda: ops.scale(X.astype(np.complex64)),
    "`x` has the dtype >f4": lambda: ops.scale(X.astype(">f4")),
    "not aligned to 4 bytes": lambda: ops.scale(np.zeros(8, "f4, u1")["f0"]),
    "`x` is i32; convert it to f64": lambda: ops.scale(X.astype(np.int32)),
    "`ids` is f32; convert it to i64": lambda: ops.embed(X, W),
    "`x` is u8; convert it to f8e4m3": lambda: ops.widen(W.astype(np.uint8)),
    "0 dimensions, and needs at least 1": lambda: ops.scale(np.zeros((), np.float32)),
    "2 dimensions, and needs 1": lambda: ops.scale(X, X),
    "`D` is 1 in `weight.*but 8 in `x": lambda: ops.scale(X, W[:1]),
    r"`...` is \[1, 3\] in `residual": lambda: ops.add_norm(X, X[None], W),
    "`out_dtype` is 'f8'": lambda: ops.scale(X, out_dtype="f8"),
    r"one for each of \(y, h\)": lambda: ops.add_norm(X, X, W, out=X),
    r"is f32\[4, 8\], and must be f32\[3, 8\]": lambda: ops.scale(X, out=BUFFER),
    r"is f32\[3, 8\], and must be f16": lambda: ops.scale(X, out=X, out_dtype="f16"),
    "for `h` is f64": lambda: ops.add_norm(X, X, W, out=(None, X.astype(np.float64))),
    "`y` is written, but the array is read-only": lambda: ops.scale(X, out=read_only(X)),
    "state `level` is written, but the array is read-only": lambda: ops.track(X, read_only(W)),
    "elements that share memory": lambda: ops.scale(X, out=repeating_rows()),
    "for `y` overlaps `x`": lambda: ops.scale(BUFFER[:3], out=BUFFER[1:]),
    "overlaps `x`; pass the very same view": lambda: ops.scale(X, out=X[::-1]),
    "overlaps `weight`": lambda: ops.scale(X, BUFFER[0], out=BUFFER[:3]),
    "both are written": lambda: ops.add_norm(X, X, W, out=(X, X)),
    "state `level` overlaps `x`": lambda: ops.track(X, X[0]),
    "`vjp` takes no `out=`": lambda: ops.scale.vjp(X, out=X),
    "`z`, which is no input": lambda: ops.scale.vjp(X, wrt=("z",)),
    "`weight`, which is left out": lambda: ops.scale.vjp(X, wrt=("weight",)),
    "`ids`, which is i64": lambda: ops.embed.vjp(X, np.array([0]), wrt="ids"),
    "takes names of inputs": lambda: ops.scale.vjp(X, wrt=[X]),
}


def pull(*gradients, **keywords):
    return ops.add_norm.vjp(X, X, W, wrt=("x", "weight"))[1](*gradients, **keywords)


PULLBACKS = {
    "got 1 gradients": lambda: pull(X),
    "got 3 gradients": lambda: pull(X, X, X),
    r"gradient of `h` has shape \[4, 8\]": lambda: pull(X, BUFFER),
    "gradient of `y` is i32": lambda: pull(X.astype(np.int32), None),
    "gradient of `y` is a float": lambda: pull(1.0, None),
    "`y` is f8e4m3 and takes no gradient": lambda: ops.quantize.vjp(X)[1](X, None),
    "must be a dict": lambda: pull(X, X, accumulate=W),
    "`accumulate` names `residual`": lambda: pull(X, X, accumulate={"residual": X}),
    "accumulator of `weight` has shape": lambda: pull(X, X, accumulate={"weight": X}),
    "accumulator of `weight` is written, but": lambda: pull(X, X, accumulate={"weight": read_only(W)}),
    "accumulator of `weight` overlaps the gradient": lambda: pull(
        BUFFER[:3], X, accumulate={"weight": BUFFER[0]}
    ),
}


@pytest.mark.parametrize("message", CALLS | PULLBACKS)
def test_refusal(message):
    with pytest.raises(normgen.CallError, match=message):
        (CALLS | PULLBACKS)[message]()
    for array in (X, W, BUFFER):
        assert_array_equal(array, numbers(*array.shape))


def test_a_checked_call_does_not_vouch_for_other_addresses():
    buffer = numbers(8, 8)
    ops.scale(buffer[:3], out=buffer[4:7])
    with pytest.raises(normgen.CallError, match="overlaps"):
        ops.scale(buffer[:3], out=buffer[2:5])


def test_an_axis_that_only_an_absent_input_has():
    op = normgen.loads("op f(x: [N], w: [D] = 1) -> (y, z) { y = x; z = w }").f
    with pytest.raises(normgen.CallError, match="size of `D`; pass `w`"):
        op(W)


def test_a_gradient_in_another_place(device):
    with pytest.raises(normgen.CallError, match=r"gradient of `y` is .* but `x` is a NumPy"):
        ops.scale.vjp(X)[1](device.put(X))
