"""What the schedules decide, which no result shows: families, launches, temporaries and size classes."""

import pytest

import normgen
from normgen import std
from tests.schedule.planning import H100, planned, tensor


def affine(width, dtype="bf16"):
    return {"weight": tensor(width, dtype=dtype), "bias": tensor(width, dtype=dtype)}


def batch_norm(x):
    state = dict.fromkeys(["running_mean", "running_var"], tensor(x.shape[1], dtype="f32"))
    return planned(std.batch_norm, x=x, **affine(x.shape[1], "f32"), **state)


@pytest.mark.parametrize("width", [8, 16, 30, 768, 1001, 4096, 12288])
def test_a_row_norm_is_one_kernel_and_its_weight_gradients_one_more(width):
    forward, backward = planned(std.layer_norm, x=tensor(8192, width), **affine(width))
    assert (forward.families, forward.workspace_bytes) == (["row"], 0)
    # One thread has a row of one vector whole, so no threads merge.
    assert backward.families == ["sums" if width == 8 else "row", "team"]
    assert backward.workspace_bytes < 8192 * width * 2 / 3


@pytest.mark.parametrize(
    "x",
    [
        tensor(64, 256, 56, 56),
        tensor(64, 256, 56, 56, channels_last=True),
        tensor(256, 2048, 7, 7),
        tensor(16384, 1024),
        tensor(32, 3, 224, 224),
        tensor(32, 3, 224, 224, channels_last=True),
        tensor(1, 16, 1024, 1024),
    ],
    ids=str,
)
def test_batch_norm_is_one_kernel_that_fills_the_gpu_with_a_small_workspace(x):
    for direction in batch_norm(x):
        (launch,) = direction.launches
        assert direction.blocks(launch) > H100.sms * 3 // 4
        assert direction.workspace_bytes < x.bytes / 10


def test_reductions_that_nest_share_a_kernel():
    op = normgen.loads(
        """op blocks(x: [..., (G K)], K = 128) -> y {
            h = x * rsqrt(mean(x * x, G, K))
            y = h / detach(max(abs(h), K))
        }"""
    ).blocks
    assert planned(op, x=tensor(4096, 7168))[0].families == ["row"]


def test_elementwise_gather_and_scatter_stay_on_chip():
    for direction in planned(std.gather_last, x=tensor(8192, 4096), index=tensor(8192, 4096, dtype="i64")):
        assert (direction.families, direction.workspace_bytes) == (["gather"], 0)


@pytest.mark.parametrize("counts", [(4097, 5000, 8191, 8192), (33, 47, 64)])
def test_batch_sizes_of_one_class_share_their_kernels(counts):
    plans = [planned(std.layer_norm, x=tensor(count, 1024), **affine(1024)) for count in counts]
    assert len({(forward.plan.kernels, backward.plan.kernels) for forward, backward in plans}) == 1


def test_an_invented_op_is_scheduled_as_the_built_in_one():
    mine = normgen.loads(
        """op mine(u: [..., W], gain: [W], shift: [W]) -> v {
            d = u - mean(u, W)
            v = gain * d / sqrt(mean(d ** 2, W) + 0.001) + shift
        }"""
    ).mine
    ours = planned(std.layer_norm, x=tensor(8192, 4096), **affine(4096))
    theirs = planned(mine, u=tensor(8192, 4096), gain=tensor(4096), shift=tensor(4096))
    for one, other in zip(ours, theirs, strict=True):
        assert [launch.schedule for launch in one.launches] == [launch.schedule for launch in other.launches]
