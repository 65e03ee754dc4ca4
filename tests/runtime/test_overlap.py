"""The overlap checks agree with listing every byte."""

import itertools
import random

from normgen.binding.overlap import Overlaps, overlaps_itself, share_bytes
from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir.dtypes import DType
from normgen.ir.nodes import Const
from normgen.ir.program import Program


def random_view(rng: random.Random) -> View:
    rank = rng.randint(0, 3)
    shape = tuple(rng.randint(0, 4) for _ in range(rank))
    return View(rng.choice([DType.U8, DType.F32]), shape, tuple(rng.randint(-9, 9) for _ in range(rank)))


def every_byte(view: View, address: int = 0) -> list[int]:
    positions = itertools.product(*map(range, view.shape))
    starts = [
        address + sum(i * step for i, step in zip(at, view.byte_strides, strict=True)) for at in positions
    ]
    return [start + byte for start in starts for byte in range(view.dtype.size)]


def test_a_view_against_itself():
    rng = random.Random(0)
    for view in (random_view(rng) for _ in range(1000)):
        assert overlaps_itself(view) == (len(set(every_byte(view))) < len(every_byte(view))), view


def test_two_views():
    rng = random.Random(1)
    for _ in range(2000):
        written, read, distance = random_view(rng), random_view(rng), rng.randint(-12, 12)
        if overlaps_itself(written):
            continue
        overlaps = Overlaps(
            "f", {"y": written, "x": read}, {"x": 0, "y": 1}, Program("f", (), {}, {"y": Const(0)})
        )
        try:
            found = bool(overlaps.aliases({0: 1000, 1: 1000 + distance}))
        except CallError:
            found = True
        assert found == bool(set(every_byte(written, distance)) & set(every_byte(read)))


def test_large_slices_of_one_buffer_are_told_apart():
    heads, width = 48, 128
    strides = (8191 * heads * width, heads * width, width, 1)
    q, k = (View(DType.BF16, (63, 8191, count, width), strides) for count in (32, 8))
    assert not overlaps_itself(q)
    assert not share_bytes(k, q, 32 * width * 2)
    assert share_bytes(k, q, 31 * width * 2)
