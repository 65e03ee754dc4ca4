"""The speed of a GPU, as a value.

A card reports four figures about itself. Each rate and latency was timed on an H100, and is scaled by those.
`python -m benchmarks.hunt --time` prints how well they predict the clock.
"""

from dataclasses import dataclass

MB = 1 << 20


@dataclass(frozen=True)
class Profile:
    """A card's size and peak rates, and the rates that kernels reach on it."""

    sms: int
    clock_mhz: int
    dram_gb_per_s: int
    l2_bytes: int  # that one SM can fill: half of an L2 whose two partitions each keep a copy of a line

    # These are much the same on every card.
    launch_us = 1.0  # of a kernel that starts while the one before it drains
    load_us = 0.48  # from asking for global memory to having it
    grid_reduction_us = 4.0  # for the blocks of a team to merge their states through global memory
    dram_burst_bytes = 64  # that DRAM moves for any smaller access at a random place
    l1_kept_bytes = 32_768  # a tensor this small is not fetched from L2 again by each block
    instructions_per_cycle = 3.9  # of a warp, in one SM, whose four schedulers are never all busy
    cycles_per_instruction = 2.0  # for a warp that has its scheduler to itself

    @property
    def dram_bytes_per_us(self) -> int:
        """Of a large copy."""
        return 2_970_000 * self.dram_gb_per_s // H100.dram_gb_per_s

    @property
    def bytes_in_flight(self) -> int:
        """That each SM should have on their way from DRAM. More makes it slower."""
        wanted = 36 * 1024 * self.dram_gb_per_s * H100.sms // (H100.dram_gb_per_s * self.sms)
        return min(wanted, 64 * 1024)  # where few SMs have a fast card's memory to themselves

    @property
    def l2_kept_bytes(self) -> int:
        """That a kernel can count on finding in L2 again."""
        return 24_000_000 * self.l2_bytes // H100.l2_bytes

    @property
    def l2_bytes_per_us(self) -> float:
        return 7_000_000 * self._throughput

    @property
    def atomic_bytes_per_us(self) -> float:
        """Counted in whole sectors."""
        return 1_500_000 * self._throughput

    @property
    def vector_atomic_bytes_per_us(self) -> float:
        """Of four neighbours at a time."""
        return 2_600_000 * self._throughput

    @property
    def written_lines_per_us(self) -> float:
        """That L2 takes, however little of each is written."""
        return 55_000 * self._throughput

    @property
    def fetch_adds_per_us(self) -> float:
        """Atomics at random places, whose results a thread waits for."""
        return 30_000 * self._throughput

    @property
    def cycles_per_us(self) -> float:
        """Under load."""
        return 1755 * self._clock

    @property
    def shuffle_us(self) -> float:
        return 0.045 / self._clock

    @property
    def barrier_us(self) -> float:
        """Of a merge through shared memory."""
        return 0.08 / self._clock

    @property
    def cluster_reduction_us(self) -> float:
        """As far as prefetching does not hide it."""
        return 0.1 / self._clock

    @property
    def _clock(self) -> float:
        return self.clock_mhz / H100.clock_mhz

    @property
    def _throughput(self) -> float:
        return self._clock * (self.sms / H100.sms)


H100 = Profile(132, 1980, 3352, 25 * MB)
