"""Scales and caches as serving libraries pass them."""

import pytest
import torch
from torch import func

import normgen
from normgen import std


def _call(x, scales, global_scale):
    return std.rms_norm_nvfp4_tiled(x, scales, None, global_scale).view(torch.uint8)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn])
def test_tiled_scales_as_a_matrix_or_as_bytes(where, dtype, backend):
    x, global_scale = torch.randn(3, 64, device=where), torch.tensor([2.0], device=where)
    flat, matrix = (torch.zeros(shape, dtype=torch.uint8, device=where) for shape in (512, (128, 4)))
    expected = _call(x, flat.view(torch.float8_e4m3fn), global_scale[0])
    call = torch.compile(_call, backend=backend, fullgraph=True) if backend else _call
    assert torch.equal(call(x, matrix.view(dtype), global_scale), expected)
    assert flat.any() and torch.equal(matrix.flatten(), flat)
    with pytest.raises(normgen.CallError, match="must be contiguous"):
        _call(x, matrix.view(dtype).T, global_scale)


def test_a_number_with_a_dimension_has_derivatives_of_its_shape(where):
    x, alpha = torch.randn(3, 8, device=where), torch.tensor([0.7], device=where, requires_grad=True)

    def derivatives(function):
        (first,) = torch.autograd.grad(function(x, alpha).sum(), alpha, create_graph=True)
        batch = func.vmap(func.grad(lambda alpha: function(x, alpha).sum()))(torch.stack([alpha, alpha]))
        return first, batch, *torch.autograd.grad(first.sum() + function(x, alpha).sum(), alpha)

    torch.testing.assert_close(derivatives(std.dynamic_tanh), derivatives(lambda x, a: torch.tanh(a * x)))


def test_keys_and_values_go_into_fp8_caches(where):
    q, angles = torch.randn(2, 1, 16, device=where), torch.randn(5, 8, device=where)
    slots, scale = torch.tensor([3, 1], device=where), torch.tensor([0.25], device=where)
    wide, narrow = (torch.zeros(2, 1, 4, 1, 16, device=where).to(of) for of in (q.dtype, torch.float8_e4m3fn))
    std.qk_norm_rotary_kv_write(q, q, q, slots, angles, angles, slots, *wide)
    std.qk_norm_rotary_kv_write(q, q, q, slots, angles, angles, slots, *narrow, k_scale=scale, v_scale=scale)
    torch.testing.assert_close(narrow.float() * scale, wide, rtol=2**-4, atol=2**-11)
