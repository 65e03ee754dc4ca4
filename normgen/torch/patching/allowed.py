"""The list of what a `forward` may use as it is: values that cannot change, and functions without state."""

import builtins
import contextlib
import enum
import functools
import itertools
import math
import operator
import pkgutil
from collections import OrderedDict
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from normgen.torch.patching import private

SINGLETONS = type(None), bool, type(...), torch.dtype, torch.layout, torch.memory_format
_VALUES = int, float, complex, str, bytes, range, torch.device
_IMMUTABLE_TYPE = 1 << 8  # a flag of the types that are written in C
# These are copied, so that `forward` cannot change them.
SEQUENCES, MAPPINGS, SETS = (tuple, list), (dict, OrderedDict), (set, frozenset)
LONGEST_CONTAINER = 256
_PLAIN_BASES = object, SimpleNamespace, *MAPPINGS

_BUILTINS = """abs all any bool complex dict divmod enumerate filter float frozenset int iter len list map max
min next pow range reversed round set slice sorted str sum tuple zip"""
_PURE = [
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(each for home in (math, operator) for each in vars(home).values() if type(each) is BuiltinFunctionType),
    *(itertools.chain, itertools.repeat, functools.partial, functools.reduce, contextlib.nullcontext),
    *(np.prod, np.float16, np.float32, np.float64),
    *(torch.Tensor, torch.nn.Parameter, torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo),
    *(torch.no_grad, private.traceable_assert),
]
_PURE_IDS = frozenset(map(id, _PURE))
AUTOCASTS = torch.autocast, torch.cuda.amp.autocast, torch.cpu.amp.autocast

# Functions that return one of PyTorch's settings. A guard calls them again.
_SETTINGS = """torch:is_grad_enabled torch:is_inference_mode_enabled torch:get_default_dtype
torch:is_autocast_enabled torch:get_autocast_dtype torch:get_autocast_gpu_dtype torch:get_autocast_cpu_dtype
torch:is_autocast_cpu_enabled torch:are_deterministic_algorithms_enabled torch:get_float32_matmul_precision
torch.cuda:is_available torch.jit:is_tracing"""
_SETTING_IDS = frozenset(id(pkgutil.resolve_name(name)) for name in _SETTINGS.split())


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, torch.Size):
        return all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    if issubclass(kind, enum.Enum):
        return _is_bare_member(value)
    return kind in SINGLETONS or kind in _VALUES or issubclass(kind, np.number | np.bool_)


def _is_bare_member(member: enum.Enum) -> bool:
    """Whether an enumeration's member has a constant value, and no other attributes or methods."""
    owners = [member, *(base for base in type(member).__mro__ if base.__module__ not in ("enum", "builtins"))]
    names = {name for owner in owners for name in vars(owner) if not name.startswith("_")}
    return is_constant(member.value) and names <= type(member).__members__.keys()


def is_pure(value: Any) -> bool:
    """Whether a function or class computes from its arguments alone, or is an operator that is recorded."""
    kind = type(value)
    if id(value) in _PURE_IDS or kind is np.ufunc or issubclass(kind, private.OPERATOR_TYPES):
        return True
    if kind is MethodDescriptorType:
        return getattr(torch.Tensor, value.__name__, None) is value
    if kind is FunctionType:  # by its globals, since a wrapper copies `__module__`
        return any(value.__globals__ is vars(home) for home in (torch.functional, torch.nn.functional))
    return kind is BuiltinFunctionType and any(
        getattr(home, value.__name__, None) is value for home in private.OPERATOR_NAMESPACES
    )


def reads_a_setting(function: Any) -> bool:
    return id(function) in _SETTING_IDS


def is_written_in_c(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def is_plain_object(value: Any) -> bool:
    """Whether all its state is in its `__dict__` or its items, as a module's or a configuration's is."""
    kind = type(value)
    in_python = not any(is_written_in_c(base) and base not in _PLAIN_BASES for base in kind.__mro__)
    return kind is object or (in_python and kind.__dictoffset__ != 0)
