"""The table and the sweep: ops of `normgen.std` at the sizes of real models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from benchmarks.rows.row import CHANNELS_LAST, Array, Row, select


def _label(short: str, x: Array) -> str:
    return f"{short} {'x'.join(map(str, x.shape))} {x.dtype}{' nhwc' if x.order else ''}"


def _tokens(short: str, op: str, x: Array, large: str, small: str, outputs: int = 1) -> Row:
    inputs = dict.fromkeys(large.split(), x) | dict.fromkeys(small.split(), Array(x.shape[-1:], x.dtype))
    return Row(_label(short, x), "row", op, inputs, (x,) * outputs)


def _ln(count: int, width: int, dtype: str = "bf16") -> Row:
    return _tokens("ln", "layer_norm", Array((count, width), dtype), "x", "weight bias")


def _rms(count: int, width: int) -> Row:
    return _tokens("rms", "rms_norm", Array((count, width), "bf16"), "x", "weight")


def _add(short: str, op: str, count: int, width: int, small: str) -> Row:
    # Backward reads h in place of x and residual, and their gradients are the same.
    row = _tokens(short, op, Array((count, width), "bf16"), "x residual", small, outputs=2)
    return replace(row, unread=("residual",), shared_gradients=("residual",))


def _inference(row: Row) -> Row:
    return replace(row, trains=False)


def _post_ln(x: Array) -> Row:
    return _tokens("post_ln", "layer_norm_residual_bias_post", x, "x", "weight bias residual_bias", outputs=2)


def _gated(x: Array) -> Row:
    return replace(_tokens("gated", "gated_rms_norm", x, "x gate", "weight"), keywords={"groups": 8})


def _rms_fp8(x: Array) -> Row:
    outputs = (Array(x.shape, "f8e4m3"), Array((x.shape[0], 1), "f32"))
    return replace(_tokens("rms_fp8", "rms_norm_fp8", x, "x", "weight"), outputs=outputs)


def _adaln(x: Array) -> Row:
    per_sample = Array((x.shape[0], x.shape[-1]), x.dtype)
    inputs = {"x": x, "scale": per_sample, "shift": per_sample}
    return Row(_label("adaln", x), "row", "adaptive_layer_norm", inputs, (x,))


def _image(short: str, op: str, x: Array) -> Row:
    per_channel = Array(x.shape[1:2], x.dtype)
    return Row(_label(short, x), "image", op, {"x": x, "weight": per_channel, "bias": per_channel}, (x,))


def _bn(x: Array, short: str = "bn", op: str = "batch_norm", large: str = "x") -> Row:
    affine, state = Array(x.shape[1:2], "f32"), Array(x.shape[1:2], "f32", "state")
    small = {"weight": affine, "bias": affine, "running_mean": state, "running_var": state}
    return Row(_label(short, x), "image", op, dict.fromkeys(large.split(), x) | small, (x,))


def _nhwc(shape: tuple[int, ...], dtype: str) -> Array:
    return Array(shape, dtype, order=CHANNELS_LAST)


def _gather(short: str, op: str, x: Array) -> Row:
    index = Array(x.shape, "i64", "ids", limit=x.shape[1])
    return Row(_label(short, x), "gather", op, {"x": x, "index": index}, (x,), unread=("x",))


ROWS = (
    _ln(1048576, 30, "f32"),
    _ln(16384, 1001, "f16"),
    _ln(2048, 768),
    _ln(32768, 768),
    _ln(4096, 12288),
    _ln(8192, 4096),
    _ln(8192, 4096, "f32"),
    _rms(1024, 65536),
    _rms(16384, 8192),
    _rms(262144, 128),
    _inference(_rms(32, 4096)),
    _rms(8192, 4096),
    _rms(8192, 5120),
    _inference(_add("add_rms", "add_rms_norm", 32, 4096, "weight")),
    _add("add_rms", "add_rms_norm", 8192, 4096, "weight"),
    _add("add_ln", "add_layer_norm", 32768, 1024, "weight bias"),
    _inference(_post_ln(Array((32768, 1024), "f16"))),
    _gated(Array((8192, 8192), "bf16")),
    _inference(_rms_fp8(Array((8192, 7168), "bf16"))),
    _adaln(Array((8, 4096, 1152), "bf16")),
    _image("ln_axis1", "channel_layer_norm", Array((64, 192, 56, 56), "bf16")),
    _bn(_nhwc((128, 512, 14, 14), "f16")),
    _bn(Array((16384, 1024), "f32")),
    _bn(Array((256, 2048, 7, 7), "bf16")),
    _bn(Array((64, 256, 56, 56), "bf16")),
    _bn(_nhwc((64, 256, 56, 56), "f16")),
    _bn(_nhwc((64, 256, 56, 56), "f16"), "bn_add_relu", "batch_norm_add_relu", "x residual"),
    _image("gn", "group_norm", Array((16, 320, 64, 64), "bf16")),
    _image("gn_silu", "group_norm_silu", _nhwc((16, 320, 64, 64), "bf16")),
    _image("gn_silu", "group_norm_silu", Array((1, 128, 1024, 1024), "bf16")),
    _image("gn_silu", "group_norm_silu", _nhwc((1, 128, 1024, 1024), "bf16")),
    _image("gn_silu", "group_norm_silu", _nhwc((2, 1280, 16, 16), "bf16")),
    _image("inorm", "instance_norm", Array((2, 32, 96, 96, 96), "f16")),
    _gather("gather_last", "gather_last", Array((8192, 4096), "bf16")),
    _gather("gather_1", "gather_axis1", Array((64, 1024, 256), "f32")),
    Row(
        "gather_rows 8192x4096->16384 bf16",
        "gather",
        "index_select",
        {"x": Array((8192, 4096), "bf16"), "index": Array((16384,), "i64", "even_ids", limit=8192)},
        (Array((16384, 4096), "bf16"),),
        unread=("x",),
    ),
    Row(
        "embed_ln 64x512 of 30522x768 bf16",
        "gather",
        "embedding_layer_norm",
        {
            "table": Array((30522, 768), "bf16"),
            "ids": Array((64, 512), "i64", "ids", limit=30522),
            "positions": Array((512, 768), "bf16"),
            "weight": Array((768,), "bf16"),
            "bias": Array((768,), "bf16"),
        },
        (Array((64, 512, 768), "bf16"),),
    ),
)


# The sweep looks for cliffs between the table's rows. The two norms take turns at most widths.
_LN_WIDTHS = (8, 17, 32, 100, 255, 384, 513, 1536, 2049, 3072, 6144, 8191, 16384, 20000, 50257, 65536, 262144)
_RMS_WIDTHS = (8, 24, 33, 64, 256, 511, 1025, 2048, 2880, 4099, 7168, 12289, 32768, 100003, 131072, 262144)
_FEW_ROWS = ((1, 8), (1, 4096), (1, 262144), (40, 262144), (300, 32768))
# Channels, and the side of the map.
_RESNET_50 = {64: (112, 56), 128: (56, 28), 256: (56, 28, 14), 512: (28, 14, 7), 1024: (14,), 2048: (7,)}
_DIFFUSION_UNET = {320: (64,), 640: (32,), 960: (64,), 1280: (16, 8), 1920: (32,), 2560: (16,)}
_DIFFUSION_VAE = {128: (512,), 256: (512, 256), 512: (128, 64)}


def _filled(width: int) -> tuple[int, int]:
    """A shape of 2^25 elements, or of a million rows if that is less."""
    return min(2**25 // width, 2**20), width


def _maps(batch: int, sides: Mapping[int, Sequence[int]], dtype: str) -> list[Array]:
    shapes = [(batch, channels, side, side) for channels in sides for side in sides[channels]]
    return [Array(shape, dtype, order=order) for shape in shapes for order in ((), CHANNELS_LAST)]


SWEEP = (
    *(_ln(*shape) for shape in (*map(_filled, _LN_WIDTHS), *_FEW_ROWS)),
    *(_rms(*shape) for shape in (*map(_filled, _RMS_WIDTHS), *_FEW_ROWS)),
    *map(_bn, _maps(128, _RESNET_50, "bf16")),
    *(
        _image("gn_silu", "group_norm_silu", x)
        for x in _maps(8, _DIFFUSION_UNET, "f16") + _maps(1, _DIFFUSION_VAE, "f16")
    ),
)


# The rows that each geometric mean covers. Plain row norms are those of one statistic per row, on
# rows short enough for one block.
GROUPS = {
    "plain row norms": [
        row for row in select(["ln ", "rms ", "add_", "post_ln"], ROWS) if row.inputs["x"].shape[-1] < 65536
    ],
    "row ops": [row for row in ROWS if row.family == "row"],
    "image ops": [row for row in ROWS if row.family == "image"],
    "gathers": [row for row in ROWS if row.family == "gather"],
}
