"""The forward passes that FlashInfer and Helion have kernels for, at sizes that those were tuned for."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.rows.row import Array, Row

_SPEC = Path(__file__).with_name("serving_ops.norm").read_text("utf-8")
TOKENS = (64, 512, 8192)
WIDTH, BLOCK = 5120, 128
Q_HEADS, KV_HEADS, HEAD = 32, 8, 128
_STATIC_SCALE = Array((1,), "f32", "fraction")


def _row(op: str, *outputs: Array, **inputs: Array) -> Row:
    first = next(iter(inputs.values()))
    name = f"serve {op} {'x'.join(map(str, first.shape))} {first.dtype}"
    return Row(name, "serving", op, inputs, outputs, trains=False, spec=_SPEC if f"op {op}(" in _SPEC else "")


def _norms_and_casts(tokens: int) -> Iterator[Row]:
    x, weight, y = Array((tokens, WIDTH), "bf16"), Array((WIDTH,), "bf16"), Array((tokens, WIDTH), "f8e4m3")
    token_scales, block_scales = Array((tokens, 1), "f32"), Array((tokens, WIDTH // BLOCK), "f32")
    plain, added = {"x": x, "weight": weight}, {"x": x, "residual": x, "weight": weight}
    yield _row("rms_norm", x, **plain)
    yield _row("gemma_rms_norm", x, **plain)
    yield _row("add_rms_norm", x, x, **added)
    yield _row("rms_norm_static_fp8", y, **plain, scale=_STATIC_SCALE)
    yield _row("add_rms_norm_static_fp8", y, x, **added, scale=_STATIC_SCALE)
    yield _row("add_rms_norm_fp8", y, token_scales, x, **added)
    yield _row("add_rms_norm_block_fp8", y, block_scales, x, **added)
    yield _row("add_rms_norm_and_block_fp8", y, Array(block_scales.shape[::-1], "f32"), x, x, **added)
    yield _row("token_fp8", y, token_scales, x=x)
    yield _row("block_fp8", y, block_scales, x=x)


def _activations(tokens: int, width: int = 12288, static_width: int = 14336) -> Iterator[Row]:
    y, scales = Array((tokens, width), "f8e4m3"), Array((tokens, width // BLOCK), "f32")
    yield _row("silu_and_mul_block_fp8", y, scales, x=Array((tokens, 2 * width), "bf16"))
    x, y = Array((tokens, 2 * static_width), "bf16"), Array((tokens, static_width), "f8e4m3")
    yield _row("silu_and_mul_static_fp8", y, x=x, scale=_STATIC_SCALE)


def _packed_rotary(tokens: int, positions: int = 40960) -> Row:
    q, k = (Array((tokens, heads, HEAD), "bf16") for heads in (Q_HEADS, KV_HEADS))
    return _row(
        "packed_qk_norm_rotary",
        q,
        k,
        qkv=Array(
            (tokens, Q_HEADS + 2 * KV_HEADS, HEAD), "bf16", touched=tokens * (Q_HEADS + KV_HEADS) * HEAD
        ),
        positions=Array((tokens,), "i64", "ids", positions),
        angles=Array((positions, HEAD), "bf16", "fixed", touched=tokens * HEAD),
        q_weight=Array((HEAD,), "bf16"),
        k_weight=Array((HEAD,), "bf16"),
    )


def _half_precision(width: int) -> Iterator[Row]:
    x, vector = Array((4096, width), "f16"), Array((width,), "f16")
    yield _row("layer_norm", x, x=x, weight=vector, bias=vector)
    yield _row("softmax", x, x=x)


def _loss(vocabulary: int) -> Row:
    logits, labels = Array((2048, vocabulary), "bf16"), Array((2048,), "i64", "ids", vocabulary)
    return _row("mean_cross_entropy", Array((), "bf16"), logits=logits, labels=labels)


SERVING_ROWS = (
    *(
        row
        for tokens in TOKENS
        for row in (*_norms_and_casts(tokens), *_activations(tokens), _packed_rotary(tokens))
    ),
    *_half_precision(1024),
    *_half_precision(8192),
    _loss(32000),
    _loss(151936),
)
