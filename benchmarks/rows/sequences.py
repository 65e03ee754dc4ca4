"""Rotary embeddings, joined sequences, short convolutions, scans and losses, at the sizes of real models."""

from dataclasses import replace

from benchmarks.rows.row import Array, Row

_SPEC = """use std
op joined_rms_norm(text: [B, S, D], image: [B, T, D], weight: [D]) -> y: [B, L, D] {
    y = rms(concat(text, image, L = S + T), D) * weight
}
op recurrence(gate: [N, C, T], x: [N, C, T]) -> y { y = linear_scan(gate, x, T) }
"""
_FRAMES_OUTSIDE = (0, 2, 1)  # as a linear layer leaves `[N, C, T]`


def _row(size: str, op: str, output: Array, **inputs: Array) -> Row:
    spec = _SPEC if f"op {op}(" in _SPEC else ""
    return Row(f"{'' if spec else 'std '}{op} {size}", "sequence", op, inputs, (output,), spec=spec)


def _traced(row: Row) -> Row:
    return replace(row, name=f"traced {row.name.removeprefix('std ')}", spec="", traced=True)


def _rotary(op: str, tokens: int, heads: int, width: int, turned: int) -> Row:
    x = Array((2, tokens, heads, width), "bf16")
    angles = Array((tokens, turned if op.startswith("rotary_by") else turned // 2), "bf16", "fixed")
    row = _row(f"2x{tokens}x{heads}x{width}, {turned} turned", op, x, x=x, cos=angles, sin=angles)
    return replace(row, unread=("x",))


def _joined(batch: int, text: int, image: int, width: int) -> Row:
    first, second, whole = (Array((batch, length, width), "bf16") for length in (text, image, text + image))
    size = f"{batch}x({text}+{image})x{width}"
    return _row(size, "joined_rms_norm", whole, text=first, image=second, weight=Array((width,), "bf16"))


def _convolution(order: tuple[int, ...]) -> Row:
    x, size = Array((4, 4096, 2048), "bf16", order=order), "4x4096x2048" + " ntc" * bool(order)
    return _row(
        size, "causal_conv_silu", x, x=x, weight=Array((4096, 4), "bf16"), bias=Array((4096,), "bf16")
    )


def _recurrence(dtype: str, order: tuple[int, ...]) -> Row:
    x, size = Array((8, 1024, 4096), dtype, order=order), f"8x1024x4096{' ntc' * bool(order)} {dtype}"
    return _row(size, "recurrence", x, gate=replace(x, fill="fraction"), x=x)


_LOGITS, _LOSS = Array((1024, 128256), "bf16"), Array((1024,), "bf16")
_ENERGIES, _PER_BAND = Array((64, 128, 4096), "f32", "fraction"), Array((128,), "f32", "fraction")

SEQUENCE_ROWS = (
    _rotary("partial_rotary", 8192, 16, 256, 64),
    _rotary("partial_rotary", 8192, 32, 128, 64),
    _rotary("partial_rotary", 8192, 32, 80, 32),
    _rotary("interleaved_rotary", 8192, 32, 128, 64),
    _rotary("interleaved_rotary", 8192, 24, 128, 128),
    _joined(4, 512, 4096, 3072),
    _joined(32, 77, 1024, 1536),
    _traced(_rotary("partial_rotary", 8192, 32, 128, 64)),
    _traced(_rotary("interleaved_rotary", 8192, 32, 128, 64)),
    _traced(_rotary("rotary_by_halves", 8192, 16, 256, 64)),
    _traced(_rotary("rotary_by_pairs", 8192, 32, 128, 64)),
    _traced(_joined(4, 512, 4096, 3072)),
    _convolution(()),
    _convolution(_FRAMES_OUTSIDE),
    _row(
        "512x256000",
        "soft_capped_cross_entropy",
        Array((512,), "bf16"),
        logits=Array((512, 256000), "bf16"),
        labels=Array((512,), "i64", "ids", 256000),
    ),
    _row("1024x128256", "kl_divergence", _LOSS, student=_LOGITS, teacher=replace(_LOGITS, fill="fixed")),
    _row(
        "64x128x4096 f32",
        "pcen",
        _ENERGIES,
        x=_ENERGIES,
        **dict.fromkeys(["smoothing", "gain", "bias", "power"], _PER_BAND),
    ),
    *(_recurrence(dtype, order) for dtype in ("bf16", "f32") for order in ((), _FRAMES_OUTSIDE)),
)
