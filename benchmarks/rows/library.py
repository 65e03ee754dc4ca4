"""The serving, training, vision, speech and graph ops of `normgen.std`, at the sizes of real models."""

from math import prod

from benchmarks.rows.row import CHANNELS_LAST, Array, Row


def _bf16(*shape: int) -> Array:
    return Array(shape, "bf16")


def _row(
    size: str, op: str, *outputs: Array, trains: bool = True, keywords: dict | None = None, **inputs: Array
) -> Row:
    return Row(f"std {op} {size}", "library", op, inputs, outputs, keywords or {}, trains)


def _affine(channels: int, dtype: str = "bf16") -> dict[str, Array]:
    return {"weight": Array((channels,), dtype), "bias": Array((channels,), dtype)}


def kv_write(tokens: int, pages: int = 1536) -> Row:
    """Qwen3-8B's heads. The two caches hold 100 MB at 1,536 pages."""
    q, k, angles = (
        _bf16(tokens, 32, 128),
        _bf16(tokens, 8, 128),
        Array((8192, 64), "f32", "fixed", touched=tokens * 64),
    )
    cache = Array((pages, 16, 8, 128), "bf16", "state", touched=prod(k.shape))
    positions, slots = (
        Array((tokens,), "i64", "ids", 8192),
        Array((tokens,), "i64", "distinct_ids", pages * 16),
    )
    inputs = {"q": q, "k": k, "v": k, "positions": positions, "cos": angles, "sin": angles, "slots": slots}
    inputs |= {"k_cache": cache, "v_cache": cache, "q_weight": _bf16(128), "k_weight": _bf16(128)}
    return _row(f"{tokens}x(32+8+8)x128", "qk_norm_rotary_kv_write", q, trains=False, **inputs)


def _quantized(name: str, add: bool, tiled: bool, tokens: int = 8192, width: int = 7168) -> Row:
    x, op = _bf16(tokens, width), f"{'add_' * add}rms_norm_{name}{'_tiled' * tiled}"
    if name == "nvfp4":
        y, scale = Array((tokens, width // 2), "f4e2m1"), Array((tokens, width // 16), "f8e4m3")
    else:
        y, scale = Array(x.shape, "f8e4m3"), Array((tokens, width // 32), "f8e8m0")
    inputs = {"x": x} | ({"residual": x} if add else {})
    inputs |= {"scales": Array((prod(scale.shape),), scale.dtype, "state")} if tiled else {}
    outputs = [y, *([] if tiled else [scale]), *([x] if add else [])]
    return _row(f"{tokens}x{width}", op, *outputs, trains=False, **inputs, weight=_bf16(width))


def _router(tokens: int, experts: int) -> Row:
    outputs = Array((tokens, 8), "f32"), Array((tokens, 8), "i32")
    return _row(
        f"{tokens}x{experts} f32",
        "topk_router",
        *outputs,
        keywords={"K": 8},
        logits=Array((tokens, experts), "f32"),
    )


def _moe_combine(tokens: int) -> Row:
    x = _bf16(tokens, 7168)
    routed = {
        "rows": Array((tokens, 8), "i64", "distinct_ids", 8 * tokens),
        "gates": Array((tokens, 8), "f32"),
    }
    inputs = {
        "expert_out": _bf16(8 * tokens, 7168),
        **routed,
        "residual": x,
        "weight": _bf16(7168),
        "shared": x,
    }
    return _row(f"{tokens}x8x7168", "moe_combine_add_rms_norm", x, x, **inputs)


def _segmented(op: str, ids: str, x: Array, segments: int, axis: str = "G", affine: bool = True) -> Row:
    inputs = {"x": x, ids: Array(x.shape[:1], "i64", "sorted_ids", segments)}
    inputs |= _affine(x.shape[1], x.dtype) if affine else {}
    size = f"{x.shape[0]}x{x.shape[1]} in {segments}{' f32' * (x.dtype == 'f32')}"
    return _row(size, op, x, keywords={axis: segments}, **inputs)


def _like_x(size: str, op: str, x: Array, **others: Array) -> Row:
    return _row(size, op, x, x=x, **others)


_IMAGE = Array((8, 64, 256, 256), "f32")

LIBRARY_ROWS = (
    _row("4096x28672", "silu_and_mul", _bf16(4096, 14336), x=_bf16(4096, 28672)),
    kv_write(8192),
    kv_write(64),
    *(
        _quantized(name, add, tiled)
        for name in ("nvfp4", "mxfp8")
        for add in (False, True)
        for tiled in (False, True)
    ),
    _router(16384, 256),
    _router(16384, 128),
    _moe_combine(4096),
    _like_x("16384x4096", "softmax", _bf16(16384, 4096)),
    _like_x("2048x32000", "log_softmax", _bf16(2048, 32000)),
    _row(
        "1024x128256",
        "cross_entropy",
        _bf16(1024),
        keywords={"smoothing": 0.1},
        logits=_bf16(1024, 128256),
        labels=Array((1024,), "i64", "ids", 128256),
    ),
    _row(
        "16384x20x128",
        "embedding_bag",
        _bf16(16384, 128),
        table=_bf16(500_000, 128),
        ids=Array((16384, 20), "i64", "ids", 500_000),
    ),
    _like_x(
        "32x320x64x64 nhwc",
        "adaptive_group_norm_silu",
        Array((32, 320, 64, 64), "bf16", order=CHANNELS_LAST),
        scale=_bf16(32, 320),
        shift=_bf16(32, 320),
        **_affine(320),
    ),
    _like_x("128x96x55x55 f32", "local_response_norm", Array((128, 96, 55, 55), "f32")),
    _row(
        "8x64x256x256 f32",
        "bilinear_warp",
        _IMAGE,
        image=_IMAGE,
        row=Array((8, 256, 256), "f32", "near", 1),
        column=Array((8, 256, 256), "f32", "near", 2),
    ),
    _like_x("16x512x4000 f32", "cumulative_layer_norm", Array((16, 512, 4000), "f32"), **_affine(512, "f32")),
    _segmented("graph_norm", "batch", Array((262144, 256), "f32"), 1024),
    _segmented("graph_norm", "batch", _bf16(262144, 256), 8192),
    _segmented("segment_softmax", "segments", Array((2_000_000, 8), "f32"), 100_000, affine=False),
    _segmented("packed_group_norm", "sequences", _bf16(65536, 1024), 64, "S"),
)
