"""Shows the backend a model's graphs as they would be on a GPU, with fake tensors and no GPU."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from benchmarks.models.compiled_models import Built
from normgen.torch.compiling.compilation import Compilation
from normgen.torch.compiling.modes import Modes
from normgen.torch.compiling.nodes import dense_strides, memory_order
from normgen.torch.compiling.rewrite import Settings, rewrite
from normgen.torch.compiling.sites import CallSite

_H100 = SimpleNamespace(major=9, minor=0, memory_clock_rate=2_619_000, memory_bus_width=5120)


def show_regions(build: Callable[[], Built], show: Callable[[Sequence[CallSite]], None]) -> None:
    """Calls `show` with the regions of each graph of one step, also those whose ops would be too slow."""

    def backend(graph: GraphModule, _: Any) -> Any:
        original = GraphModule(graph, copy.deepcopy(graph.graph))
        rewrite(graph, Settings(show=show), Modes.current(), _NoKernels())
        return original.forward

    torch.compiler.reset()
    with fake_gpu():
        with torch.device("cuda"), _NoValues():
            model, step = build()
        step(torch.compile(model, backend=backend, dynamic=False))


class _NoKernels(Compilation):
    def gpu(self, device: torch.device) -> None:
        return None

    def expect_plans(self) -> None:
        pass


class _NoValues(TorchFunctionMode):
    """While a model is built: weights need no values, and schedules such as drop rates do."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__module__", "") == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        is_real = [type(of) is Tensor for of in args if isinstance(of, Tensor)]
        if kwargs.get("device") == "cpu" or (is_real and all(is_real)):
            with unset_fake_temporarily():
                return function(*args, **kwargs)
        return function(*args, **kwargs)


@contextmanager
def fake_gpu() -> Iterator[None]:
    """Within it, new tensors are fake, and a step has no backward pass."""
    stand_ins = {
        "torch.utils.swap_tensors": _swap,
        "torch.nn.init.trunc_normal_": lambda tensor, *_, **__: tensor,
        "torch.Tensor.backward": lambda _: None,
    }
    with (
        warnings.catch_warnings(action="ignore"),
        _patched(stand_ins),
        nullcontext() if torch.cuda.is_available() else _fake_driver(),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield


@contextmanager
def _fake_driver() -> Iterator[None]:
    """Without one, PyTorch would turn autocast off, ignore cuDNN's layouts and take attention apart."""
    stand_ins = {
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        "torch.cuda.is_bf16_supported": lambda *_: True,
        "torch.cuda._lazy_init": lambda: None,
        "torch.cuda._get_device_properties": lambda _: _H100,
        "torch.cuda.device_count": lambda: 1,
        "torch._C._conv_determine_backend_memory_format": _convolved_layout,
    }
    with _patched(stand_ins), torch.library._scoped_library("aten", "IMPL") as library:
        for key in ("CUDA", "AutogradCUDA"):
            library.impl("scaled_dot_product_attention", _attention, key)
        yield


@contextmanager
def _patched(stand_ins: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in, create=True))
        yield


def _swap(first: Tensor, second: Tensor) -> None:
    """`Module.to` swaps fake parameters, and PyTorch refuses to since they have weak references."""
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


def _convolved_layout(images: Tensor, weight: Tensor, _: Any) -> torch.memory_format:
    layouts = map(torch._prims_common.suggest_memory_format, (images, weight))
    return next((of for of in layouts if of is not torch.contiguous_format), torch.contiguous_format)


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Any = None, *_: Any, **__: Any) -> Tensor:
    """The result lies as the query does."""
    shape = *query.shape[:-1], value.shape[-1]
    result = torch.empty_strided(
        shape, dense_strides(shape, memory_order(query)), dtype=query.dtype, device=query.device
    )
    return result + sum(of.sum().to(query.dtype) for of in (query, key, value, mask) if of is not None)
