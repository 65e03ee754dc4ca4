"""The first word of each row of an exchange: the size of the shards so far, and a check of the calls.

Each rank adds its own `header` to its row and to all later ones. So a row holds where its shard ends in the
whole axis, and above that, the sum of the fingerprints of the calls so far.
"""

from normgen.ir.checks import Check
from normgen.ir.dtypes import DType
from normgen.ir.nodes import Const, Gather, Index, Node
from normgen.ir.primitives import apply
from normgen.ir.program import Role, Tensor
from normgen.passes.shard.merges import RANK

_SIZE_BITS, _FINGERPRINT_BITS = 42, 21

HEADERS = Tensor("shard.headers", (RANK,), DType.I64, Role.EXCHANGED)
TOTAL = Tensor("shard.total", (), DType.I64, Role.EXCHANGED)  # the last rank's
END = Tensor("shard.end", (), DType.I64, Role.EXCHANGED)  # this rank's
AGREED = Tensor("shard.agreed", (RANK,), DType.BOOL, Role.EXCHANGED)


def header(size: int, fingerprint: int) -> int:
    return size | fingerprint % 2**_FINGERPRINT_BITS << _SIZE_BITS


def size_in(word: Tensor) -> Node:
    return apply("bit_and", word.load(), 2**_SIZE_BITS - 1)


def agreement() -> Node:
    """Fails the call unless all ranks have the first one's fingerprint."""
    sums = apply("shift_right", HEADERS.load(), _SIZE_BITS)
    expected = apply("mul", Gather(sums, (RANK,), (Const(0),), Const(0)), apply("add", Index(RANK), 1))
    apart = apply("bit_and", apply("sub", sums, expected), 2**_FINGERPRINT_BITS - 1)
    return Check.SAME_CALL.of(apply("eq", apart, 0))
