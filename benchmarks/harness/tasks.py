"""What a worker does for an entry. Each task stands alone, so that a new process can take over."""

import functools
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import checks, gpu
from benchmarks.harness.contestants import COPY, NORMGEN, Entry, candidate_knobs, make_call
from benchmarks.reporting.results import Estimate
from benchmarks.rows.plans import jobs_of
from benchmarks.rows.row import FORWARD, Row
from normgen.runtime.explain import costed, local_target
from normgen.runtime.inspection import definition_in

CANDIDATE_REPLAYS = 5
QUIET_BYTES, QUIET_TIMES = 400_000_000, 10

_copy_microseconds = functools.cache(gpu.copy_microseconds)  # many cells move the same bytes


@functools.lru_cache(maxsize=1)
def _sample(row: Row) -> tuple[list[Tensor], list[Tensor]]:
    """Inputs and cotangents."""
    torch.manual_seed(0)
    return gpu.make_inputs(row), [gpu.make(output) for output in row.cotangents]


@functools.lru_cache(maxsize=1)
def _expected(row: Row, direction: str) -> list[Tensor]:
    return checks.expected(row, direction, *_sample(row))


@functools.lru_cache(maxsize=1)
def _input_sets(row: Row) -> list[list[Tensor]]:
    return gpu.make_input_sets(row, gpu.set_count(row.bytes_moved(FORWARD)))


def _own_inputs(row: Row) -> dict[str, Tensor]:
    """Copies of the sample, since an op writes its state and some peers work in place."""
    pairs = zip(row.inputs, _sample(row)[0], strict=True)
    return {name: tensor.detach().clone().requires_grad_(tensor.requires_grad) for name, tensor in pairs}


def candidates(entry: Entry) -> list[dict[str, int]]:
    return [dict(knobs) for knobs in candidate_knobs(entry, _sample(entry.row)[0])]


def explain(entry: Entry) -> dict[str, Any]:
    """What `normgen explain` says of the cell on this machine's GPU."""
    job = jobs_of(entry.row)[entry.direction]
    _, figures = costed(definition_in(entry.row.operator), job, local_target())
    return {field: getattr(figures, field) for field in Estimate._fields}


def compile_kernels(entry: Entry) -> None:
    make_call(entry, list(_own_inputs(entry.row).values()), _sample(entry.row)[1])()


def check(entry: Entry) -> None:
    row = entry.row
    inputs = _own_inputs(row)
    results = [gpu.as_torch(result) for result in make_call(entry, list(inputs.values()), _sample(row)[1])()]
    if entry.direction == FORWARD:
        actual = {f"output {position}": result for position, result in enumerate(results)}
        actual |= {name: inputs[name] for name in row.names("state")}
    else:
        actual = {f"d{name}": result for name, result in zip(row.wrt, results, strict=True)}
    arrays = [*row.outputs, *map(row.inputs.get, row.names("state"))]
    dtypes = [array.dtype for array in arrays] if entry.direction == FORWARD else [row.dtype] * len(actual)
    for (label, result), wanted, dtype in zip(
        actual.items(), _expected(row, entry.direction), dtypes, strict=True
    ):
        result, wanted = checks.decoded(result, dtype), checks.decoded(wanted, dtype)
        if entry.contestant != NORMGEN:
            tolerance = checks.PEER_TOLERANCE
        elif dtype == "f8e4m3":
            tolerance = checks.FP8_TOLERANCE
        else:
            tolerance = checks.NORMGEN_TOLERANCES[row.dtype]
        checks.compare(label, result, wanted, tolerance)
    if entry.contestant == NORMGEN:
        for result in results:  # or the next candidate would find the right answer in its fresh arrays
            result.zero_()


def await_quiet() -> None:
    """Memory is slow for a while after another process has freed gigabytes, until a copy's time settles."""
    times = [gpu.copy_microseconds(QUIET_BYTES) for _ in range(QUIET_TIMES)]
    while max(times[-QUIET_TIMES:]) > 1.005 * min(times) and len(times) < 20 * QUIET_TIMES:
        times.append(gpu.copy_microseconds(QUIET_BYTES))


def measure(entry: Entry) -> dict[str, float | str]:
    if entry.contestant == COPY:
        microseconds = _copy_microseconds(entry.row.bytes_moved(entry.direction))
    else:
        calls = [make_call(entry, inputs, _sample(entry.row)[1]) for inputs in _input_sets(entry.row)]
        microseconds = gpu.microseconds(calls, CANDIDATE_REPLAYS if entry.knobs else gpu.REPLAYS)
    return {"us": round(microseconds, 2), "gpu": torch.cuda.get_device_name()}


def release(always: bool) -> None:
    """Drops a row's tensors. The driver is slow to take memory back and hand it out, so that can wait."""
    for cached in (_sample, _expected, _input_sets):
        cached.cache_clear()
    if always or gpu.half_full():
        gpu.free_memory()
