"""What a wrapped op cannot do, it says."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import normgen
from normgen import std
from normgen.jax import wrap

pytestmark = pytest.mark.usefixtures("evaluator")

X = np.arange(1, 9, dtype=np.float32).reshape(2, 4)

REFUSED = {
    "one name is one size": lambda norm: norm(X, X[0, :3]),
    "the input `x` is required": lambda norm: norm(None, X[0]),
    "`x` is a list": lambda norm: norm([1.0, 2.0]),
    "`x` has the dtype complex64": lambda norm: norm(X.astype(np.complex64)),
    "`x` is i32": lambda norm: norm(X.astype(np.int32)),
    "did you mean `eps`": lambda norm: norm(X, epss=1.0),
    "immutable": lambda norm: norm(X, out=X),
    "argnums": lambda norm: norm(X, wrt=("x",)),
    "True or False": lambda norm: norm(X, deterministic="yes"),
    "static_argnames": lambda norm: jax.jit(lambda eps: norm(X, eps=eps))(0.5),
    "jax_enable_x64": lambda norm: norm(X, out_dtype="f64"),
    "symbolic shape": lambda norm: jax.eval_shape(
        norm, jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), np.float32)
    ),
    "takes one op": lambda _: wrap(std),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_call_that_is_refused(message):
    with pytest.raises(normgen.CallError, match=message):
        REFUSED[message](wrap(std.rms_norm))


def test_a_bad_index_on_the_cpu():
    with pytest.raises(Exception, match="BadIndex: embedding: index 2"):
        wrap(std.embedding)(X, jnp.array([2])).block_until_ready()


def test_jax_is_imported_only_by_those_who_ask():
    program = "import sys, normgen; normgen.std.rms_norm; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
