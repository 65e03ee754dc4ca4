"""Which calls XLA may record in a CUDA graph, and that a replay is right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import normgen
from normgen import std
from normgen.jax import custom_call, wrap

X = np.random.default_rng(0).standard_normal((600, 256), np.float32)
IDS = np.arange(4, dtype=np.int32)
PADDED = normgen.loads(
    "op padded(table: [V, D], ids: int[T]) -> y: [T, D] { y = table[V = ids else 0] }"
).padded

CALLS = {
    "a norm": (True, std.rms_norm, [X]),
    "a gather with an `else`": (True, PADDED, [X, IDS]),
    "a gather that may meet a bad index": (False, std.embedding, [X, IDS]),
    "a call with nothing to launch": (False, std.rms_norm, [X[:0]]),
}


@pytest.mark.parametrize("case", CALLS)
def test_xla_is_told_whether_it_may_record(kernels, case):
    expected, op, arrays = CALLS[case]
    lowered = jax.jit(wrap(op)).trace(*arrays).lower(lowering_platforms=("cuda",))
    assert ("callback_cmd_buffer" in lowered.as_text()) == expected


def loss(norm, x, weight, seed):
    def layer(h, number):
        y, h = norm(jnp.tanh(h), h, weight, seed=seed + number)
        return y + h, None

    for number in range(3):
        x, _ = layer(x, number)
    x = jax.lax.cond(seed % 2, lambda h: layer(h, 3)[0], lambda h: h, x)
    return jnp.sin(jax.lax.scan(layer, x, jnp.arange(4, 6))[0]).mean()


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs JAX's CUDA plugin")
def test_a_replay_runs_no_python_and_reads_the_new_inputs(monkeypatch):
    launches, launch = [], custom_call._Callback._launch
    monkeypatch.setattr(custom_call._Callback, "_launch", lambda *each: launches.append(1) or launch(*each))
    norm = wrap(std.dropout_add_layer_norm)
    step = jax.value_and_grad(lambda *each: loss(norm, *each), (0, 1))
    recorded = jax.jit(step, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    plain = jax.jit(step, compiler_options={"xla_gpu_enable_command_buffer": ""})
    counts = {recorded: [], plain: []}
    for seed in range(8):
        results = []
        for program, seen in counts.items():
            launches.clear()
            results.append([np.array(each) for each in jax.tree.leaves(program(X + seed, X[seed], seed))])
            seen.append(len(launches))
        for found, expected in zip(*results, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())
    assert min(counts[recorded]) == 0 < min(counts[plain]), list(counts.values())
