"""Random windows, resizes and paddings of an image, whose positions no tensor has a say in."""

from random import Random

from tests.kernels import data
from tests.kernels.random_ops import Case

SOURCES = ["x", "silu(x)", "(x - mean(x, H, W))", "(x / l2(x, C))", "(x - mean(x, N, H, W))"]


def _position(choose: Random, along: str, axis: str, tap: str) -> str:
    at, last, shift = f"index({along})", f"size({axis}) - 1", choose.randint(-2, 4)
    tapped = choose.choice(["", f" + index({tap})"])
    return choose.choice(
        [
            f"{at}{tapped} - 2",
            f"2 * {at}{tapped} - 1",
            f"i64(floor({at} * {choose.uniform(0.1, 1.5):.3f} - {choose.random():.2f})){tapped}",
            f"clamp({at}{tapped} - {shift}, 0, {last})",
            f"maximum({at} - {shift}, 0)",
            f"minimum({at} + {shift}, {last})",
            f"abs({at}{tapped} - {shift})",
            f"minimum({at} * size({axis}) // size({along}){tapped}, {last})",
            f"({at} * {choose.randint(1, 7)}{tapped}) // {choose.randint(2, 20)}",
            f"{last} - i64({at} * 0.4){tapped}",
            f"({at} * {at}) // 40{tapped}",
            f"({at} * 7{tapped}) % size({axis})",
            f"where({at} < 5, {at}, {at} - 3){tapped}",
        ]
    )


def random_window_case(seed: int) -> Case:
    choose = Random(seed)
    rows, columns = choose.choice(["HW", "IJ"])
    first, second = (columns, rows) if choose.random() < 0.15 else (rows, columns)
    at = f"H = {_position(choose, first, 'H', 'P')}, W = {_position(choose, second, 'W', 'Q')}"
    near = f"{choose.choice(SOURCES)}[{at} else 0]"
    window = choose.choice(
        [
            f"sum({near} * (index(P) + 0.5 * index({rows})) * (index(Q) - 0.3), P, Q)",
            f"sum({near} * a * b, P, Q)",
            f"sum(tanh({near}) * a * b, P, Q)",
            f"max({near} + 0 * index(P) * index(Q), P, Q)",
        ]
    )
    result = choose.choice(["v * g", "softmax(v + g, C)", f"v * g / l2(v * g + 1, {columns})"])
    spec = f"""op fuzzed(x: [N, C, H, W], g: [N, {rows}, {columns}], a: [P], b: [Q])
        -> y: [N, C, {rows}, {columns}] {{
    v = {window} + sum(a, P) * sum(b, Q)
    y = {result}
}}"""
    sides = choose.choice([1, 5, 18, 33]), choose.choice([3, 17, 24, 40])
    resized = sides if rows == "H" else (choose.choice([1, 19, 47]), choose.choice([20, 33, 64]))
    image = data.normal((2, choose.choice([3, 8]), *sides), choose.choice(["f32", "bf16"]))
    others = [(2, *resized), choose.choice([1, 2, 4, 5]), choose.choice([2, 3, 5])]
    inputs = [choose.choice([data.dense, data.channels_last])(image), *map(data.normal, others)]
    return Case(
        spec, dict(zip("xgab", inputs, strict=True)), {"deterministic": choose.random() < 0.2}, data.unchanged
    )
