"""Wrapped ops among other JAX operations, against the same formula in `jax.numpy`."""

import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import normgen
from normgen import std
from normgen.jax import custom_call, wrap

X, W = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(3, 8, 32), 32])


def plain_rms_norm(x, weight):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def layers(norm):
    return lambda x, w: jax.lax.scan(lambda h, _: (jnp.tanh(h + norm(h, w)), None), x, length=3)[0]


def per_device(norm):
    mesh = jax.sharding.Mesh([jnp.zeros(()).device], ("batch",))
    rows, whole = jax.sharding.PartitionSpec("batch"), jax.sharding.PartitionSpec()
    return jax.shard_map(norm, mesh=mesh, in_specs=(rows, whole), out_specs=rows, check_vma=False)


USES = {
    "between_other_operations": lambda norm: lambda x, w: x + norm(jnp.sin(x), 2 * w),
    "transposed": lambda norm: lambda x, w: norm(x.transpose(1, 0, 2), w).T,
    "sliced": lambda norm: lambda x, w: norm(x.reshape(-1)[1:257].reshape(8, 32), w),
    "vmap": lambda norm: jax.vmap(norm, (0, None)),
    "checkpoint": lambda norm: jax.checkpoint(norm),
    "scan": layers,
    "shard_map": per_device,
}


@pytest.mark.parametrize("use", USES)
def test_jit_of_grad(either, use):
    def results(norm):
        function = USES[use](norm)
        return jax.jit(jax.value_and_grad(lambda x, w: jnp.sum(jnp.cos(function(x, w))), (0, 1)))(X, W)

    found, expected = results(wrap(std.rms_norm)), results(plain_rms_norm)
    for actual, right in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual, right, atol=1e-5 * np.abs(right).max())


def test_only_what_is_asked_for_is_computed_and_traced_once(either, monkeypatch):
    jobs, create = [], custom_call._Callback.__init__
    monkeypatch.setattr(
        custom_call._Callback,
        "__init__",
        lambda self, plans, job, *rest: jobs.append(job) or create(self, plans, job, *rest),
    )
    add_rms_norm = wrap(std.add_rms_norm)
    for _ in range(3):
        jax.grad(lambda w: add_rms_norm(X, X, w)[0].sum())(jnp.asarray(W)).block_until_ready()
    (backward,) = [job.program for job in jobs if job.recipe.backward]
    assert list(backward.stores) == ["d.weight"]
    assert "d.h" not in backward.tensors


def test_no_gradient_flows_through_new_state(either):
    def new_mean(x):
        return wrap(std.batch_norm)(x, None, None, jnp.zeros(8), jnp.ones(8))[1]["running_mean"].sum()

    assert not jax.grad(new_mean)(jnp.asarray(X)).any()


def test_kernels_do_not_fall_back_on_the_evaluator(kernels, monkeypatch):
    monkeypatch.delattr(custom_call, "evaluate_job")
    np.testing.assert_allclose(wrap(std.rms_norm)(X, W), plain_rms_norm(X, W), rtol=1e-5)


def test_a_kernel_reports_a_bad_index_once(kernels):
    embedding = wrap(std.embedding)
    rows = np.asarray(embedding(X[0], jnp.array([1, 8])))
    assert (rows[0] == X[0, 1]).all() and np.isnan(rows[1]).all()
    with pytest.raises(normgen.BadIndex, match="index 8 is outside an axis of size 8"):
        normgen.synchronize()
    assert (embedding(X[0], jnp.array([1, 7])) == X[0, [1, 7]]).all()


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "jax_training.py"))
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 2


def test_the_manual():
    manual, names = (Path(__file__).parents[2] / "docs" / "jax.md").read_text(), {}
    exec("".join(re.findall("```python\n(.*?)```", manual, re.S)), names)
    np.testing.assert_allclose(names["gradient"], 16, rtol=1e-4)
    np.testing.assert_allclose(names["state"]["running_mean"], 0.1)
    assert names["images"].shape == (8, 16, 16, 64) and 0 < (names["h"] == 1).mean() < 0.25


def test_buffers_that_xla_has_not_aligned_get_kernels_of_their_own(kernels, monkeypatch):
    monkeypatch.setattr(custom_call, "VECTOR_BYTES", 2**61 - 1)  # no address is a multiple of it
    np.testing.assert_allclose(wrap(std.rms_norm)(X, W), plain_rms_norm(X, W), atol=1e-5)
