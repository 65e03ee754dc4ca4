"""Compiles what a call of a patched model will need, by making that call and then undoing it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from normgen.adapters.torch.tensors import is_plain
from normgen.device.cubins import awaited
from normgen.errors import CallError
from normgen.torch.patching.router import only_preparing
from normgen.torch.private import TorchDispatchMode, arguments_of, tree_leaves


def call_of(model: nn.Module, example_inputs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise CallError(
            "`example_inputs` would give the model's lazy modules their shapes; run it once first"
        )
    if isinstance(example_inputs, Mapping):
        return (), example_inputs
    if not isinstance(example_inputs, tuple | list | Tensor):
        kind = type(example_inputs).__name__
        raise CallError(f"`example_inputs` is a tuple of arguments or a dictionary of keywords, not {kind}")
    return (example_inputs,) if isinstance(example_inputs, Tensor) else example_inputs, {}


def warm_up(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    attributes = [list(vars(module).values()) for module in model.modules()]
    tensors = list(filter(is_plain, tree_leaves([attributes, list(args), dict(kwargs)])))
    gpus = sorted({tensor.get_device() for tensor in tensors if tensor.is_cuda})
    with (
        torch.random.fork_rng(gpus),
        _attributes_kept(model),
        _Undoing(tensors),
        only_preparing() as deferred,
    ):
        model(*args, **kwargs)
    for compilation in deferred.compilations:
        awaited(compilation)
    for compare in deferred.comparisons.values():
        compare()


@contextmanager
def _attributes_kept(model: nn.Module) -> Iterator[None]:
    tables = [vars(module) for module in model.modules()]
    containers = [
        *tables,
        *(of for table in tables for of in table.values() if isinstance(of, list | dict | set)),
    ]
    contents = list(map(copy.copy, containers))
    try:
        yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            refill: Callable[[Any], None] = (
                container.extend if isinstance(container, list) else container.update
            )
            container.clear()
            refill(content)


class _Undoing(TorchDispatchMode):
    """Copies a tensor's memory just before it is written, and puts it back at the end."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._aliases = [(tensor, tensor.data) for tensor in tensors]  # `tensor.data = ...` is no operator
        self._untouched = {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}
        self._copies: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = dict(zip((each.name for each in arguments_of(func)), args, strict=False)) | (kwargs or {})
        written = [
            named.get(each.name)
            for each in arguments_of(func)
            if each.is_write or each.name.startswith("running_")  # batch norm does not own up to it
        ]
        for storage in (tensor.untyped_storage() for tensor in filter(is_plain, tree_leaves(written))):
            if StorageWeakRef(storage) in self._untouched:
                self._untouched.remove(StorageWeakRef(storage))
                self._copies.append((storage, storage.clone()))
        return func(*args, **(kwargs or {}))

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for storage, content in self._copies:
            if storage.nbytes() != content.nbytes():
                storage.resize_(content.nbytes())
            storage.copy_(content)
        for tensor, alias in self._aliases:
            if not tensor.is_set_to(alias):
                tensor.data = alias
