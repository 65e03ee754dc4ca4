"""Times the table's cells alone, and while another stream holds some SMs, as an all-reduce does."""

import argparse
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import cupy
import torch

from benchmarks.harness import gpu
from benchmarks.harness.contestants import NORMGEN, Entry, make_call
from benchmarks.rows.row import FORWARD, select
from benchmarks.rows.table import ROWS

_HOLD = """extern "C" __global__ void hold(const volatile int* released) {
  // For about two seconds at most.
  for (int polls = 0; !*released && polls < 200000; polls++) __nanosleep(10000);
}"""


@contextmanager
def holding(sms: int) -> Iterator[None]:
    """Blocks with all the shared memory of an SM stay, until the work that is queued meanwhile is done."""
    kernel, released = cupy.RawKernel(_HOLD, "hold"), torch.zeros(1, dtype=torch.int32, device="cuda")
    shared = kernel.max_dynamic_shared_size_bytes = cupy.cuda.Device().attributes[
        "MaxSharedMemoryPerBlockOptin"
    ]
    released.fill_(1).fill_(0)  # loading a kernel later on would wait for the blocks
    torch.cuda.synchronize()
    other = cupy.cuda.Stream(non_blocking=True)
    other.use()
    kernel((sms,), (32,), (gpu.as_cupy(released),), shared_mem=shared)
    gpu.share_stream().use()
    yield
    released.fill_(1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shared_gpu", description=__doc__)
    parser.add_argument("--rows", nargs="+", default=[""], metavar="PREFIX")
    parser.add_argument("--held", nargs="+", type=int, default=[16], metavar="SMS")
    options = parser.parse_args()
    gpu.share_stream()
    ratios: dict[int, list[float]] = {sms: [] for sms in options.held}
    print(f"{'':46}{'alone, us':>10}", *(f"{f'{sms} held':>9}" for sms in ratios))
    for row in select(options.rows, ROWS):
        sets = gpu.make_input_sets(row, gpu.set_count(row.bytes_moved(FORWARD)))
        cotangents = [gpu.make(output) for output in row.cotangents]
        for direction in row.passes:
            calls = [make_call(Entry(row, direction, NORMGEN), inputs, cotangents) for inputs in sets]
            alone = gpu.microseconds(calls)
            for sms, found in ratios.items():
                found.append(gpu.microseconds(calls, during=partial(holding, sms)) / alone)
            print(
                f"{f'{row.name} {direction}':46}{alone:10.1f}", *(f"{of[-1]:9.2f}" for of in ratios.values())
            )
        del sets, calls
        if gpu.half_full():
            gpu.free_memory()
    for label, summary in ("geometric mean", statistics.geometric_mean), ("worst", max):
        print(f"{label:56}", *(f"{summary(found):9.2f}" for found in ratios.values()))


if __name__ == "__main__":
    main()
