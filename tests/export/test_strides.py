"""What only strided launchers meet: slices of one buffer, and strides that no kernel may take."""

import itertools
import mmap

import numpy as np
import pytest
from ml_dtypes import bfloat16

import normgen
from tests.devices import Emulator
from tests.emulator import memory
from tests.export.calls import normal
from tests.export.libraries import BAD_POINTER, BAD_SIZE, BAD_STRIDE, OK, OVERLAP, address

SPEC = """
use std

op qk(q: [T, H, D], k: [T, G, D], cos: [T, F], sin: [T, F]) -> (q_out: [T, H, D], k_out: [T, G, D]) {
    a, b = split(rms(q, D), D = F + F)
    c, d = split(rms(k, D), D = F + F)
    q_out = detach(concat(a * cos - b * sin, b * cos + a * sin, D = F + F))
    k_out = detach(concat(c * cos - d * sin, d * cos + c * sin, D = F + F))
}
op bytes(x: u8[A, B, C]) -> y: u8[A, B, C] { y = x + 1 }
op widen(q: f4e2m1[N, D]) -> y: f32[N, D] { y = f32(q) }

build qk(q: bf16[?, 32, 128], k: bf16[?, 8, 128], cos: f32[?, 64], sin: f32)
"""
NO_WORKSPACE = {"workspace": 0, "workspace_bytes": 0, "stream": 0}
TOKENS, ROW = 5, (32 + 8 + 8) * 128


@pytest.fixture
def fused(device, library):
    """Runs `qk` in place on Q, K and V, with some arguments changed. Gives the status and their buffer."""

    def call(change, row=ROW):
        qkv, angles = device.put(normal(TOKENS, row, dtype=bfloat16)), device.put(normal(TOKENS, 128))
        good = {"size_T": TOKENS, "size_H": 32, "size_G": 8, "size_D": 128, "size_F": 64}
        good |= {
            "cos": address(angles),
            "sin": address(angles) + 256,
            "cos_stride_T": 128,
            "sin_stride_T": 128,
        }
        for name, heads, start in [("q", "H", 0), ("q_out", "H", 0), ("k", "G", 8192), ("k_out", "G", 8192)]:
            good |= {name: address(qkv) + start, f"{name}_stride_T": row, f"{name}_stride_{heads}": 128}
        return library(SPEC).call("qk_forward_strided", **good | change(good), **NO_WORKSPACE), device.get(
            qkv
        )

    return call


@pytest.mark.parametrize("shared_angles", [False, True])
def test_q_and_k_of_a_fused_buffer_change_in_place(fused, shared_angles):
    status, found = fused(lambda _: {"cos_stride_T": 0, "sin_stride_T": 0} if shared_angles else {})
    heads, angles = normal(TOKENS, ROW, dtype=bfloat16).reshape(TOKENS, 48, 128), normal(TOKENS, 128)
    angles = np.broadcast_to(angles[0], angles.shape) if shared_angles else angles
    expected = normgen.loads(SPEC).qk(heads[:, :32], heads[:, 32:40], angles[:, :64], angles[:, 64:])
    found = found.reshape(heads.shape).astype(np.float32)
    assert status == OK
    np.testing.assert_allclose(found[:, :40], np.hstack(expected).astype(np.float32), rtol=2**-7, atol=1e-5)
    assert np.array_equal(found[:, 40:], heads[:, 40:])


def test_the_stride_of_an_axis_of_size_one_is_ignored(fused):
    strides = {"q_stride_T": -5, "q_out_stride_T": 2**62, "k_stride_T": 0, "k_out_stride_T": 3}
    status, found = fused(lambda _: {"size_T": 1} | strides)
    assert (status, found[0].tobytes()) == (OK, fused(lambda _: {})[1][0].tobytes())


REFUSED = {
    "a negative stride": (BAD_STRIDE, lambda _: {"cos_stride_T": -128}),
    "a stride past any GPU's memory": (BAD_STRIDE, lambda _: {"cos_stride_T": 2**40}),
    "a stride whose offsets overflow": (BAD_STRIDE, lambda _: {"cos_stride_T": 2**63 - 8}),
    "other sizes": (BAD_SIZE, lambda _: {"size_H": 3}),
    "a slice that starts inside a vector": (BAD_POINTER, lambda good: {"sin": good["sin"] - 4}),
    "every token written to one row": (OVERLAP, lambda _: {"q_stride_T": 0, "q_out_stride_T": 0}),
    "heads written over each other": (OVERLAP, lambda _: {"q_stride_H": 120, "q_out_stride_H": 120}),
    "one pointer with two strides": (OVERLAP, lambda _: {"q_stride_H": 64}),
    "K starting in Q's last head": (OVERLAP, lambda good: dict.fromkeys(["k", "k_out"], good["k"] - 16)),
    "K reaching the next token's Q": (OVERLAP, lambda _: {"k_stride_G": 280, "k_out_stride_G": 280}),
}


@pytest.mark.parametrize("case", REFUSED)
def test_bad_arguments_are_refused_before_any_write(fused, case):
    status, found = fused(REFUSED[case][1])
    assert (status, found.tobytes()) == (REFUSED[case][0], normal(TOKENS, ROW, dtype=bfloat16).tobytes())


def test_kernels_for_unaligned_strides_run_in_place_only_if_the_header_says_so(fused, library):
    is_refused = "`q_out` may be the same pointer as `q`, with the same strides, if" in library(SPEC).header
    status, found = fused(lambda _: {}, row=ROW + 1)
    assert status == (OVERLAP if is_refused else OK)
    assert (found.tobytes() == normal(TOKENS, ROW + 1, dtype=bfloat16).tobytes()) == is_refused


def test_an_odd_stride_of_a_4_bit_array_is_refused(device, library):
    q, y = device.put(np.zeros(64, np.uint8)), device.put(normal(64))
    given = {"q": address(q), "y": address(y), "size_N": 2, "size_D": 6, "y_stride_N": 7} | NO_WORKSPACE
    statuses = [library(SPEC).call("widen_forward_strided", **given, q_stride_N=stride) for stride in (9, 10)]
    assert statuses == [BAD_STRIDE, OK]


def test_overlap_is_found_exactly(device, library):
    random, statuses, before = np.random.default_rng(0), [], np.arange(2048).astype(np.uint8)
    for _ in range(300):
        shape, arguments, places = random.integers(1, [4, 4, 20]).tolist(), {}, {}
        buffer = device.put(before)
        for name in "xy":
            start, inner = 16 * int(random.integers(6)), shape[2] + int(random.integers(30))
            outer = inner * shape[1] + int(random.integers(60))
            strides = [outer, inner] if name == "y" else random.integers(90, size=2).tolist()
            arguments |= {name: address(buffer) + start} | {
                f"{name}_stride_{a}": s for a, s in zip("AB", strides, strict=True)
            }
            places[name] = [start + np.dot(at, [*strides, 1]) for at in itertools.product(*map(range, shape))]
        sizes = {f"size_{axis}": size for axis, size in zip("ABC", shape, strict=True)}
        statuses.append(library(SPEC).call("bytes_forward_strided", **arguments, **sizes, **NO_WORKSPACE))
        expected = before.copy()
        if is_allowed := places["x"] == places["y"] or set(places["x"]).isdisjoint(places["y"]):
            expected[places["y"]] = np.minimum(before[places["x"]], 254) + 1
        assert statuses[-1] == (OK if is_allowed else OVERLAP), (shape, arguments)
        assert np.array_equal(device.get(buffer), expected)
    assert min(statuses.count(OK), statuses.count(OVERLAP)) > 50


def test_strides_that_lead_past_32_bits(device, library, monkeypatch):
    stride = 2**32 + 16
    if isinstance(device, Emulator):
        cells = np.frombuffer(mmap.mmap(-1, stride + 32), np.uint8)  # only the pages that are used exist
        monkeypatch.setitem(memory._allocations, (cells.ctypes.data, cells.ctypes.data + cells.size), cells)
        buffer = memory.EmulatedArray(cells, device.device)
    else:
        buffer = cells = device.cupy.empty(stride + 32, np.uint8)
    cells[:32], cells[stride:] = 1, 5
    given = {"x": address(buffer), "y": address(buffer) + 16, "size_A": 2, "size_B": 1, "size_C": 16}
    given |= {"x_stride_A": stride, "y_stride_A": stride, "x_stride_B": 16, "y_stride_B": 16}
    assert library(SPEC).call("bytes_forward_strided", **given, **NO_WORKSPACE) == OK
    assert (cells[:32].tolist(), cells[stride:].tolist()) == ([1] * 16 + [2] * 16, [5] * 16 + [6] * 16)
