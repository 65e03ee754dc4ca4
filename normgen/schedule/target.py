"""What a schedule needs to know of a GPU."""

from dataclasses import dataclass

# Compute capability -> (SMs of the usual card, KB of shared memory per SM, resident threads per SM).
_KNOWN = {
    75: (40, 64, 1024),
    80: (108, 164, 2048),
    86: (84, 100, 1536),
    87: (16, 164, 1536),
    89: (128, 100, 1536),
    90: (132, 228, 2048),
    100: (148, 228, 2048),
    103: (148, 228, 2048),
    120: (170, 100, 1536),
}
_CLUSTERED = (90, 100, 103)
PLAIN_SHARED_BYTES = 48 * 1024  # that a block has on every GPU, and without asking
OLDEST_ARCH = min(_KNOWN)


@dataclass(frozen=True)
class Target:
    """The facts that kernel text may depend on. The real count of SMs is a symbol of the launch."""

    arch: int  # 90 for sm_90
    sms: int
    shared_bytes: int  # per SM
    threads: int  # resident per SM
    cluster: int = 1  # the most blocks that a cluster may have

    def shared_per_block(self, blocks_per_sm: int) -> int:
        return self.shared_bytes // blocks_per_sm - 1024  # the driver keeps 1 KB for each block

    @staticmethod
    def of(arch: int) -> "Target":
        # An unknown GPU gets limits that every card since sm_75 meets.
        sms, shared_kb, threads = _KNOWN.get(arch, (128, 64, 1024))
        return Target(arch, sms, shared_kb * 1024, threads, 8 if arch in _CLUSTERED else 1)
