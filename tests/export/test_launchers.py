"""Exported launchers against the float64 reference: built by nvcc for a GPU, or else for the emulator."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import normgen
from normgen.tools.builds import BACKWARD
from normgen.tools.verification import Verifier
from tests import constructs
from tests.devices import Emulator
from tests.export.calls import AsOperator, channels_last, normal, poisoned
from tests.export.libraries import (
    BAD_PARAMETER,
    BAD_POINTER,
    BAD_SIZE,
    OK,
    OVERLAP,
    SMALL_WORKSPACE,
    WRONG_GPU,
    address,
)

ROWS = """
op rows(x: [..., D], residual: [..., D], weight: [D], eps = 1e-6) -> (y, h: like(residual)) {
    h = cast(x + residual, residual)
    y = h * rsqrt(mean(h * h, D) + eps) * weight
}
build rows(x: bf16[?, 256], weight: f32)
build rows(x: bf16[5, 33], weight: f32)
"""
TEAMS = """
op teams(x: [N, D], residual: [N, D], weight: [D]) -> (y, h) {
    h = detach(cast(x + residual, residual))
    y = h * rsqrt(mean(h * h, D)) * detach(weight)
}
build teams(x: bf16[?, 50257])
"""
ANY_SIZE = "op centred(x: [A, B]) -> y { y = x - mean(x, B) }"
BATCH = "norm batch { kind: batch }\nbuild batch(x: f32[?, 8, ?, 16] channels_last)"
GROUPS = "norm grouped { kind: group }\nbuild grouped(x: f16[?, 12, 1, 7, 7], groups = 3)"
SPLIT_GROUP = "norm split { kind: rms; affine: none }\nbuild split(x: f32[?, 4, ?, 6] channels_last)"
EMBED = """
op embed(table: [V, D], ids: int[...]) -> y: [..., D] { y = table[V = ids] }
build embed(table: bf16[11, 32], ids: i32[?, ?])
"""


GAPS = {
    "the plain launcher": None,
    "no gaps": lambda axis: 0,
    "between the outermost slices": lambda axis: 48 * (axis == 0),
    "aligned": lambda axis: 16,
    "odd": lambda axis: 1 + 2 * axis,
}


@pytest.fixture
def check(device, library):
    """Checks every pass, also by its strided launcher with each kind of gap."""

    def run(spec, name, inputs, sizes, **keywords):
        operator = getattr(normgen.loads(spec), name)
        verifier = Verifier(operator, inputs, keywords, device.put, device.get)
        for gaps in GAPS.values():
            exported = AsOperator(device, library(spec), operator, verifier, sizes, gaps)
            verifier.check_call(exported)
            if BACKWARD in exported.jobs:
                verifier.check_vjp(exported)

    return run


@pytest.mark.parametrize(("rows", "width"), [(1, 256), (203, 256), (5, 33)])
def test_one_launcher_serves_build_lines_that_differ_in_size(check, rows, width):
    x = normal(rows, width, dtype=bfloat16)
    check(ROWS, "rows", [x, x[:, ::-1].copy(), normal(width)], {"size_0": rows, "size_D": width}, eps=0.01)


@pytest.mark.parametrize("shape", [(3, 64), (4, 37), (1, 1)])
def test_with_no_build_line_any_size_runs(check, shape):
    check(ANY_SIZE, "centred", [normal(*shape)], {"size_A": shape[0], "size_B": shape[1]})


def test_a_team_runs_in_place_on_a_gpu_of_any_size(check, device, library):
    x, teams = normal(2, 50257, dtype=bfloat16), library(TEAMS)
    check(TEAMS, "teams", [x, x[::-1].copy(), x[0].copy()], {"size_N": 2, "size_D": 50257})
    assert "`h` may be the same pointer as `residual`." in teams.header
    arrays = {name: device.put(x) for name in ("x", "residual", "weight", "y")}
    pointers = {name: address(array) for name, array in arrays.items()}
    workspace = poisoned(device, 1 << 20)
    rest = {"size_N": 2, "size_D": 50257, "workspace": address(workspace), "workspace_bytes": 1 << 20}
    status = teams.call("teams_forward", **pointers, h=pointers["residual"], **rest, stream=0)
    assert status == OK
    assert np.array_equal(device.get(arrays["residual"]), x + x)


def test_channels_last_with_state_updated_in_place(check):
    inputs = [channels_last(normal(9, 8, 21, 16)), normal(8), normal(8), normal(8), abs(normal(8))]
    sizes = {"size_N": 9, "size_C": 8, "size_0": 21, "size_1": 16}
    check(BATCH, "batch", inputs, sizes, momentum=0.25)


def test_a_split_axis_and_an_extent_of_one(check):
    inputs = [
        normal(2, 12, 1, 7, 7, dtype=np.float16),
        normal(12, dtype=np.float16),
        normal(12, dtype=np.float16),
    ]
    sizes = {"size_N": 2, "size_groups": 3, "size_K": 4, "size_0": 1, "size_1": 7, "size_2": 7}
    check(GROUPS, "grouped", inputs, sizes, groups=3)


def test_a_group_that_memory_order_splits(check):
    sizes = {"size_0": 3, "size_1": 4, "size_2": 5, "size_D": 6}
    check(SPLIT_GROUP, "split", [channels_last(normal(3, 4, 5, 6))], sizes)


def test_a_gather_and_its_scatter(check):
    ids = np.random.default_rng(0).integers(11, size=(3, 41), dtype=np.int32)
    sizes = {"size_V": 11, "size_D": 32, "size_0": 3, "size_1": 41}
    check(EMBED, "embed", [normal(11, 32, dtype=bfloat16), ids], sizes)


CONSTRUCT_SIZES = {
    "store": {"T": 5, "D": 8, "S": 10},
    "exchange": {"T": 5, "D": 8, "S": 10},
    "centred": {"N": 15, "C": 8, "G": 5},
    "running": {"N": 5, "T": 12},
    "top": {"N": 5, "E": 12, "K": 3},
    "pooled": {"N": 5, "T": 12, "K": 3},
    "pixels": {"H": 5, "W": 4, "P": 20},
    "pack": {"N": 5, "B": 4, "K": 4},
    "unpack": {"N": 5, "B": 4, "K": 4},
    "turned": {"N": 5, "D": 12, "F": 4},
    "joined": {"S": 5, "D": 8, "T": 10},
    "shrunk": {"N": 5, "H": 12, "P": 3},
    "grouped": {"N": 5, "G": 3, "E": 4, "K": 2},
    "products": {"N": 5, "T": 6, "G": 3},
    "recurrent": {"N": 5, "T": 12},
    "angles": {"N": 5, "T": 12},
}


@pytest.mark.parametrize("name", CONSTRUCT_SIZES)
def test_writes_segments_orders_windows_and_small_floats(check, name):
    inputs, keywords = constructs.arguments(name)
    sizes = {f"size_{axis}": size for axis, size in CONSTRUCT_SIZES[name].items()}
    check(constructs.SPEC, name, inputs, sizes, **keywords)


def test_a_bad_index_is_recorded(device, library):
    arrays = {
        "table": device.put(normal(11, 32, dtype=bfloat16)),
        "ids": device.put(np.array([0, -4], np.int32)),
        "y": poisoned(device, 128),
        "bad_index": device.put(np.zeros(2, np.int64)),
    }
    rest = {"size_V": 11, "size_D": 32, "size_0": 1, "size_1": 2, "workspace": 0, "workspace_bytes": 0}
    pointers = {name: address(array) for name, array in arrays.items()}
    assert library(EMBED).call("embed_forward", **pointers, **rest, stream=0) == OK
    assert device.get(arrays["bad_index"]).tolist() == [-4, 12]


@pytest.fixture
def backward(device, library):
    """Calls `rows_backward` with some arguments changed. Gives the status, and whether it wrote."""
    rows, sizes = library(ROWS), {"size_0": 4000, "size_D": 256}
    count = rows.workspace_size("rows_backward", **sizes)[1]
    assert count, "the cases below need a workspace"
    pointers = [
        name for name in rows.parameters("rows_backward") if name.startswith(("d", "h", "saved", "weight"))
    ]
    arrays = {name: device.put(np.ones(4001 * 512, np.uint8)) for name in pointers}
    arrays["workspace"] = device.put(np.ones(count + 256, np.uint8))
    good = {name: address(array) for name, array in arrays.items()}
    good |= sizes | {"eps": 0.1, "workspace_bytes": count, "stream": 0}

    def call(change):
        status = rows.call("rows_backward", **good | change(good))
        return status, any((device.get(array) != 1).any() for array in arrays.values())

    return call


REFUSED = {
    "another width": (BAD_SIZE, lambda _: {"size_D": 128}),
    "the rows of one line with the width of another": (BAD_SIZE, lambda _: {"size_D": 33}),
    "no rows": (BAD_SIZE, lambda _: {"size_0": 0}),
    "negative rows": (BAD_SIZE, lambda _: {"size_0": -1}),
    "rows whose elements overflow": (BAD_SIZE, lambda _: {"size_0": 2**56 + 1}),
    "a null input": (BAD_POINTER, lambda _: {"dy": 0}),
    "a null workspace": (BAD_POINTER, lambda _: {"workspace": 0}),
    "a misaligned output": (BAD_POINTER, lambda good: {"dx": good["dx"] + 8}),
    "a misaligned workspace": (BAD_POINTER, lambda good: {"workspace": good["workspace"] + 128}),
    "a short workspace": (SMALL_WORKSPACE, lambda good: {"workspace_bytes": good["workspace_bytes"] - 1}),
    "an output shifted against an input": (OVERLAP, lambda good: {"dx": good["dy"] + 16}),
    "an output on an input of another shape": (OVERLAP, lambda good: {"dweight": good["dy"]}),
    "two outputs in one place": (OVERLAP, lambda good: {"dweight": good["dx"]}),
    "a workspace on an input": (OVERLAP, lambda good: {"workspace": good["h"]}),
}


@pytest.mark.parametrize("case", REFUSED)
def test_bad_arguments_are_refused_before_any_write(backward, case):
    status, change = REFUSED[case]
    assert backward(change) == (status, False)


def test_a_bad_probability_is_refused(device, library):
    drop = library("op drop(x: [N], seed: int, p) -> y { y = dropout(x, p, seed) }")
    x, y = device.put(normal(8)), device.put(normal(8))
    given = {"x": address(x), "y": address(y), "size_N": 8, "seed": 1}
    given |= {"workspace": 0, "workspace_bytes": 0, "stream": 0}
    statuses = [drop.call("drop_forward", **given, p=p) for p in (1.5, np.nan, 1.0)]
    assert statuses == [BAD_PARAMETER, BAD_PARAMETER, OK]


def test_what_the_header_allows_runs_in_place(backward, library):
    assert "`dx` may be the same pointer as `dy`" in library(ROWS).header
    assert backward(lambda good: {"dx": good["dy"], "size_0": 3}) == (OK, True)


@pytest.fixture
def mock_gpu(device, library):
    if not isinstance(device, Emulator):
        pytest.skip("needs the emulator, whose GPU can be changed")
    gpu = library(ROWS).gpu
    yield gpu
    gpu.arch, gpu.ptx_version, gpu.driver_version = 90, 90, 13000


def test_another_gpu_is_refused(backward, mock_gpu):
    mock_gpu.arch = 86
    assert backward(lambda _: {}) == (WRONG_GPU, False)


@pytest.mark.parametrize(
    ("built_for", "driver", "early"), [(90, 12030, True), (75, 13000, False), (90, 12020, False)]
)
def test_only_a_kernel_that_was_built_to_wait_starts_early_and_only_where_graphs_allow(
    backward, library, mock_gpu, built_for, driver, early
):
    mock_gpu.ptx_version, mock_gpu.driver_version = built_for, driver
    assert backward(lambda _: {"size_0": 3}) == (OK, True)
    assert any("early" in step for step in library(ROWS).steps) == early
