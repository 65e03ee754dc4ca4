"""Trains a small JAX model with two normgen ops: as kernels on a GPU, on the evaluator without one."""

import jax
import jax.numpy as jnp

import normgen.jax

batch_norm_relu = normgen.jax.wrap(normgen.std.batch_norm_relu)
rms_norm = normgen.jax.wrap(normgen.std.rms_norm)

WIDTH = 64


def loss(weights, state, x, target):
    # An op that updates state returns the new values, by the names of its inputs.
    hidden, state = batch_norm_relu(x @ weights["up"], weights["scale"], weights["shift"], **state)
    prediction = rms_norm(hidden, weights["gain"], eps=1e-5) @ weights["down"]
    return jnp.mean((prediction - target) ** 2), state


@jax.jit
def step(weights, state, x, target):
    (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(weights, state, x, target)
    return jax.tree.map(lambda weight, gradient: weight - 0.02 * gradient, weights, gradients), state, value


keys = jax.random.split(jax.random.key(0), 2)
x = jax.random.normal(keys[0], (256, 8))
target = x[:, 0] * x[:, 1]
weights = {
    "up": jax.random.normal(keys[1], (8, WIDTH)),
    "scale": jnp.ones(WIDTH),
    "shift": jnp.zeros(WIDTH),
    "gain": jnp.ones(WIDTH),
    "down": jnp.zeros(WIDTH),
}
state = {"running_mean": jnp.zeros(WIDTH), "running_var": jnp.ones(WIDTH)}

for number in range(61):
    weights, state, value = step(weights, state, x, target)
    if number % 20 == 0:
        print(f"step {number:2}  loss {value:.4f}")
