"""Double backward passes, as a gradient penalty makes them: for `x`, the weight and the output's gradient."""

from benchmarks.rows.row import Array, Row


def _row(short: str, op: str, *shape: int, unread: str = "") -> Row:
    x, vector = Array(shape, "f32"), Array(shape[1:2], "f32")
    fixed = dict.fromkeys(unread.split(), Array(vector.shape, "f32", "fixed"))
    name, inputs = (
        f"second {short} {'x'.join(map(str, shape))} f32",
        {"x": x, "weight": vector, **fixed, "d_y": x},
    )
    return Row(name, "second", op, inputs, (x,), unread=tuple(fixed))


SECOND_ROWS = (
    _row("ln", "layer_norm", 8192, 4096, unread="bias"),
    _row("rms", "rms_norm", 8192, 4096),
    _row("gn", "group_norm", 16, 320, 64, 64, unread="bias"),
    _row("bn", "batch_norm", 64, 256, 56, 56, unread="bias running_mean running_var"),
)
