"""What one translation has taken for granted about its tensors, besides their ranks and sizes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import reduce

import torch

from normgen.torch.translation.terms import Promotion, Value

REALS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


def family(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """The dtypes that an input of this one takes in an op."""
    return REALS if dtype in REALS else INTEGERS if dtype in INTEGERS else (dtype,)


class Strides(IntEnum):
    """How much it matters how the inputs lie in memory."""

    ANY = 0
    SAME_ORDER = 1  # something was contiguous
    SAME_ORDER_AND_NO_ONES = 2  # something was not, which a size of one could change


@dataclass
class Assumptions:
    input_dtypes: list[torch.dtype] = field(default_factory=list)
    dtypes: dict[tuple[Promotion, tuple[torch.dtype, ...]], None] = field(default_factory=dict)  # in order
    flags: set[tuple[int, str]] = field(default_factory=set)  # inputs, with attributes such as `is_cuda`
    strides: Strides = Strides.ANY
    has_slices: bool = False  # whether one is contiguous depends on the sizes
    apart: set[tuple[int, int]] = field(default_factory=set)  # one input is overwritten, and the other read

    def dtype_of(self, promotion: Promotion) -> torch.dtype:
        dtypes = (self.input_dtypes[each] if isinstance(each, int) else each for each in promotion)
        return reduce(torch.promote_types, dtypes)

    def dtype(self, promotion: Promotion, among: Iterable[torch.dtype] = ()) -> None:
        """The translation holds only while this dtype stays what it is, or on its side of `among`."""
        if any(isinstance(each, int) for each in promotion):
            actual, among = self.dtype_of(promotion), set(among)
            side = tuple(each for each in family(actual) if (each in among) == (actual in among))
            self.dtypes[promotion, side if among else (actual,)] = None

    def dtypes_of(self, values: Iterable[Value]) -> None:
        for value in values:
            self.dtype(value.promotion)

    def precision(self) -> None:
        """It holds only while the op computes in f64, or only while it does not."""
        reals = frozenset(place for place, dtype in enumerate(self.input_dtypes) if dtype in REALS)
        self.dtype(reals, among=[torch.float64])

    def layout(self, is_contiguous: bool) -> None:
        """It holds only while some tensor stays contiguous, or stays not so."""
        needed = Strides.SAME_ORDER if is_contiguous else Strides.SAME_ORDER_AND_NO_ONES
        self.strides = max(self.strides, needed)
