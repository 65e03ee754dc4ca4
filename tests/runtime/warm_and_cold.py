"""Random sequences of calls, each so like the one before that a fast path is tempted to take it."""

import random
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

import normgen
from normgen.runtime.inspection import with_knobs

OP = normgen.loads("""
op mixed(x: [N, (G K)], w: [(G K)] = 1, level: [(G K)] = 0,
         G = 2, s = 1.0, p = 0, seed: int) -> (y, sign: [N, (G K)]) {
    y = dropout(x - mean(x, K), p, seed) * w + level
    sign = 1 / s
    level <- level + sum(x, N)
}
""").mixed
ABSENT = object()
# The first of each is the usual one. A string names a view of the call's own memory.
CHOICES = {
    "x": ["x", "other", "shifted", "transposed", "longer", "halves", "integers", None, 1.0],
    "w": ["w", "level", "short", None, ABSENT, [1.0]],
    "level": ["level", "row of x", "broadcast", None, ABSENT],
    "G": [2, 2.0, np.int64(2), 4, 3, -2, True, ABSENT],
    "s": [0.0, -0.0, 0, False, np.float32(-0.0), np.array(0.0), Fraction(1, 2), 2**64, "w", None, ABSENT],
    "p": [0.5, 0.0, 1, -0.5, 1.5, float("nan"), ABSENT],
    "seed": [1, 2, 1.0, True, np.uint8(1), 2**63, -(2**63), ABSENT],
    "out": [
        ABSENT,
        None,
        ("x", None),
        ("other", None),
        ["other", None],
        ("shifted", None),
        ("x", "x"),
        "x",
        (),
    ],
    "out_dtype": [ABSENT, None, "f32", np.float32, "f16", "f", 0],
    "deterministic": [ABSENT, False, True, 0, 1, None],
    "sharded": [ABSENT, None, {}, 0],
    "eps": [ABSENT, 1.0],
    "positional": [3, 2, 1, 0],
}


def views_of(memory: np.ndarray) -> dict[str, np.ndarray]:
    return {
        "x": memory[:64].reshape(8, 8),
        "other": memory[64:128].reshape(8, 8),
        "shifted": memory[1:65].reshape(8, 8),
        "transposed": memory[:64].reshape(8, 8).T,
        "longer": memory[:72].reshape(9, 8),
        "halves": memory[:32].view(np.float16).reshape(8, 8),
        "integers": memory[:64].view(np.int32).reshape(8, 8),
        "w": memory[128:136],
        "short": memory[128:132],
        "level": memory[136:144],
        "row of x": memory[:8],
        "broadcast": np.lib.stride_tricks.as_strided(memory[136:], (8,), (0,)),
    }


def steps(seed: int, count: int, choices: dict[str, list]) -> Iterator[dict]:
    rng, usual = random.Random(seed), {name: values[0] for name, values in choices.items()}
    step = usual
    for _ in range(count):
        name = rng.choice(list(choices))
        step = (usual if rng.random() < 0.4 else step) | {name: rng.choice(choices[name])}
        yield step


def arguments(step: dict, view: Callable[[str], object]) -> tuple[list, dict]:
    def resolved(value):
        if isinstance(value, tuple | list):
            return type(value)(map(resolved, value))
        return view(value) if isinstance(value, str) and value in NAMES else value

    keywords = {name: resolved(step[name]) for name in CHOICES if step[name] is not ABSENT}
    positional = ["x", "w", "level"][: keywords.pop("positional")]
    return [keywords.pop(name, None) for name in positional], keywords


def fresh_memory() -> np.ndarray:
    return np.random.default_rng(0).integers(-8, 9, 144).astype(np.float32)


NAMES = set(views_of(fresh_memory()))


def assert_warm_is_cold(seed: int, count: int, choices: dict[str, list], outcome: Callable) -> None:
    """`outcome(op, step)` makes the call on fresh memory, and gives all that can be seen of it."""
    warm, refusals = with_knobs(OP), 0

    def seen(op, step):
        try:
            return outcome(op, step)
        except normgen.CallError as error:
            return str(error)

    for step in steps(seed, count, choices):
        expected = seen(with_knobs(OP), step)
        assert seen(warm, step) == expected, step
        refusals += isinstance(expected, str)
    assert count / 10 < refusals < count * 9 / 10
