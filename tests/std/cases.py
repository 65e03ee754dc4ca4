"""One small example of each built-in op, with its formula in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional as F

import normgen

EPS = 0.01  # large, so that a misplaced epsilon shows
MOMENTUM = 0.3
DROPOUT = {"seed": 7, "p": 0.25}

Maker = Callable[[np.random.Generator], np.ndarray]


@dataclass(frozen=True)
class Case:
    inputs: dict[str, tuple[int, ...] | Maker]  # in the op's order; a shape stands for normal values
    formula: Callable  # of the inputs; overwrites the state as the op does
    keywords: dict = field(default_factory=lambda: {"eps": EPS})

    def arrays(self, dtype=np.float64) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        made = {
            name: how(rng) if callable(how) else rng.normal(0.5, 2, how) for name, how in self.inputs.items()
        }
        return {
            name: array.astype(dtype) if array.dtype.kind == "f" else array for name, array in made.items()
        }


def as_tuple(results):
    return () if results is None else results if isinstance(results, tuple) else (results,)


def as_tensor(array, device="cpu"):
    """A copy. PyTorch does not know NumPy's 8-bit floats."""
    bits = np.array(array, order="C").view(f"i{array.itemsize}")
    return torch.tensor(bits, device=device).view(getattr(torch, array.dtype.name))


def ids(limit, *shape, least=0):
    return lambda rng: rng.integers(least, limit, shape)


def layer_norm(x, weight=None, bias=None):
    return F.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def rms_norm(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def pre_norm(norm):
    return lambda x, residual, *affine: (norm(x + residual, *affine), x + residual)


def post_norm(norm):
    return lambda x, residual, *affine: norm(x + residual, *affine)


def with_dropout(op_name, norm):
    def formula(x, residual, *affine):
        # The mask depends on the seed and the positions alone, so the op's answer for ones reveals it.
        _, stream = getattr(normgen.std, op_name)(np.ones(x.shape), np.zeros(x.shape), **DROPOUT)
        kept = torch.from_numpy(stream != 0)
        assert abs(kept.double().mean() - (1 - DROPOUT["p"])) < 0.1
        return pre_norm(norm)(x * kept / (1 - DROPOUT["p"]), residual, *affine)

    return formula


def rotary(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    turned = torch.complex(first, second) * torch.complex(cos, sin)[:, None]
    return torch.cat([turned.real, turned.imag], dim=-1)


def quantize(values, dtype, block):
    blocks = values.detach().unflatten(-1, (-1, block))
    largest = 127 if dtype == torch.int8 else 448
    scale = blocks.abs().amax(-1) / largest
    scaled = (blocks / scale[..., None]).flatten(-2)
    return (scaled.round() if dtype == torch.int8 else scaled).to(dtype), scale.float()


def token_quantized(dtype):
    return Case(RMS, lambda x, weight: quantize(rms_norm(x, weight), dtype, WIDTH))


def block_quantized(dtype):
    def formula(x, residual, weight):
        return *quantize(rms_norm(x + residual, weight), dtype, 8), x + residual

    return Case(ADD_RMS, formula, {"block": 8, "eps": EPS})


def rotary_kv_write(
    q, k, v, positions, cos, sin, slots, k_cache, v_cache, q_weight, k_weight, k_scale, v_scale
):
    cos, sin, is_token = cos[positions], sin[positions], slots >= 0
    with torch.no_grad():
        k_cache.flatten(0, 1)[slots[is_token]] = rotary(rms_norm(k, k_weight), cos, sin)[is_token] / k_scale
        v_cache.flatten(0, 1)[slots[is_token]] = v[is_token] / v_scale
    return rotary(rms_norm(q, q_weight), cos, sin)


def nvfp4(values, global_scale):
    blocks, global_scale = values.detach().unflatten(-1, (-1, 16)), global_scale.detach()
    scale = (blocks.abs().amax(-1) / 6 * global_scale).to(torch.float8_e4m3fn)
    scaled = (blocks * global_scale / scale.double()[..., None]).flatten(-2)
    codes = torch.from_numpy(scaled.numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8))
    return codes[..., ::2] + 16 * codes[..., 1::2], scale


def mxfp8(values):
    blocks = values.detach().unflatten(-1, (-1, 32))
    scale = (blocks.abs().amax(-1) / 448).log2().ceil().exp2()
    return (blocks / scale[..., None]).flatten(-2).to(torch.float8_e4m3fn), scale.to(torch.float8_e8m0fnu)


def write_tiles(scales, plain):
    """A tile of 128 rows by 4 blocks lies in memory as 32 x 4 x 4, and its padding is left alone."""
    rows, blocks = plain.shape
    places = torch.arange(len(scales)).view(-(-rows // 128), -(-blocks // 4), 32, 4, 4)
    places = places.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)
    scales.view(torch.uint8)[places[:rows, :blocks]] = plain.view(torch.uint8)


def block_scaled(kind, adds, tiled):
    block, dtype = (16, ml_dtypes.float8_e4m3fn) if kind == "nvfp4" else (32, ml_dtypes.float8_e8m0fnu)
    shape = (130, 5 * block) if tiled else (2, 3, 2 * block)  # four tiles, of which three are ragged
    inputs = {"x": shape} | ({"residual": shape} if adds else {})
    inputs |= {"scales": lambda rng: np.full(4 * 512, 2**-6, dtype)} if tiled else {}
    inputs |= {"weight": shape[-1:]}
    inputs |= {"global_scale": lambda rng: np.array(7.3)} if kind == "nvfp4" else {}

    def formula(*tensors):
        given = dict(zip(inputs, tensors, strict=True))
        stream = given["x"] + given.get("residual", 0)
        normed = rms_norm(stream, given["weight"])
        y, scale = nvfp4(normed, given["global_scale"]) if kind == "nvfp4" else mxfp8(normed)
        if tiled:
            write_tiles(given["scales"], scale)
        return y, *[scale] * (not tiled), *[stream] * adds

    return Case(inputs, formula)


def batch_norm(x, weight, bias, running_mean, running_var, training=True):
    return F.batch_norm(x, running_mean, running_var, weight, bias, training, MOMENTUM, EPS)


def masked_batch_norm(x, mask, *rest):
    y = torch.zeros_like(x).movedim(1, -1)
    y[mask] = batch_norm(x.movedim(1, -1)[mask], *rest)
    return y.movedim(-1, 1)


def group_norm(x, weight, bias):
    return F.group_norm(x, 2, weight, bias, EPS)


def instance_norm(x, weight, bias):
    return F.instance_norm(x, weight=weight, bias=bias, eps=EPS)


def global_response_norm(x, weight, bias):
    x = x.movedim(1, -1)
    length = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    return (weight * (x * length / (length.mean(-1, keepdim=True) + EPS)) + bias + x).movedim(-1, 1)


def moe_combine(expert_out, rows, gates):
    weights = torch.where(rows >= 0, gates, 0)
    return F.embedding_bag(rows.clamp(min=0), expert_out, per_sample_weights=weights, mode="sum")


def router(logits):
    chosen = logits.softmax(-1).topk(3)
    return chosen.values / chosen.values.sum(-1, keepdim=True), chosen.indices.int()


def cross_entropy(logits, labels):
    options = {"ignore_index": -1, "reduction": "none", "label_smoothing": 0.1}
    return F.cross_entropy(logits.movedim(-1, 1), labels, **options)


def soft_capped(logits, labels):
    return F.cross_entropy((logits / 3).tanh().movedim(-1, 1) * 3, labels, reduction="none", ignore_index=-1)


def kl_divergence(student, teacher):
    logs = ((each / 2).log_softmax(-1) for each in (student, teacher))
    return F.kl_div(*logs, reduction="none", log_target=True).sum(-1)


def interleaved(x, cos, sin):
    turned = torch.view_as_complex(x[..., :6].unflatten(-1, (3, 2))) * torch.complex(cos, sin)[:, None]
    return torch.cat([torch.view_as_real(turned).flatten(-2), x[..., 6:]], -1)


def causal_conv_silu(x, weight, bias):
    return F.silu(F.conv1d(F.pad(x, (3, 0)), weight[:, None], bias, groups=len(weight)))


def pcen(x, smoothing, gain, bias, power):
    averages = [x[..., 0]]
    for frame in x.unbind(2)[1:]:
        averages.append(torch.lerp(averages[-1], frame, smoothing))
    level = x / (torch.stack(averages, 2) + EPS) ** gain[:, None]
    return (level + bias[:, None]) ** power[:, None] - (bias**power)[:, None]


def fractions(*shape):
    return lambda rng: rng.uniform(0.1, 0.9, shape)


def bags(rng):
    return np.vstack([rng.integers(7, size=(5, 4)), [2, 2, 2, 2], [2, 5, 2, 5]])


def adaptive_group_norm_silu(x, scale, shift, *affine):
    return F.silu(group_norm(x, *affine) * (1 + scale[..., None, None]) + shift[..., None, None])


def bilinear_warp(image, row, column):
    height, width = image.shape[2:]
    grid = torch.stack([column / (width - 1), row / (height - 1)], -1) * 2 - 1
    return F.grid_sample(image, grid, padding_mode="zeros", align_corners=True)


def cumulative_layer_norm(x, weight, bias):
    so_far = [x[..., :end] for end in range(1, x.shape[-1] + 1)]
    frames = [F.group_norm(each, 1, weight, bias, EPS)[..., -1] for each in so_far]
    return torch.stack(frames, -1)


def segments(rng):
    """Of five: not sorted, and one is empty."""
    return rng.permutation([0] * 3 + [1] * 2 + [3] * 4 + [4] * 2)


def in_each_segment(formula):
    def whole(x, segment, *rest):
        y = torch.zeros_like(x)
        for each in segment.unique():
            y[segment == each] = formula(x[segment == each], *rest)
        return y

    return whole


def over_rows(norm):
    return in_each_segment(lambda rows, *affine: norm(rows.T[None], *affine)[0].T)


WIDTH = 24
TOKENS, FEATURES = (2, 5, WIDTH), (WIDTH,)
RMS = {"x": TOKENS, "weight": FEATURES}
ADD_RMS = {"x": TOKENS, "residual": TOKENS, "weight": FEATURES}
LAYER, ADD_LAYER = RMS | {"bias": FEATURES}, ADD_RMS | {"bias": FEATURES}
LIGHTSEQ = LAYER | {"residual_bias": FEATURES}
QK, QK_WEIGHTS = {"q": (2, 5, 4, 16), "k": (2, 5, 2, 16)}, {"q_weight": (16,), "k_weight": (16,)}

PICTURES, CHANNELS = (3, 6, 4, 5), (6,)
AFFINE = {"weight": CHANNELS, "bias": CHANNELS}
IMAGE, ADD_IMAGE = {"x": PICTURES} | AFFINE, {"x": PICTURES, "residual": PICTURES} | AFFINE
RUNNING = {"running_mean": CHANNELS, "running_var": lambda rng: rng.uniform(0.5, 2, CHANNELS)}
STATE = {*RUNNING, "k_cache", "v_cache", "scales"}
TRAINING, GROUPED = {"momentum": MOMENTUM, "eps": EPS}, {"groups": 2, "eps": EPS}
ROUTED = {"expert_out": (6, WIDTH), "rows": ids(6, 9, 2, least=-1), "gates": (9, 2)}

CASES = {
    "layer_norm": Case(LAYER, layer_norm),
    "add_layer_norm": Case(ADD_LAYER, pre_norm(layer_norm)),
    "add_layer_norm_post": Case(ADD_LAYER, post_norm(layer_norm)),
    "layer_norm_residual_bias": Case(LIGHTSEQ, lambda x, w, b, extra: (layer_norm(x, w, b), x + extra)),
    "layer_norm_residual_bias_post": Case(
        LIGHTSEQ, lambda x, w, b, extra: (layer_norm(x, w, b), layer_norm(x, w, b) + extra)
    ),
    "dropout_add_layer_norm": Case(
        ADD_LAYER, with_dropout("dropout_add_layer_norm", layer_norm), DROPOUT | {"eps": EPS}
    ),
    "adaptive_layer_norm": Case(
        {"x": TOKENS, "scale": (2, WIDTH), "shift": (2, WIDTH)},
        lambda x, scale, shift: torch.addcmul(shift[:, None], layer_norm(x), 1 + scale[:, None]),
    ),
    "dynamic_tanh": Case(
        {"x": TOKENS, "alpha": lambda rng: np.array(0.4), "weight": FEATURES, "bias": FEATURES},
        lambda x, alpha, weight, bias: torch.addcmul(bias, (x * alpha).tanh(), weight),
        {},
    ),
    "rms_norm": Case(RMS, rms_norm),
    "add_rms_norm": Case(ADD_RMS, pre_norm(rms_norm)),
    "add_rms_norm_post": Case(ADD_RMS, post_norm(rms_norm)),
    "dropout_add_rms_norm": Case(
        ADD_RMS, with_dropout("dropout_add_rms_norm", rms_norm), DROPOUT | {"eps": EPS}
    ),
    "gemma_rms_norm": Case(RMS, lambda x, weight: rms_norm(x, weight + 1)),
    "llama_rms_norm": Case(RMS, rms_norm),
    "gated_rms_norm": Case(
        {"x": TOKENS, "gate": TOKENS, "weight": FEATURES},
        lambda x, gate, weight: rms_norm((x * F.silu(gate)).unflatten(-1, (2, -1))).flatten(-2) * weight,
        GROUPED,
    ),
    "qk_norm": Case(QK | QK_WEIGHTS, lambda q, k, wq, wk: (rms_norm(q, wq), rms_norm(k, wk))),
    "qk_norm_rotary": Case(
        QK | {"cos": (5, 8), "sin": (5, 8)} | QK_WEIGHTS,
        lambda q, k, cos, sin, wq, wk: (rotary(rms_norm(q, wq), cos, sin), rotary(rms_norm(k, wk), cos, sin)),
    ),
    "rms_norm_fp8": token_quantized(torch.float8_e4m3fn),
    "rms_norm_int8": token_quantized(torch.int8),
    "add_rms_norm_block_fp8": block_quantized(torch.float8_e4m3fn),
    "add_rms_norm_block_int8": block_quantized(torch.int8),
    # Some of these rows are shorter than eps.
    "l2_norm": Case({"x": TOKENS}, lambda x: F.normalize(x, dim=-1, eps=10), {"eps": 10}),
    "weight_norm": Case(
        {"direction": (6, 4, 3), "magnitude": CHANNELS},
        lambda direction, magnitude: F.normalize(direction, dim=(1, 2)) * magnitude[:, None, None],
        {},
    ),
    "batch_norm": Case(IMAGE | RUNNING, batch_norm, TRAINING),
    "batch_norm_relu": Case(IMAGE | RUNNING, lambda *inputs: batch_norm(*inputs).relu(), TRAINING),
    "batch_norm_add_relu": Case(
        ADD_IMAGE | RUNNING, lambda x, residual, *rest: (batch_norm(x, *rest) + residual).relu(), TRAINING
    ),
    "batch_norm_eval": Case(IMAGE | RUNNING, lambda *inputs: batch_norm(*inputs, training=False)),
    "masked_batch_norm": Case(
        {"x": PICTURES, "mask": lambda rng: rng.random((3, 4, 5)) < 0.6} | AFFINE | RUNNING,
        masked_batch_norm,
        TRAINING,
    ),
    "group_norm": Case(IMAGE, group_norm, GROUPED),
    "group_norm_silu": Case(IMAGE, lambda *inputs: F.silu(group_norm(*inputs)), GROUPED),
    "group_norm_add_relu": Case(
        ADD_IMAGE, lambda x, residual, *affine: (group_norm(x, *affine) + residual).relu(), GROUPED
    ),
    "instance_norm": Case(IMAGE, instance_norm),
    "instance_norm_relu": Case(IMAGE, lambda *inputs: instance_norm(*inputs).relu()),
    "channel_layer_norm": Case(
        IMAGE, lambda x, *affine: layer_norm(x.movedim(1, -1), *affine).movedim(-1, 1)
    ),
    "global_response_norm": Case(IMAGE, global_response_norm),
    "gather_last": Case(
        {"x": TOKENS, "index": ids(WIDTH, 2, 5, 31)}, lambda x, index: x.gather(-1, index), {}
    ),
    "gather_axis0": Case({"x": (7, 3, 8), "index": ids(7, 4, 3, 8)}, lambda x, index: x.gather(0, index), {}),
    "gather_axis1": Case({"x": (3, 7, 8), "index": ids(7, 3, 9, 8)}, lambda x, index: x.gather(1, index), {}),
    "index_select": Case({"x": (7, 3, 8), "index": ids(7, 9)}, lambda x, index: x.index_select(0, index), {}),
    "embedding": Case(
        {"table": (7, WIDTH), "ids": ids(7, 2, 5)}, lambda table, at: F.embedding(at, table), {}
    ),
    "embedding_layer_norm": Case(
        {
            "table": (7, WIDTH),
            "ids": ids(7, 2, 5),
            "positions": (5, WIDTH),
            "weight": FEATURES,
            "bias": FEATURES,
        },
        lambda table, at, positions, *affine: layer_norm(F.embedding(at, table) + positions, *affine),
    ),
    "embedding_bag": Case(
        {"table": (7, WIDTH), "ids": bags},
        lambda table, at: F.embedding_bag(at, table, padding_idx=2),
        {"padding_idx": 2},
    ),
    "moe_combine": Case(ROUTED, moe_combine, {}),
    "moe_combine_add_rms_norm": Case(
        ROUTED | {"residual": (9, WIDTH), "weight": FEATURES, "shared": (9, WIDTH)},
        lambda out, rows, gates, residual, weight, shared: pre_norm(rms_norm)(
            moe_combine(out, rows, gates) + shared, residual, weight
        ),
    ),
    "silu_and_mul": Case({"x": TOKENS}, lambda x: F.silu(x[..., : WIDTH // 2]) * x[..., WIDTH // 2 :], {}),
    "topk_router": Case({"logits": TOKENS}, router, {"K": 3}),
    "qk_norm_rotary_kv_write": Case(
        {"q": (5, 4, 16), "k": (5, 2, 16), "v": (5, 2, 16)}
        | {"positions": ids(9, 5), "cos": (9, 8), "sin": (9, 8)}
        | {"slots": lambda rng: np.array([7, -1, 0, 11, 4])}
        | {"k_cache": (3, 4, 2, 16), "v_cache": (3, 4, 2, 16)}
        | QK_WEIGHTS
        | {"k_scale": (), "v_scale": ()},
        rotary_kv_write,
    ),
    **{
        f"{'add_' * adds}rms_norm_{kind}{'_tiled' * tiled}": block_scaled(kind, adds, tiled)
        for kind, adds, tiled in product(["nvfp4", "mxfp8"], [False, True], [False, True])
    },
    "softmax": Case({"x": TOKENS}, lambda x: x.softmax(-1), {}),
    "log_softmax": Case({"x": TOKENS}, lambda x: x.log_softmax(-1), {}),
    "cross_entropy": Case(
        {"logits": TOKENS, "labels": lambda rng: np.array([[3, -1, 0, 23, 3], [-1, 8, 1, 15, 9]])},
        cross_entropy,
        {"ignore_index": -1, "smoothing": 0.1},
    ),
    "soft_capped_cross_entropy": Case(
        {"logits": TOKENS, "labels": ids(WIDTH, 2, 5, least=-1)}, soft_capped, {"cap": 3, "ignore_index": -1}
    ),
    "kl_divergence": Case({"student": TOKENS, "teacher": TOKENS}, kl_divergence, {"temperature": 2}),
    "partial_rotary": Case(
        {"x": (2, 5, 4, 16), "cos": (5, 4), "sin": (5, 4)},
        lambda x, cos, sin: torch.cat([rotary(x[..., :8], cos, sin), x[..., 8:]], -1),
        {},
    ),
    "interleaved_rotary": Case({"x": (2, 5, 4, 12), "cos": (5, 3), "sin": (5, 3)}, interleaved, {}),
    "causal_conv_silu": Case({"x": (2, 6, 9), "weight": (6, 4), "bias": CHANNELS}, causal_conv_silu, {}),
    "pcen": Case(
        {"x": fractions(2, 6, 9)} | dict.fromkeys(["smoothing", "gain", "bias", "power"], fractions(6)), pcen
    ),
    "adaptive_group_norm_silu": Case(
        {"x": PICTURES, "scale": (3, 6), "shift": (3, 6)} | AFFINE, adaptive_group_norm_silu, GROUPED
    ),
    # An even window, which has a side that is longer.
    "local_response_norm": Case(
        {"x": PICTURES},
        lambda x: F.local_response_norm(x, 4, 0.3, 0.6, 2),
        {"K": 4, "alpha": 0.3, "beta": 0.6, "k": 2},
    ),
    "bilinear_warp": Case({"image": PICTURES, "row": (3, 7, 3), "column": (3, 7, 3)}, bilinear_warp, {}),
    "cumulative_layer_norm": Case({"x": (2, 6, 9)} | AFFINE, cumulative_layer_norm),
    "graph_norm": Case(
        {"x": (11, 6), "batch": segments} | AFFINE, over_rows(instance_norm), {"G": 5, "eps": EPS}
    ),
    "segment_softmax": Case(
        {"x": (11, 3), "segments": segments}, in_each_segment(lambda rows: rows.softmax(0)), {"G": 5}
    ),
    "packed_group_norm": Case(
        {"x": (11, 6), "sequences": segments} | AFFINE, over_rows(group_norm), GROUPED | {"S": 5}
    ),
}
