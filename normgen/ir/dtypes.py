"""Storage types, and the three kinds of value that arithmetic sees."""

from enum import Enum

import ml_dtypes
import numpy as np


class Kind(Enum):
    BOOL = "bool"
    INT = "int"  # exact, in i64
    REAL = "real"  # f32, or f64 if an input is


class DType(Enum):
    """How a tensor is stored. The value is the name in the language."""

    F64 = "f64"
    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    F8E4M3 = "f8e4m3"
    F8E5M2 = "f8e5m2"
    F8E8M0 = "f8e8m0"
    F4E2M1 = "f4e2m1"
    I64 = "i64"
    I32 = "i32"
    I16 = "i16"
    I8 = "i8"
    U8 = "u8"
    BOOL = "bool"

    def __str__(self) -> str:
        return self.value

    @property
    def numpy(self) -> np.dtype:
        """That of one element, though a packed dtype's arrays hold bytes of two."""
        return _NUMPY[self]

    @property
    def is_packed(self) -> bool:
        """Two to a byte along the last axis, the even position in the low half."""
        return self is DType.F4E2M1

    @property
    def is_code(self) -> bool:
        """A float of a byte or less."""
        return self.kind is Kind.REAL and self.size == 1

    @property
    def size(self) -> int:
        """Of an array's item, in bytes."""
        return _NUMPY[self].itemsize

    @property
    def bits(self) -> "DType":
        """The integer of the same size, as which a value moves unchanged."""
        return {1: DType.U8, 2: DType.I16, 4: DType.I32, 8: DType.I64}[self.size]

    @property
    def kind(self) -> Kind:
        if self is DType.BOOL:
            return Kind.BOOL
        return Kind.INT if self.value[0] in "iu" else Kind.REAL


_NUMPY: dict[DType, np.dtype] = {
    DType.F64: np.dtype(np.float64),
    DType.F32: np.dtype(np.float32),
    DType.F16: np.dtype(np.float16),
    DType.BF16: np.dtype(ml_dtypes.bfloat16),
    DType.F8E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    DType.F8E5M2: np.dtype(ml_dtypes.float8_e5m2),
    DType.F8E8M0: np.dtype(ml_dtypes.float8_e8m0fnu),
    DType.F4E2M1: np.dtype(ml_dtypes.float4_e2m1fn),
    DType.I64: np.dtype(np.int64),
    DType.I32: np.dtype(np.int32),
    DType.I16: np.dtype(np.int16),
    DType.I8: np.dtype(np.int8),
    DType.U8: np.dtype(np.uint8),
    DType.BOOL: np.dtype(np.bool_),
}

# What an input with no declared dtype takes, and the only dtypes that carry a gradient.
FLOATS = (DType.F64, DType.F32, DType.F16, DType.BF16)


def numpy_storage(dtype: DType) -> DType:
    """The dtype of the arrays that hold it, in NumPy and JAX."""
    return DType.U8 if dtype.is_packed else dtype


def holder_of(kind: Kind, real: DType) -> DType:
    """The dtype that keeps any computed value of a kind, given the one that reals are computed in."""
    return {Kind.REAL: real, Kind.INT: DType.I64, Kind.BOOL: DType.BOOL}[kind]


DTYPE_OF_NUMPY: dict[np.dtype, DType] = {dtype.numpy: dtype for dtype in DType if not dtype.is_packed}
DTYPE_NAMES = ", ".join(map(str, DType))  # for messages
