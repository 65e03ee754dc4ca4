"""The rows that FlashInfer and Helion are timed on, as far as they can be checked with no GPU."""

import pytest
import torch

from benchmarks.peers.formulas import formula_of
from benchmarks.peers.libraries import PEERS
from benchmarks.rows.row import BACKWARD, FORWARD
from benchmarks.rows.serving import SERVING_ROWS
from benchmarks.rows.table import ROWS

SERVING_PEERS = [PEERS[name] for name in ("flashinfer", "helion", "vllm_helion")]
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
SMALLEST = {row.op: row for row in sorted(SERVING_ROWS, key=lambda row: -row.bytes_moved(FORWARD))}


def sample(array, tokens):
    shape = (4, *array.shape[1:]) if array.shape[0] == tokens and array.shape[1:] else array.shape
    if array.fill == "ids":
        return torch.randint(array.limit, (4,))
    values = torch.rand(shape) + 0.05 if array.fill == "fraction" else torch.randn(shape)
    return values.to(DTYPES[array.dtype])


@pytest.mark.parametrize("row", SMALLEST.values(), ids=SMALLEST)
def test_normgen_and_the_formula_compute_the_same(row):
    torch.manual_seed(0)
    tokens = next(iter(row.inputs.values())).shape[0]
    inputs = [sample(array, tokens) for array in row.inputs.values()]
    results = row.operator(*inputs)
    expected = formula_of(row)(
        *(tensor.float() if tensor.is_floating_point() else tensor for tensor in inputs)
    )
    if len(row.outputs) == 1:
        results, expected = [results], [expected]
    for array, result, wanted in zip(row.outputs, results, expected, strict=True):
        assert result.shape == wanted.shape == tuple(4 if size == tokens else size for size in array.shape)
        assert (result.float() - wanted.float()).norm() < 0.01 * wanted.float().norm()


def test_each_row_has_a_peer_and_no_backward_pass_has():
    assert all(any(peer.covers(row, FORWARD) for peer in SERVING_PEERS) for row in SERVING_ROWS)
    assert not any(peer.covers(row, BACKWARD) for peer in SERVING_PEERS for row in ROWS)
