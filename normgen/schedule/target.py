"""What a schedule needs to know of a GPU: the limits of its architecture, and its speed."""

from dataclasses import dataclass
from typing import NamedTuple

from normgen.schedule.profiles.cards import usual_profile
from normgen.schedule.profiles.profile import Profile

PLAIN_SHARED_BYTES = 48 * 1024  # that a block has on every GPU, and without asking


class Limits(NamedTuple):
    """Of one SM, as in CUDA's `arch_traits.h`."""

    shared_kb: int
    threads: int
    blocks: int
    cluster: int = 1  # the most blocks of a cluster. Small cards use none, as one may not fit their GPCs.
    l2_partitions: int = 1


_ARCHITECTURES = {
    75: Limits(64, 1024, 16),
    80: Limits(164, 2048, 32, l2_partitions=2),
    86: Limits(100, 1536, 16),
    87: Limits(164, 1536, 16),
    88: Limits(100, 1536, 16),
    89: Limits(100, 1536, 24),
    90: Limits(228, 2048, 32, cluster=8, l2_partitions=2),
    100: Limits(228, 2048, 32, cluster=8, l2_partitions=2),
    103: Limits(228, 2048, 32, cluster=8, l2_partitions=2),
    107: Limits(228, 1024, 16, cluster=8, l2_partitions=2),
    110: Limits(228, 1536, 24),
    120: Limits(100, 1536, 24),
    121: Limits(100, 1536, 24),
}
OLDEST_ARCH = min(_ARCHITECTURES)


def limits_of(arch: int) -> Limits:
    """An unknown architecture gets those of the oldest, which every later one meets."""
    return _ARCHITECTURES.get(arch, _ARCHITECTURES[OLDEST_ARCH])


@dataclass(frozen=True)
class Target:
    """All that kernel text may depend on. A launch still takes its count of SMs from the device."""

    arch: int  # 90 for sm_90
    limits: Limits
    profile: Profile

    @staticmethod
    def of(arch: int, profile: Profile | None = None) -> "Target":
        return Target(arch, limits_of(arch), profile or usual_profile(arch))

    @property
    def trusts_l2(self) -> bool:
        """Whether a plan may read much twice. Only on sm_90 has a clock shown that L2 makes that cheap."""
        return self.arch == 90

    @property
    def sms(self) -> int:
        return self.profile.sms

    @property
    def shared_bytes(self) -> int:
        """Of one SM."""
        return self.limits.shared_kb * 1024

    def shared_per_block(self, blocks_per_sm: int) -> int:
        return self.shared_bytes // blocks_per_sm - 1024  # the driver keeps 1 KB for each block
