"""How a plan becomes launches. The plan is written here, so these tests hold whatever the schedules do."""

import ctypes

import pytest

import normgen
from normgen import pipeline
from normgen.binding.view import View
from normgen.codegen.plan import BAD_INDEX, WORKSPACE, Address, Cost, Kernel, Keyword, Launch, Number, Plan
from normgen.ir.dtypes import DType
from normgen.runtime import inspection
from normgen.schedule.int_expr import SMS, product, times
from normgen.schedule.profiles.profile import H100
from normgen.store import entries, tuned
from tests.runtime.recording import RecordingDevice
from tests.runtime.specs import TEXT

pytestmark = pytest.mark.usefixtures("cache_folder")


class Planner:
    """Stands in for `pipeline.build`: one launch, given each tensor, the count of elements and `extra`."""

    def __init__(self) -> None:
        self.knobs, self.extra, self.workspace_bytes, self.in_place = [], (), 0, frozenset()

    def __call__(self, program, pattern, target, knobs=None):
        self.knobs.append(knobs)
        count = product(dim.size for dim in pattern.dims)
        arguments = (*map(Address, program.tensors), Number(count, "q"), *self.extra)
        launch = Launch(Kernel(program.name, ""), times(SMS, 2), 128, 0, arguments, "")
        return Plan(pattern, (launch,), Cost(1, 0, self.workspace_bytes, 0.0), self.in_place)


@pytest.fixture
def planner(monkeypatch):
    monkeypatch.setattr(pipeline, "build", Planner())
    return pipeline.build


@pytest.fixture
def ops(planner):
    return normgen.loads(TEXT)


@pytest.fixture
def gpu():
    return RecordingDevice()


def test_a_repeated_call_takes_new_addresses_keywords_and_streams(ops, planner, gpu):
    planner.extra = (Keyword("factor", "f"),)
    for gpu.stream, factor in [(0, 1.5), (77, 2.5)]:
        x = gpu.array(5, 8)
        y = ops.scale(x, factor=factor)
        assert gpu.log.pop() == ("scale", gpu.stream, 200, x.address, y.address, 40, factor)
    assert not gpu.log


def test_a_size_class_is_built_once(ops, planner, gpu):
    for rows in (100, 101, 128):
        ops.scale(gpu.array(rows, 8), gpu.array(8))
        assert gpu.log.pop()[-1] == rows * 8
    assert len(planner.knobs) == 1


def test_each_call_has_a_workspace_of_its_own(ops, planner, gpu):
    planner.workspace_bytes, planner.extra = 1000, (Address(WORKSPACE), Address(WORKSPACE, 512))
    for _ in range(2):
        ops.scale(gpu.array(5, 8))
    first, second = gpu.log
    assert first[-2] + 512 == first[-1] != second[-1] == second[-2] + 512


def test_a_safe_alias_is_written_directly(ops, planner, gpu):
    planner.in_place = frozenset({("y", "x")})
    x = gpu.array(5, 8)
    ops.scale(x, out=x)
    assert gpu.log == [("scale", 0, 200, x.address, x.address, 40)]


def test_any_other_alias_goes_through_a_temporary(ops, gpu):
    x, apart = gpu.array(5, 8), gpu.array(5, 8)
    ops.scale(x, out=apart)
    ops.scale(x, out=x)
    direct, launch, copy = gpu.log
    assert direct[4] == apart.address
    assert launch[4] != x.address and copy[:7] == ("strided_copy", 0, 1, launch[4], x.address, 10, 16)


def test_a_temporary_reaches_a_view_with_gaps_through_a_kernel(ops, gpu):
    x = gpu.allocate(View(DType.F32, (5, 8), (24, 1)))
    ops.scale(x, out=x)
    launch, copy = gpu.log
    assert copy[3:11] == (launch[4], x.address, 10, 16, 2, 16, 5, 96)


def test_an_accumulator_is_read_and_written_at_one_address(ops, planner, gpu):
    planner.in_place = frozenset({("d.x", "acc.x")})
    total = gpu.array(5, 8)
    y, pullback = ops.scale.vjp(gpu.array(5, 8))
    pullback(y, accumulate={"x": total})
    assert gpu.log[-1].count(total.address) == 2


def test_the_arrays_device_is_current_only_during_the_call(ops, gpu):
    gpu.is_current = False
    ops.scale(gpu.array(5, 8))
    assert len(gpu.log) == 1 and not gpu.is_current


def test_arrays_on_two_devices(ops, gpu):
    with pytest.raises(normgen.CallError, match="move one of them"):
        ops.scale(gpu.array(5, 8), RecordingDevice().array(8))


def test_out_of_memory_launches_nothing_and_the_next_call_works(ops, gpu):
    x = gpu.array(5, 8)
    gpu.is_full = True
    with pytest.raises(normgen.DeviceError, match="out of memory on the recorder: the call needs 160 bytes"):
        ops.scale(x)
    assert not gpu.log
    gpu.is_full = False
    assert ops.scale(x).view == x.view


def test_a_bad_index_waits_for_its_stream_and_launches_nothing(ops, planner, gpu):
    planner.extra, gpu.stream = (Address(BAD_INDEX),), 9
    ops.embed(gpu.array(0, 4), gpu.array(3, dtype=DType.I32))
    (ctypes.c_int64 * 2).from_address(gpu.log.pop()[-1])[:] = [0, 1]
    with pytest.raises(normgen.BadIndex, match="embed: index 0 is outside an axis of size 0"):
        ops.embed(gpu.array(5, 4), gpu.array(3, dtype=DType.I64))
    assert gpu.log == [("wait", 9)]
    normgen.synchronize()


def test_knobs_come_from_the_copy_or_else_from_tuning(ops, planner, gpu):
    x = gpu.array(5, 8)
    forward, _ = inspection.vjp_passes(ops.scale, x)
    entry = entries.Entry("scale", 90, H100, forward.job.recipe, forward.plan.pattern, (("threads", 64),))
    assert tuned.store_tuned(inspection.programs_of(ops.scale).op, entry)
    inspection.vjp_passes(normgen.loads(TEXT).scale, x)
    inspection.vjp_passes(inspection.with_knobs(ops.scale, {}, {"threads": 32}), x)
    assert planner.knobs == [None, None, {"threads": 64}, None, None, {"threads": 32}]
    assert not gpu.log
    assert tuned.tuned_knobs(inspection.programs_of(ops.scale).op, 80, entry.recipe, entry.pattern) == {}
