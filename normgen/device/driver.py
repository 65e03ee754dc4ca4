"""The few functions and structures of the CUDA driver that normgen uses."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from typing import Any

from normgen.errors import DeviceError

LIBRARY = "libcuda.so.1"

ERROR_OUT_OF_MEMORY = 2
DEVICE_CLOCK_KHZ = 13
DEVICE_SM_COUNT = 16
DEVICE_INTEGRATED = 18
DEVICE_MEMORY_CLOCK_KHZ = 36
DEVICE_MEMORY_BUS_BITS = 37
DEVICE_L2_BYTES = 38
DEVICE_MAJOR = 75
DEVICE_MINOR = 76
FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8
LAUNCH_CLUSTER_DIMENSION = 4
LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION = 6
HOST_PORTABLE = 1
HOST_MAPPED = 2
CAPTURE_MODE_RELAXED = 2
USER_OBJECT_NO_DESTRUCTOR_SYNC = 1
USER_OBJECT_MOVE = 1


class LaunchAttribute(ctypes.Structure):
    """CUlaunchAttribute: an id, then a union of 64 bytes, of which only leading ints are needed."""

    _fields_ = (("id", c_int), ("gap", c_int), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@cache
def library() -> ctypes.CDLL:
    """The driver, initialised."""
    try:
        driver = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise DeviceError(
            f"no GPU: the NVIDIA driver cannot be loaded ({error}); NumPy arrays need none"
        ) from None
    if not hasattr(driver, "cuLaunchKernelEx"):
        raise DeviceError("the NVIDIA driver is too old; install one for CUDA 12 or later")
    if status := driver.cuInit(0):
        raise DeviceError(f"no GPU: {_explain(driver, status)}; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
    return driver


def _explain(driver: ctypes.CDLL, status: int) -> str:
    name, meaning = c_char_p(), c_char_p()
    driver.cuGetErrorName(status, ctypes.byref(name))
    driver.cuGetErrorString(status, ctypes.byref(meaning))
    return (
        f"{meaning.value.decode()} ({name.value.decode()})"
        if name.value and meaning.value
        else f"error {status}"
    )


def failure(doing: str, status: int) -> DeviceError:
    fix = "; free some arrays, or the cached blocks of their library" if status == ERROR_OUT_OF_MEMORY else ""
    return DeviceError(f"{doing} failed: {_explain(library(), status)}{fix}")


def call(name: str, *arguments: Any) -> None:
    """Every integer goes in a whole register, which suits addresses, sizes and ints alike."""
    if status := getattr(library(), name)(*(c_void_p(at) if isinstance(at, int) else at for at in arguments)):
        raise failure(name, status)


def fetch(kind: Any, name: str, *arguments: Any) -> Any:
    """The value that a function puts in its first parameter."""
    result = kind()
    call(name, ctypes.byref(result), *arguments)
    return result.value
