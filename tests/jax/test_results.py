"""Wrapped ops against the float64 reference and its error bounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import normgen
from normgen import std
from normgen.jax import custom_call, wrap
from normgen.tools.verification import Verifier

pytestmark = pytest.mark.usefixtures("either")

OPS = normgen.loads("""
op turned(x: [A, B]) -> y: [B, A] { y = x - mean(x, B) }
op scaled(x: [..., D], mask: bool[...], seed: int[]) -> y { y = dropout(x / l2(x, D), 0.25, seed) * mask }
""")


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def ids(limit, *shape):
    return np.random.default_rng(0).integers(limit, size=shape, dtype=np.int32)


def zero_cotangent(output):
    is_real = jnp.issubdtype(output.dtype, jnp.floating)
    return np.zeros(output.shape, output.dtype if is_real else jax.dtypes.float0)


class AsOperator:
    """Gives a wrapped op the calls that `Verifier` makes. A one-item list stands for a mutable array."""

    def __init__(self, op, verifier):
        self.function, self.verifier = wrap(op), verifier

    def __call__(self, *inputs, **keywords):
        arrays = self._arrays(inputs)
        return self._finish(inputs, *jax.jit(lambda given: self._apply(given, keywords))(arrays))

    def vjp(self, *inputs, wrt, **keywords):
        arrays = self._arrays(inputs)
        chosen = {name: arrays[name] for name in self.verifier.wrt}
        outputs, pullback, state = jax.vjp(
            lambda varied: self._apply(arrays | varied, keywords), chosen, has_aux=True
        )

        def pull(*gradients, accumulate):
            dense = tuple(
                zero_cotangent(output) if gradient is None else gradient[0]
                for output, gradient in zip(outputs, gradients, strict=True)
            )
            return {name: [gradient] for name, gradient in pullback(dense)[0].items()}

        return self._finish(inputs, outputs, state), pull

    def _arrays(self, inputs):
        return {
            tensor.name: box[0] for tensor, box in zip(self.verifier.op.inputs, inputs, strict=True) if box
        }

    def _apply(self, arrays, keywords):
        result = self.function(**arrays, **keywords)
        outputs, state = result if self.verifier.op.updates else (result, {})
        return (outputs,) if len(self.verifier.op.outputs) == 1 else outputs or (), state

    def _finish(self, inputs, outputs, state):
        for tensor, box in zip(self.verifier.op.inputs, inputs, strict=True):
            if tensor.name in state:
                box[0] = state[tensor.name]
        boxes = [[output] for output in jax.block_until_ready(outputs)]
        return boxes[0] if len(boxes) == 1 else boxes


def check(op, *inputs, wrt=None, **keywords):
    verifier = Verifier(
        op, inputs, keywords, lambda a: [jnp.asarray(a)], lambda box: np.array(box[0]), wrt=wrt
    )
    verifier.check_call(AsOperator(op, verifier))
    if verifier.wrt:
        verifier.check_vjp(AsOperator(op, verifier))


def test_two_outputs_in_mixed_dtypes():
    x = normal(3, 37, 128, dtype=bfloat16)
    check(std.add_rms_norm, x, x[::-1].copy(), normal(128), eps=1e-3)


def test_an_input_that_is_left_out_and_one_gradient():
    check(std.layer_norm, normal(9, 33), None, normal(33), wrt=("bias",), out_dtype="f16", deterministic=True)


def test_state_is_returned():
    check(
        std.batch_norm, normal(16, 4, 24, 24), normal(4), normal(4), normal(4), abs(normal(4)), momentum=0.25
    )


def test_an_empty_batch_leaves_state_as_it_was():
    check(std.batch_norm, normal(0, 4, 5), normal(4), normal(4), normal(4), abs(normal(4)))


def test_a_keyword_that_sizes_an_axis():
    check(std.group_norm_silu, normal(2, 12, 5, 8, dtype=np.float16), normal(12), normal(12), groups=3)


def test_a_gather_and_its_scatter():
    check(std.embedding, normal(11, 32, dtype=bfloat16), ids(11, 4, 50))


def test_an_fp8_output():
    check(std.rms_norm_fp8, normal(5, 64), normal(64))


def test_an_output_whose_axes_are_reordered():
    check(OPS.turned, normal(6, 10))


def test_a_mask_and_a_seed_tensor():
    check(OPS.scaled, normal(7, 16), normal(7) > 0, np.array(5, np.int32))


def test_f64():
    with jax.enable_x64(True):
        check(std.rms_norm, normal(4, 24, dtype=np.float64))


@pytest.mark.parametrize("dtype", [float8_e4m3fn, float8_e5m2, np.int16, np.uint8, np.bool_])
def test_a_gather_keeps_the_bits(dtype):
    table, rows = abs(4 * normal(5, 16)).round().astype(dtype), ids(5, 9)
    result = np.asarray(wrap(std.embedding)(jnp.asarray(table), jnp.asarray(rows)))
    assert (result.dtype, result.tobytes()) == (table.dtype, table[rows].tobytes())


def test_the_sign_of_a_zero_parameter_makes_a_new_program(evaluator):
    op = wrap(normgen.loads("op over(x: [N], s) -> y { y = x / s }").over)
    assert [op(jnp.ones(1), s=s)[0] for s in (0.0, -0.0)] == [np.inf, -np.inf]


def test_modules_are_loaded_before_the_program_runs(kernels, monkeypatch):
    x = jnp.ones((3, 40))
    lowered = jax.jit(wrap(std.gemma_rms_norm)).lower(x)
    for device in custom_call.kernel_devices().values():
        monkeypatch.setattr(device, "load", None)
    np.testing.assert_allclose(lowered.compile()(x), 1, rtol=1e-5)


def test_scales_come_back_as_they_were_given(either):
    x, op = jnp.arange(64.0).reshape(2, 32), wrap(std.rms_norm_mxfp8_tiled)
    _, flat = op(x, jnp.zeros(512, jnp.uint8).view(jnp.float8_e8m0fnu))
    _, state = op(x, jnp.zeros((128, 4), jnp.uint8))
    np.testing.assert_array_equal(
        state["scales"], flat["scales"].view(jnp.uint8).reshape(128, 4), strict=True
    )


def test_a_count_of_steps_goes_on_beside_an_empty_input(evaluator):
    spec = "op track(x: [N], steps: [], average: []) { steps <- steps + 1; average <- mean(x, N) }"
    _, state = wrap(normgen.loads(spec).track)(jnp.ones(0), jnp.ones(()), jnp.ones(()))
    assert state == {"steps": 2, "average": 1}
