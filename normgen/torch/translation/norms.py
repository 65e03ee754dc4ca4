"""Rules for PyTorch's own norms."""

import sympy
import torch

from normgen.torch.translation.calls import OperatorCall, rule
from normgen.torch.translation.sizes import Dim, flat
from normgen.torch.translation.terms import (
    Term,
    Value,
    apply,
    reduce,
    size,
    spread,
)


def _affine(call: OperatorCall, unit: Term, dims: tuple[Dim, ...]) -> Value:
    """`dims` are those of the weight and the other vectors."""
    call.recording.norms.add(call.name)
    for name in ("weight", "bias", "running_mean", "running_var"):
        if call.get(name) is not None:
            call.sizes.match(dims, call[name].dims)
    scaled = unit if call["weight"] is None else unit * call["weight"].term
    return call.result(scaled if call.get("bias") is None else scaled + call["bias"].term, call.first.dims)


def _moments(call: OperatorCall, axes: Dim) -> tuple[Term, Term]:
    v = spread(call.first.term, axes)
    return reduce("mean", v, axes), reduce("var", v, axes)


def _standardised(call: OperatorCall, mean: Term, variance: Term) -> Term:
    return (call.first.term - mean) * apply("rsqrt", variance + call.parameter("eps", call["eps"]))


def _spatial(call: OperatorCall) -> Dim:
    for axis in (axes := flat(call.first.dims[2:])):
        axis.is_spatial = True
    return axes


@rule("layer_norm")
def _layer_norm(call: OperatorCall) -> Value:
    dims = call.first.dims[-len(call["normalized_shape"]) :]
    return _affine(call, _standardised(call, *_moments(call, flat(dims))), dims)


@rule("rms_norm")
def _rms_norm(call: OperatorCall) -> Value:
    dims, v, eps = call.first.dims[-len(call["normalized_shape"]) :], call.first.term, call["eps"]
    if eps is None:
        call.assume.dtype(call.first.promotion, among=[torch.float64])
        eps = torch.finfo(torch.promote_types(call.first.dtype, torch.float32)).eps
    return _affine(
        call, v * apply("rsqrt", reduce("mean", v * v, flat(dims)) + call.parameter("eps", eps)), dims
    )


@rule("group_norm")
def _group_norm(call: OperatorCall) -> Value:
    sizes, channels = call.sizes, call.first.dims[1]
    groups = sizes.from_code(call["num_groups"])
    _, members = sizes.regroup(channels, [groups, sizes.quotient(sizes.of(channels), groups)])
    return _affine(call, _standardised(call, *_moments(call, (*members, *_spatial(call)))), (channels,))


@rule("batch_norm", "instance_norm")
def _channel_norm(call: OperatorCall) -> Value:
    batch, channels = call.first.dims[:2]
    running, spatial = (call["running_mean"], call["running_var"]), _spatial(call)
    if not (call.get("training") or call.get("use_input_stats")):
        call.recording.uses_running_stats = True
        return _affine(call, _standardised(call, *(value.term for value in running)), (channels,))
    axes = (*batch, *spatial) if call.name == "batch_norm" else spatial
    call.sizes.bounds.append(sympy.Ne(call.sizes.of(axes), 1))  # PyTorch raises
    mean, variance = _moments(call, axes)
    unbiased = variance * size(axes) / (size(axes) - 1)
    for name, old, new in zip(("running_mean", "running_var"), running, (mean, unbiased), strict=True):
        if old is not None:
            momentum = call.parameter("momentum", call["momentum"])
            new = new if call.name == "batch_norm" else reduce("mean", new, batch)
            call.written[name] = old._replace(term=(1 - momentum) * old.term + momentum * new)
    return _affine(call, _standardised(call, mean, variance), (channels,))
