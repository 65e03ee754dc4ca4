"""What calls and pullbacks return and write, on the reference evaluator and on kernels alike."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import normgen
from tests.devices import buffer_of
from tests.runtime.specs import numbers, ops


def test_keywords_change_between_repeated_calls(place):
    x = numbers(3, 8)
    given = place.put(x)
    for factor in (2, 0.5, np.float32(-3)):
        assert_array_equal(place.get(ops.scale(given, factor=factor)), x * factor)
    assert_array_equal(place.get(ops.scale(given)), x * 2)


def test_inputs_may_be_named_or_left_out(place):
    x, weight = numbers(3, 8), numbers(8)
    assert_array_equal(place.get(ops.scale(weight=place.put(weight), x=place.put(x))), x * weight * 2)
    assert_array_equal(place.get(ops.scale(place.put(x), None)), x * 2)


def test_a_parameter_that_sizes_an_axis_is_part_of_the_call(place):
    x = numbers(2, 8, 4)
    for groups in (2, 4):
        grouped = x.reshape(2, groups, -1)
        expected = (grouped - grouped.mean(-1, keepdims=True)).reshape(x.shape)
        assert_array_equal(place.get(ops.centre(place.put(x), G=groups)), expected)


def test_results_and_gradients_lie_like_the_input(place):
    x = numbers(2, 3, 5, 4).transpose(0, 3, 1, 2)
    y, pullback = ops.centre.vjp(place.put(x))
    assert place.get(y).strides == x.strides
    assert place.get(pullback(place.put(numbers(*x.shape))).x).strides == x.strides


def test_results_of_sliced_or_broadcast_inputs_have_no_gaps():
    for x in (numbers(4, 24)[::-1, 8:16], np.broadcast_to(numbers(8), (4, 8))):
        assert ops.scale(x).flags.c_contiguous


@pytest.mark.parametrize("spelling", ["bf16", "bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_out_dtype_sets_only_outputs_that_declare_none(spelling):
    y, h = ops.add_norm(numbers(2, 8), numbers(2, 8), numbers(8), out_dtype=spelling)
    assert (y.dtype, h.dtype) == (ml_dtypes.bfloat16, np.float32)


def test_an_out_array_sets_the_dtype_and_keeps_its_gaps(place):
    x, buffer = numbers(3, 8), np.full((3, 16), 99, np.float16)
    out = place.put(buffer[:, ::2])
    assert ops.scale(place.put(x), out=out) is out
    found = place.get(out)
    assert_array_equal(found, x * 2)
    assert_array_equal(np.lib.stride_tricks.as_strided(found, (3, 15), buffer.strides)[:, 1::2], 99)


def test_in_place_gives_the_same_result(place):
    def arguments():
        return [place.put(values) for values in (numbers(5, 16), numbers(5, 16, seed=1), numbers(16))]

    expected = [place.get(result) for result in ops.add_norm(*arguments())]
    x, residual, weight = arguments()
    y, h = ops.add_norm(x, residual, weight, out=(x, residual))
    assert y is x and h is residual
    assert_array_equal(place.get(x), expected[0])
    assert_array_equal(place.get(residual), expected[1])


@pytest.mark.parametrize("columns", [slice(None), slice(1, None, 2)])
def test_in_place_over_a_gathered_input(place, columns):
    values = numbers(300, 16)[:, columns]
    expected, x = values[::-1].copy(), place.put(values)
    ops.reverse(x, out=x)
    assert_array_equal(place.get(x), expected)


def test_outputs_may_trade_places_with_inputs(place):
    a, b = place.put(numbers(40)), place.put(numbers(40, seed=1))
    ops.swap(a, b, out=(a, b))
    assert_array_equal(place.get(a), numbers(40, seed=1))
    assert_array_equal(place.get(b), numbers(40))


def test_slices_of_one_buffer_are_apart():
    fused = numbers(2, 5, 48)
    q, k = fused[..., :16], fused[..., 16:32]
    ops.scale(q, out=k)
    assert_array_equal(k, numbers(2, 5, 48)[..., :16] * 2)


def test_state_is_read_before_it_is_written(place):
    x, before = numbers(6, 4), numbers(4, seed=1)
    level = place.put(before.copy())
    y, pullback = ops.track.vjp(place.put(x), level)
    assert_array_equal(place.get(y), x * before)
    assert_array_equal(place.get(level), before + x.sum(0) / 2)
    ops.track(place.put(x), level)
    assert_array_equal(place.get(pullback(place.put(x)).x), x * before)


def test_state_is_kept_when_the_first_input_is_empty(place):
    op = normgen.loads("op f(x: [N, C], s: [C]) -> y { y = x + s; s <- mean(x, N) }").f
    state = place.put(numbers(4))
    assert place.get(op(place.put(numbers(0, 4)), state)).shape == (0, 4)
    assert_array_equal(place.get(state), numbers(4))


def test_a_pullback_refuses_state_that_a_later_call_updated(place):
    x, level = place.put(numbers(6, 4)), place.put(numbers(4))
    y, pullback = ops.scale.vjp(x, level)
    ops.track(x, level)
    with pytest.raises(normgen.CallError, match="`weight` as it was"):
        pullback(y)


def test_wrt_limits_the_gradients(place):
    x, weight, dy = numbers(3, 8), numbers(8), numbers(3, 8, seed=1)
    _, pullback = ops.scale.vjp(place.put(x), place.put(weight), wrt=("weight",), factor=3)
    gradients = pullback(place.put(dy))
    assert gradients.x is None
    assert_array_equal(place.get(gradients["weight"]), (x * dy).sum(0) * 3)


def test_none_is_a_zero_gradient(place):
    _, pullback = ops.scale.vjp(place.put(numbers(3, 8)))
    assert_array_equal(place.get(pullback(None).x), np.zeros((3, 8)))


def test_accumulate_adds_into_a_wider_array(place):
    x, weight = numbers(3, 8, dtype=np.float16), numbers(8, dtype=np.float16)
    total = place.put(np.full(8, 4097, np.float32))
    _, pullback = ops.scale.vjp(place.put(x), place.put(weight))
    for _ in range(2):
        assert pullback(place.put(np.ones_like(x)), accumulate={"weight": total}).weight is total
    assert_array_equal(place.get(total), 4097 + 4 * x.astype(np.float32).sum(0))


def test_gathers_keep_the_dtype_and_the_bits(place):
    table = np.array([[0x7FC1, 0x8000], [0x7F81, 1]], np.uint16).view(ml_dtypes.bfloat16)
    y = place.get(ops.embed(place.put(table), place.put(np.array([1, 0, 1], np.int32))))
    assert y.dtype == table.dtype
    assert_array_equal(y.view(np.uint16), table.view(np.uint16)[[1, 0, 1]])


def test_fp8_goes_out_and_comes_in(place):
    x = numbers(1, 8)
    y, top = ops.quantize(place.put(x))
    assert_array_equal(place.get(top), x.max(1, keepdims=True))
    fp8 = place.get(y).view(ml_dtypes.float8_e4m3fn)[0]
    assert_array_equal(place.get(ops.widen(place.put(fp8))), x[0] * 2)


def test_a_bad_index_on_the_cpu_is_raised_at_once_with_nothing_written():
    out = np.ones((2, 4), np.float32)
    with pytest.raises(normgen.BadIndex, match=r"embed.*\b7\b.*\b5\b"):
        ops.embed(numbers(5, 4), np.array([0, 7]), out=out)
    assert_array_equal(out, 1)


@pytest.mark.parametrize("noticed_by", ["synchronize", "next call"])
def test_a_bad_index_in_a_kernel_is_raised_once(device, noticed_by):
    table, good = device.put(numbers(5, 4)), device.put(np.array([0, 4]))
    device.get(ops.embed(table, device.put(np.array([0, -1]))))
    with pytest.raises(normgen.BadIndex, match=r"embed: index -1 .* size 5"):
        normgen.synchronize() if noticed_by == "synchronize" else ops.embed(table, good)
    assert_array_equal(device.get(ops.embed(table, good)), numbers(5, 4)[[0, 4]])
    normgen.synchronize()


def test_threads_share_an_op(place):
    x = numbers(3, 8)
    given = place.put(x)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda factor: ops.scale(given, factor=factor), range(64)))
    for factor, result in enumerate(results):
        assert_array_equal(place.get(result), x * factor)


def test_in_place_over_the_transpose(place):
    op = normgen.loads("op f(x: [A, B]) -> y: [B, A] { y = x * 2 }").f
    x = place.put(numbers(40, 40))
    op(x, out=x)
    assert_array_equal(place.get(x), numbers(40, 40).T * 2)


def test_an_empty_wrt_gives_no_gradients(place):
    y, pullback = ops.scale.vjp(place.put(numbers(3, 8)), wrt=())
    assert vars(pullback(y)) == {"x": None, "weight": None}


def test_a_tensor_with_no_axes(place):
    op = normgen.loads("op f(x: [N], gain: []) -> total: [] { total = sum(x * gain, N) }").f
    total, pullback = op.vjp(place.put(numbers(9)), place.put(np.array(3, np.float32)))
    assert place.get(total).shape == () and place.get(total) == numbers(9).sum() * 3
    assert place.get(pullback(place.put(np.array(2, np.float32))).gain) == numbers(9).sum() * 2


def test_a_pullback_notices_an_update_however_many_others_follow():
    x, statistics = numbers(4, 2), np.ones((5001, 2, 2), np.float32)
    _, pullback = normgen.std.batch_norm_eval.vjp(x, None, None, *statistics[0])
    normgen.std.batch_norm(x, None, None, *statistics[0])
    for others in statistics[1:]:
        ops.track(x, others[0])
    with pytest.raises(normgen.CallError, match="needs `running_"):
        pullback(x)


def test_a_pullback_notices_a_write_by_out_to_what_it_reads_and_no_other(place):
    x, weight = place.put(numbers(3, 8)), place.put(numbers(8))
    pullbacks = [ops.scale.vjp(x, weight, wrt=[name])[1] for name in ("x", "weight")]
    ops.scale(x, out=x)
    assert_array_equal(place.get(pullbacks[0](x).x), 4 * numbers(3, 8) * numbers(8))
    with pytest.raises(normgen.CallError, match="needs `x` as it was"):
        pullbacks[1](x)


def test_the_gradient_of_an_output_that_does_not_vary_may_be_left_out():
    x = numbers(4)
    _, pullback = normgen.loads("op f(x: [N]) -> (y, one) { y = 2 * x; one = x ** 0 }").f.vjp(x)
    assert_array_equal(pullback(x).x, 2 * x)


@pytest.mark.parametrize("p", [-0.5, 1.5, float("nan")])
def test_a_bad_probability_is_refused_as_a_parameter(place, p):
    others = normgen.loads("""
        op by_keep(x: [N], seed: int, keep = 0.5) -> y { y = dropout(x, 1 - keep, seed) }
    """)
    x = place.put(np.ones(16, np.float32))
    for op, name in ((ops.drop, "p"), (others.by_keep, "keep")):
        op(x, seed=1, **{name: 1.0})
        with pytest.raises(normgen.CallError, match=f"probability from 0 to 1, and {name}={p}"):
            op(x, seed=1, **{name: p})


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "view",
    [
        np.s_[...],
        np.s_[::-1, ..., 4:],
        np.s_[:, 1],
        np.s_[..., 1::3],
        np.s_[1:, 1:, ::2, ::-2, 1:, :8],
        np.s_[:, :0],
    ],
    ids=str,
)
def test_a_temporary_reaches_any_view_and_nothing_between(device, dtype, view):
    op = normgen.loads("op f(x: [N, ...]) -> y { y = x[N = size(N) - 1 - index(N)] }").f
    memory = numbers(7, 6, 5, 8, 5, 16, dtype=dtype)
    x, whole = device.put(memory[view]), memory.copy()
    op(x, out=x)
    whole[view] = memory[view][::-1]
    found = device.get(x)
    assert_array_equal(found, whole[view])
    assert buffer_of(found).tobytes() == buffer_of(device.get(device.put(whole[view]))).tobytes()
