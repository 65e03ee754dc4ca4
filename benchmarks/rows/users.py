"""Formulas and shapes that users bring, each a kind of work that a norm over rows or channels is not."""

from dataclasses import replace
from pathlib import Path

from benchmarks.rows.row import CHANNELS_LAST, Array, Row


def _sinkhorn(rounds: int) -> str:
    lines = ["plan0 = exp(x - detach(max(x, J)))"]
    lines += [f"plan{n + 1} = plan{n} / (sum(plan{n}, {'JI'[n % 2]}) + 1e-6)" for n in range(2 * rounds)]
    return "\n".join(["op sinkhorn(x: [T, I, J]) -> y {", *lines, f"y = plan{2 * rounds}", "}"])


def _resize_by(factor: int) -> str:
    """Bilinear, with the corners aligned."""
    return f"""
op resize_by_{factor}(x: [N, C, H, W], I: axis = {factor} * size(H), J: axis = {factor} * size(W),
        P: axis = 2, Q: axis = 2) -> y: [N, C, I, J] like_order(x) {{
    row = index(I) * ((size(H) - 1) / (size(I) - 1))
    column = index(J) * ((size(W) - 1) / (size(J) - 1))
    near = x[H = i64(floor(row)) + index(P), W = i64(floor(column)) + index(Q) else 0]
    y = sum(near * abs(row - floor(row) + index(P) - 1) * abs(column - floor(column) + index(Q) - 1), P, Q)
}}"""


_SPEC = (
    Path(__file__).with_name("user_ops.norm").read_text("utf-8")
    + _sinkhorn(20)
    + _resize_by(2)
    + _resize_by(4)
)


def _bf16(*shape: int) -> Array:
    return Array(shape, "bf16")


def _f32(*shape: int) -> Array:
    return Array(shape, "f32")


def _ids(*shape: int, below: int) -> Array:
    return Array(shape, "i64", "ids", below)


def _row(name: str, op: str, *outputs: Array, trains: bool = True, **inputs: Array) -> Row:
    spec = _SPEC if f"op {op}(" in _SPEC else ""
    return Row(name, "user", op, inputs, outputs, trains=trains, spec=spec)


def _like_x(name: str, op: str, x: Array, outputs: int = 1, **others: Array) -> Row:
    return _row(name, op, *[x] * outputs, x=x, **others)


def _affine(vector: Array) -> dict[str, Array]:
    return {"weight": vector, "bias": vector}


def _moe_add_rms(tokens: int) -> Row:
    x = _bf16(tokens, 7168)
    routed = {"rows": _ids(tokens, 8, below=8 * tokens), "gates": _f32(tokens, 8)}
    inputs = {"experts": _bf16(8 * tokens, 7168), **routed, "shared": x, "residual": x, "weight": _bf16(7168)}
    return _row(f"moe_add_rms {tokens}x8x7168", "moe_add_rms", x, x, trains=False, **inputs)


def _qk_norm_rotary() -> Row:
    q, k, angles = _bf16(8192, 32, 128), _bf16(8192, 8, 128), Array((8192, 64), "bf16", "fixed")
    inputs = {"q": q, "k": k, "cos": angles, "sin": angles, "q_weight": _bf16(128), "k_weight": _bf16(128)}
    return _row("qk_norm_rotary 8192x(32+8)x128", "qk_norm_rotary", q, k, **inputs)


USER_ROWS = (
    _row(
        "moe_combine 4096x8x2048",
        "moe_combine",
        _bf16(4096, 2048),
        expert_out=_bf16(32768, 2048),
        rows=_ids(4096, 8, below=32768),
        gates=_bf16(4096, 8),
    ),
    _moe_add_rms(4096),
    _moe_add_rms(32),
    _row(
        "layer_mix 12x4096x768", "layer_mix", _bf16(4096, 768), layers=_bf16(12, 4096, 768), shares=_bf16(12)
    ),
    _row(
        "rms_nvfp4 8192x7168",
        "rms_nvfp4",
        Array((8192, 3584), "u8"),
        Array((8192, 448), "f8e4m3"),
        trains=False,
        x=_bf16(8192, 7168),
        weight=_bf16(7168),
    ),
    replace(_like_x("sinkhorn 64x4x4 f32", "sinkhorn", _f32(64, 4, 4)), trains=False),
    _row("silu_and_mul 4096x28672", "silu_and_mul", _bf16(4096, 14336), x=_bf16(4096, 28672)),
    _row(
        "cross_entropy 2048x50257",
        "cross_entropy",
        _f32(2048),
        logits=_bf16(2048, 50257),
        labels=_ids(2048, below=50257),
    ),
    _like_x("softmax 512x131072", "softmax", _bf16(512, 131072)),
    _like_x("batch_norm 262144x67 f32", "plain_batch_norm", _f32(262144, 67), **_affine(_f32(67))),
    _like_x(
        "layer_norm 32x1500x768 transposed",
        "layer_norm",
        Array((32, 1500, 768), "bf16", order=(0, 2, 1)),
        **_affine(_bf16(768)),
    ),
    _row(
        "embedding 1000000x16 f32",
        "embedding",
        _f32(10**6, 16),
        table=_f32(10**6, 16),
        ids=_ids(10**6, below=10**6),
    ),
    _row(
        "bilinear_warp 8x64x256x256 f32",
        "bilinear_warp",
        _f32(8, 64, 256, 256),
        image=_f32(8, 64, 256 * 256),
        across=Array((8, 256, 256), "f32", "near", 2),
        down=Array((8, 256, 256), "f32", "near", 1),
    ),
    _like_x("double_centre 4096x4096 f32", "double_centre", _f32(4096, 4096)),
    _like_x(
        "global_response_norm 32x384x56x56 nhwc",
        "global_response_norm",
        Array((32, 384, 56, 56), "bf16", order=CHANNELS_LAST),
        **_affine(_bf16(384)),
    ),
    _like_x(
        "dynamic_tanh 8192x4096", "dynamic_tanh", _bf16(8192, 4096), alpha=_bf16(), **_affine(_bf16(4096))
    ),
    _row(
        "demodulate 16x512x512x9 f32",
        "demodulate",
        _f32(16, 512, 512, 9),
        weight=_f32(512, 512, 9),
        style=_f32(16, 512),
    ),
    _like_x(
        "adaptive_group_silu 32x320x64x64 nhwc",
        "adaptive_group_silu",
        Array((32, 320, 64, 64), "bf16", order=CHANNELS_LAST),
        **_affine(_bf16(320)),
        scale=_bf16(32, 320),
        shift=_bf16(32, 320),
    ),
    _qk_norm_rotary(),
    _like_x(
        "sandwich 8192x3584",
        "sandwich",
        _bf16(8192, 3584),
        outputs=2,
        residual=_bf16(8192, 3584),
        before=_bf16(3584),
        after=_bf16(3584),
    ),
)


def _resize(label: str, channels: int, side: int, factor: int, order: tuple[int, ...] = ()) -> Row:
    x, y = (Array((8, channels, n, n), "bf16", order=order) for n in (side, side * factor))
    row = _row(f"resize 8x{channels}x{side}x{side} by {factor}{label}", f"resize_by_{factor}", y, x=x)
    return replace(row, unread=("x",))


# Kinds that the rows above lack. They are timed with them, and are in none of their means.
FURTHER_ROWS = (
    _row(
        "mean_of_rows 16384x16x128",
        "mean_of_rows",
        _bf16(16384, 128),
        trains=False,
        table=_bf16(200_000, 128),
        ids=_ids(16384, 16, below=200_000),
    ),
    _resize("", 32, 128, 4),
    _resize(" nhwc", 256, 74, 2, CHANNELS_LAST),
    _like_x(
        "bucket_bias 128x8x200x200",
        "bucket_bias",
        _bf16(128, 8, 200, 200),
        buckets=_ids(128, 200, 200, below=129),
        table=_f32(129),
    ),
)
