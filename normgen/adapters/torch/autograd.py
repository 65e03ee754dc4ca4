"""What autograd asks of a call, whether it runs at once or goes through the dispatcher."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from normgen.adapters.torch import private
from normgen.adapters.torch.tensors import DTYPE_OF_TORCH, are_plain, empty, has_tangent
from normgen.binding.signature import Arguments, Number, Signature
from normgen.errors import CallError
from normgen.ir.dtypes import FLOATS
from normgen.ir.op import Op
from normgen.runtime.backward import Backward


def with_modes(signature: Signature, arguments: Arguments) -> Arguments:
    """Adds to the options what PyTorch's modes say: the gradients that are needed, and determinism."""
    op, tensors = signature.op, signature.by_name(arguments.arrays)
    needy = [name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()]
    if needy and not tensors.keys() <= signature.inputs.keys():
        raise CallError(
            f"{op.name}: `out=` cannot be differentiated, and a tensor of this call requires a gradient; "
            "drop `out=`, or call under `torch.no_grad()`"
        )
    check_state(op, tensors)
    wrt = tuple(name for name in needy if DTYPE_OF_TORCH.get(tensors[name].dtype) in FLOATS)
    deterministic = arguments.options.deterministic or private.always_deterministic()
    return arguments._replace(
        options=arguments.options._replace(wrt=wrt or None, deterministic=deterministic)
    )


def check_state(op: Op, tensors: Mapping[str, torch.Tensor]) -> None:
    for name, state in ((name, tensors[name]) for name in op.updates if name in tensors):
        # AOTAutograd wraps every leaf, after Dynamo has put the real one to this check.
        is_result = state.requires_grad and not (state.is_leaf or private.is_functional(state))
        if (is_result and torch.is_grad_enabled()) or has_tangent(state):
            raise CallError(
                f"{op.name}: the state `{name}` is a result that autograd tracks, and its history would be "
                f"wrong once it is updated; pass `{name}.detach()`, or make its new value an output"
            )


def run_backward(backward: Backward, tensors: Sequence[Any], parameters: Sequence[Number]) -> Any:
    """As `Backward.run`, or None unless all tensors are plain."""
    if (gradients := backward.paths.run(tensors, parameters)) is not None or not are_plain(tensors):
        return gradients
    cotangents = tensors[len(backward.kept) :]
    if not set(backward.reads(backward.with_gradients(cotangents))) <= set(backward.kept):
        zeros = [
            empty(backward.forward.views[name], tensors).zero_()
            if given is None and name in backward.differentiable
            else given
            for name, given in zip(backward.outputs, cotangents, strict=True)
        ]
        tensors = [*tensors[: len(backward.kept)], *zeros]
    return backward.run(tensors, parameters)
