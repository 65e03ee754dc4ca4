"""The emulator itself: it runs correct kernels, and catches each kind of fault that it promises to."""

import gc
from pathlib import Path

import numpy as np
import pytest

from tests.devices import can_emulate
from tests.emulator import launcher
from tests.emulator.compiler import KernelFault
from tests.emulator.launcher import EmulatedKernel, Region

pytestmark = pytest.mark.skipif(not can_emulate(), reason="the emulator needs g++ on x86-64")


def run(body: str, blocks: int = 1, **options) -> np.ndarray:
    """Runs `body` in blocks of 64 threads over 256 zeroed words, and returns the words."""
    source = f"""#include "hardware.cuh"
    NG_KERNEL(64, 1) kernel(unsigned* __restrict__ data, int zero) {{
      const int t = threadIdx.x;
      unsigned* shared = reinterpret_cast<unsigned*>(ng::shared_memory());
      {body}
    }}"""
    data = np.zeros(256, np.uint32)
    region = Region(data.ctypes.data, data.ctypes.data + data.nbytes, b"data")
    kernel = EmulatedKernel("kernel", source, {})
    kernel.launch(blocks, 64, [data.ctypes.data, 0], [region], shared_bytes=256, **options)
    return data


@pytest.mark.parametrize("backwards", [False, True])
def test_a_sum_over_warps_blocks_and_the_grid(backwards):
    body = """
      unsigned sum = blockIdx.x * 64 + t;
      for (int mask = 16; mask; mask /= 2) sum += ng::shuffle_xor(sum, mask);
      if (t % 32 == 0) ng::write<4>(shared + t / 32, {sum});
      ng::sync_block();
      if (t == 0) {
        unsigned sums[3];
        ng::post<1>((ng::Message*)data + blockIdx.x, {{shared[0] + shared[1]}}, 1);
        for (int k = 0; k < 3; k++) sums[k] = ng::collect<1>((ng::Message*)data + k, 1).word[0];
        data[6 + blockIdx.x] = sums[0] + sums[1] + sums[2];
      }"""
    assert list(run(body, blocks=3, resident=3, backwards=backwards)[6:9]) == [sum(range(192))] * 3


def test_a_copy_lands_only_when_awaited():
    body = """
      data[t] = 7;
      ng::copy_async<4>(shared + t, data + t);
      ng::end_copy_batch();
      ng::await_copies<1>();
      data[64 + t] = shared[t];
      ng::await_copies<0>();
      data[128 + t] = shared[t];"""
    assert list(run(body)[[64, 128]]) == [0xFFFFFFFF, 7]


FAULTS = {
    "byte 1024 of data": "ng::read<4>(data + 193 + t);",
    "byte 256 of shared memory": "ng::read<4>(shared + 1 + t);",
    "outside the 256 bytes": "shared[1 + t] = 0;",
    "misaligned 16-byte write": "ng::write<16>(data + 1, {});",
    "race at byte": "ng::write<4>(shared + t, {1}); ng::read<4>(shared + 63 - t);",
    "deadlock in a shuffle": "if (t != 5) ng::shuffle_from(1, 0);",
    "deadlock in collect": "ng::collect<1>((ng::Message*)data, 1);",
    "invalid access": "data[1LL << 50] = 1;",
    "division by zero": "data[0] = t / zero;",
    "outside a local array": "int held[4]; held[t] = 1;",
    "g.. failed": "undeclared();",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_reported(message):
    with pytest.raises(KernelFault, match=message):
        run(FAULTS[message])


def test_an_early_launch_must_wait_and_the_fault_quotes_its_line():
    with pytest.raises(KernelFault, match=r"(?s)before await_previous_kernel.*kernel.cu:5: ng::read<4>"):
        run("ng::read<4>(data);", early=True)


def test_a_kernel_that_leaves_the_cache_is_unmapped_and_still_runs():
    source = '#include "hardware.cuh"\nNG_KERNEL(1, 1) kernel(unsigned* data) { *data = 41; }'
    kernel, data = EmulatedKernel("kernel", source, {}), np.zeros(1, np.uint32)
    launcher._load.cache_clear()
    gc.collect()
    assert str(kernel._path) not in Path("/proc/self/maps").read_text()
    kernel.launch(1, 1, [data.ctypes.data], [Region(data.ctypes.data, data.ctypes.data + 4, b"data")])
    assert data[0] == 41
