"""Derivatives of any order in both modes, and batches, against plain `jax.numpy`."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import normgen
from normgen import std
from normgen.jax import custom_call, wrap
from tests import constructs
from tests.kernels.harness import cases

add_rms_norm = wrap(std.add_rms_norm)


def ours(x, weight):
    y, h = add_rms_norm(jnp.sin(x), x, weight)
    return y + h


def theirs(x, weight):
    h = jnp.sin(x) + x
    return h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6) * weight + h


def _loss(f):
    return lambda x, weight: jnp.sin(f(x, weight)).sum()


def _penalty(f):
    return lambda x, weight: jnp.square(jax.grad(_loss(f))(x, weight)).sum()


def _layers(f):
    return lambda x, weight: jax.lax.scan(lambda h, w: (f(h, w), None), x, jnp.stack([weight, -weight]))[0]


TRANSFORMS = {
    "jvp": lambda f, x, w: jax.jvp(f, (x, w), (jnp.cos(x), jnp.sin(w))),
    "jacfwd": lambda f, x, w: jax.jacfwd(f, (0, 1))(x, w),
    "jacrev": lambda f, x, w: jax.jacrev(f, (0, 1))(x, w),
    "hessian": lambda f, x, w: jax.hessian(_loss(f), (0, 1))(x, w),
    "penalty": lambda f, x, w: jax.grad(_penalty(f), (0, 1))(x, w),
    "third": lambda f, x, w: jax.grad(_penalty(jax.grad(_loss(f))), 1)(x, w),
    "grad of jvp": lambda f, x, w: jax.grad(_loss(lambda x, w: jax.jvp(f, (x, w), (x, w))[1]))(x, w),
    "vmap": lambda f, x, w: jax.vmap(f, (1, None), 2)(jnp.stack([x, jnp.cos(x)], 1), w),
    "vmap of vmap": lambda f, x, w: jax.vmap(jax.vmap(f, (None, 0)), (0, None))(x, jnp.cos(x)),
    "per-sample gradients": lambda f, x, w: jax.vmap(jax.grad(_loss(f), 1), (0, None))(x, w),
    "grad of vmap": lambda f, x, w: jax.grad(_loss(jax.vmap(f, (0, None))), (0, 1))(x, w),
    "penalty through scan and checkpoint": lambda f, x, w: jax.grad(_penalty(_layers(jax.checkpoint(f))))(
        x, w
    ),
    "transposed pullback": lambda f, x, w: jax.linear_transpose(jax.vjp(f, x, w)[1], x)((x, w)),
    "transposed batch of tangents": lambda f, x, w: jax.linear_transpose(
        jax.vmap(jax.linearize(lambda w: f(x, w), w)[1]), x
    )(jnp.stack([x] * len(x))),
}


def _inputs():
    random = np.random.default_rng(0)
    return jnp.asarray(random.normal(size=(3, 8))), jnp.asarray(random.normal(size=8))


def _assert_close(found, expected, tolerance):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), found, expected)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transformation_gives_what_it_gives_for_numpy(evaluator, name):
    with jax.enable_x64():
        run = jax.jit(TRANSFORMS[name], static_argnums=0)
        _assert_close(run(ours, *_inputs()), run(theirs, *_inputs()), 1e-8)


@pytest.mark.parametrize("name", ["jvp", "penalty", "per-sample gradients"])
def test_transformations_run_kernels(kernels, name):
    def fresh(x, weight):  # whose programs have not been compiled for the evaluator
        return sum(op(jnp.sin(x), x, weight))

    op = wrap(std.add_rms_norm)
    _assert_close(TRANSFORMS[name](fresh, *_inputs()), TRANSFORMS[name](theirs, *_inputs()), 2e-3)


@cases("name", ["exchange", "running", "top"], ["centred", "pooled", "pixels"])
def test_each_construct_has_second_derivatives(evaluator, name):
    (first, *others), keywords = constructs.arguments(name, rows=3)
    op = wrap(constructs.OPS[name])

    def function(x):
        return jnp.sin(jax.tree.leaves(op(x, *others, **keywords))[0])

    with jax.enable_x64():
        check_grads(jax.jit(function), (first.astype(np.float64),), order=2, eps=1e-6)


@pytest.mark.parametrize("name", ["store", "exchange", "top", "pack"])
def test_each_element_of_a_batch_gets_its_own_state_and_gradient(evaluator, name):
    (first, *others), keywords = constructs.arguments(name)
    op, batch = wrap(constructs.OPS[name]), np.stack([first, -first[::-1]])

    def function(x):
        results = op(x, *others, **keywords)
        return jnp.sin(jax.tree.leaves(results)[0].astype(jnp.float32)).sum(), results

    both = jax.grad(function, has_aux=True)
    expected = jax.tree.map(lambda *each: jnp.stack(each), *map(both, batch))
    jax.tree.map(np.testing.assert_array_equal, jax.vmap(both)(batch), expected)


def test_a_batch_is_one_call_for_each_pass(evaluator, monkeypatch):
    calls, evaluate = [], custom_call.evaluate_job
    monkeypatch.setattr(
        custom_call,
        "evaluate_job",
        lambda op, job, *rest: calls.append(job.program.name) or evaluate(op, job, *rest),
    )
    jax.block_until_ready(
        jax.vmap(jax.grad(_loss(wrap(std.rms_norm)), 1), (0, None))(jnp.ones((5, 3, 64)), jnp.ones(64))
    )
    assert calls == ["rms_norm", "rms_norm_backward"]


@pytest.mark.parametrize("name", ["instance_norm", "rms_norm", "softmax", "topk_router"])
def test_a_pullback_may_be_taken_out_of_its_batch(evaluator, name):
    x = jax.random.normal(jax.random.key(0), (2, 3, 4, 256))

    def vjp(x):
        y, pullback = jax.vjp(lambda x: jax.tree.leaves(wrap(getattr(std, name))(x))[0], x)
        return jnp.cos(y), pullback

    dy, pullbacks = jax.vmap(vjp)(x)
    expected = jnp.stack([pullback(dy)[0] for dy, pullback in map(vjp, x)])
    sliced = jax.tree.map(lambda leaf: leaf[1], pullbacks)
    np.testing.assert_allclose(sliced(dy[1])[0], expected[1], atol=1e-6)
    mapped = jax.lax.map(lambda each: each[0](each[1])[0], (pullbacks, dy))
    np.testing.assert_allclose(mapped, expected, atol=1e-6)


def test_only_a_linear_op_has_a_transpose(evaluator):
    table, ids = jnp.ones((4, 2)), jnp.array([1, 1, 3])
    (found,) = jax.linear_transpose(lambda table: wrap(std.embedding)(table, ids), table)(jnp.ones((3, 2)))
    np.testing.assert_array_equal(found[:, 0], [0, 2, 0, 1])
    with pytest.raises(normgen.CallError, match="not linear in x"):
        jax.linear_transpose(wrap(std.rms_norm), table)(table)


@pytest.mark.thorough
def test_shard_map_adds_up_the_gradients_of_a_replicated_weight():
    """The count of devices is fixed when JAX starts."""
    script = "from tests.jax.test_derivatives import on_two_devices; on_two_devices()"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def on_two_devices():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    mesh, split = jax.sharding.Mesh(jax.devices(), ("d",)), jax.P("d")
    x, weight = jnp.asarray(np.random.default_rng(0).normal(size=(4, 64))), jnp.linspace(1, 2, 64)
    for check in (True, False):
        sharded = jax.shard_map(ours, mesh=mesh, in_specs=(split, jax.P()), out_specs=split, check_vma=check)
        for transform in (
            lambda f, *each: jax.grad(_loss(f), (0, 1))(*each),
            TRANSFORMS["penalty"],
            TRANSFORMS["jvp"],
        ):
            _assert_close(
                jax.jit(transform, static_argnums=0)(sharded, x, weight), transform(theirs, x, weight), 2e-3
            )

    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))):
        gradient, spread = jax.jit(jax.grad(_loss(wrap(std.rms_norm)), (0, 1))), jax.device_put(x, split)
        _assert_close(gradient(spread, weight), gradient(x, weight), 1e-5)

    def inside(f):
        def body(x, weight):
            return jax.grad(_loss(f), 1)(x, weight), TRANSFORMS["per-sample gradients"](f, x, weight)

        return jax.shard_map(body, mesh=mesh, in_specs=(split, jax.P()), out_specs=(jax.P(), split))(
            x, weight
        )

    _assert_close(inside(ours), inside(theirs), 1e-4)
