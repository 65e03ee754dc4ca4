"""Makes a random valid op, and arguments for it, from a seed."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np

from tests.kernels import data

Slot = tuple[str, ...]  # the axes at one position of a shape

_SIZES = [1, 2, 2, 3, 4, 5, 7, 8, 8, 10, 16, 24, 32, 33, 49, 64, 100, 128, 257, 768, 1001, 2048]
_FLOATS = ["f32", "f32", "f32", "bf16", "bf16", "f16"]
# None of these overflows or leaves its domain.
_UNARY = ["tanh({})", "sigmoid({})", "silu({})", "gelu({})", "relu({})", "abs({})", "softplus({})", "-{}"]
_UNARY += ["sqrt(abs({}) + 1)", "clamp({}, -1, 1.5)", "{} * scale", "dropout({}, 0.25, seed)", "cast({}, x)"]
_BINARY = ["{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} * {1}", "{0} / (abs({1}) + 1)", "maximum({0}, {1})"]
_BINARY += ["where({1} > 0.5, {0}, {1})", "{0} * detach({1}) + {1}"]
_REDUCTIONS = ["sum", "mean", "mean", "var", "max", "min", "l2"]
_NORMS = [
    "({0} - mean({0}, {1})) * rsqrt(var({0}, {1}) + 0.01)",
    "{0} * rsqrt(mean({0} * {0}, {1}) + 0.01)",
    "{0} / (l2({0}, {1}) + 0.5)",
    "exp({0} - max({0}, {1}))",
    "{0} - mean({0}, {1})",
    "exp({0} - max({0}, {1})) / sum(exp({0} - max({0}, {1})), {1})",
    "{0} - sum(exp({0} - max({0}, {1})) * {0}, {1}) / sum(exp({0} - max({0}, {1})), {1})",
]
_LAYOUTS = [data.shifted, data.padded, data.ragged, data.every_second, data.transposed, data.channels_last]


@dataclass(frozen=True)
class Case:
    spec: str
    inputs: dict[str, np.ndarray]
    keywords: dict[str, int | float]
    lay_dy: Callable[[np.ndarray], np.ndarray]

    def __str__(self) -> str:
        arrays = [f"{name}: {a.dtype}{list(a.shape)}, strides {a.strides}" for name, a in self.inputs.items()]
        return "\n".join([self.spec, *arrays, f"{self.keywords}, dy is {self.lay_dy.__name__}"])


@dataclass(frozen=True)
class Value:
    name: str
    axes: frozenset[str]


class Writer:
    """Each statement reads the one before it, so nothing is unused."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.dtype = self.random.choice([*_FLOATS * 3, "f64"])
        self.sizes: dict[str, tuple[int, ...]] = {}
        self.slots = self._choose_slots(
            elements=self.random.choice([200, 3000, 3000, 20_000, 20_000, 200_000])
        )
        self.declarations: list[str] = []
        self.inputs: dict[str, np.ndarray] = {}
        self.statements: list[str] = []
        self.parameters: list[str] = []
        self.keywords: dict[str, int | float] = {}
        self.functions = ""
        self.values = [self._input("x", self.slots, data.normal(self._shape(self.slots), self.dtype))]
        # A value's axes must all lie in one of these.
        self.homes = [self.values[0].axes]

    def steps(self) -> list[Callable[[Value], None]]:
        steps = [self._unary, self._scale, self._scale, self._normalize, self._normalize, self._reduce]
        return [
            *steps,
            self._combine,
            self._combine,
            self._gather,
            self._gather,
            self._position,
            self._position,
        ]

    def case(self) -> Case:
        for _ in range(self.random.randint(2, 6)):
            self.random.choice(self.steps())(self.values[-1])
        *earlier, last = self.values[1:]
        outputs = [last, *self.random.sample(earlier, self.random.choice([0, 0, 1]))]
        results = ", ".join(f"{value.name}: {self._spell(self._slots_of(value.axes))}" for value in outputs)
        body = "".join(f"    {statement}\n" for statement in self.statements)
        parameters = [f"{slot[0]} = {self.sizes[slot[0]][0]}" for slot in self.slots if len(slot) == 2]
        parameters += ["scale = 0.75"] * ("scale" in body) + ["seed: int"] * ("seed" in body)
        signature = ", ".join(self.declarations + parameters + self.parameters)
        keywords = self.keywords | ({"seed": 7} if "seed" in body else {})
        if self.random.random() < 0.2:
            keywords["deterministic"] = True
        lay_dy = self.random.choice([*[data.unchanged] * 10, data.dense, data.broadcast, *_LAYOUTS])
        spec = f"{self.functions}op fuzzed({signature}) -> ({results}) {{\n{body}}}"
        return Case(spec, self.inputs, keywords, lay_dy)

    def _choose_slots(self, elements: int) -> list[Slot]:
        choices: list[Slot] = [("A",), ("B",), ("C",), ("...",), ("G", "K")]
        slots = self.random.sample(choices, self.random.choice([1, 2, 2, 2, 3, 3, 3, 4]))
        axes = [axis for slot in slots for axis in slot]
        for axis in self.random.sample(axes, len(axes)):
            self.sizes[axis] = ()
            for _ in range(self.random.choice([0, 1, 1, 2, 2]) if axis == "..." else 1):
                size = self.random.choice([size for size in _SIZES if size <= elements])
                self.sizes[axis] += (size,)
                elements //= size
        return slots

    def _shape(self, slots: list[Slot]) -> list[int]:
        shape: list[int] = []
        for slot in slots:
            shape += self.sizes["..."] if slot == ("...",) else [prod(self.sizes[axis][0] for axis in slot)]
        return shape

    def _spell(self, slots: list[Slot]) -> str:
        return "[" + ", ".join(slot[0] if len(slot) == 1 else f"({' '.join(slot)})" for slot in slots) + "]"

    def _slots_of(self, axes: frozenset[str]) -> list[Slot]:
        slots = [
            tuple(axis for axis in slot if axis in axes) for slot in [*self.slots, ("J",), ("S",), ("P",)]
        ]
        return [slot for slot in slots if slot]

    def _some(self, axes: frozenset[str], at_least: int) -> frozenset[str]:
        return frozenset(self.random.sample(sorted(axes), self.random.randint(at_least, len(axes))))

    def _input(self, name: str, slots: list[Slot], values: np.ndarray, declared: str = "") -> Value:
        shuffled = data.permuted(values, self.random.sample(range(values.ndim), values.ndim))
        lay_out = self.random.choice([*[data.dense] * 8, data.flipped, *_LAYOUTS])
        self.inputs[name] = shuffled if self.random.random() < 0.15 else lay_out(values)
        self.declarations.append(f"{name}: {declared}{self._spell(slots)}")
        return Value(name, frozenset(axis for slot in slots for axis in slot))

    def _assign(self, expression: str, axes: frozenset[str]) -> None:
        self.values.append(Value(f"v{len(self.values)}", axes))
        self.statements.append(f"{self.values[-1].name} = {expression}")

    def _unary(self, value: Value) -> None:
        self._assign(self.random.choice(_UNARY).format(value.name), value.axes)

    def _binary(self, value: Value, other: Value) -> None:
        self._assign(self.random.choice(_BINARY).format(value.name, other.name), value.axes | other.axes)

    def _scale(self, value: Value) -> None:
        """Brings in a new input."""
        slots = self._slots_of(self._some(value.axes, 0))
        if self.random.random() < 0.2:
            self.random.shuffle(slots)
        values = data.normal(self._shape(slots), self.random.choice([self.dtype, self.dtype, "f32"]))
        self._binary(value, self._input(f"w{len(self.inputs)}", slots, values))

    def _combine(self, value: Value) -> None:
        fitting = [
            other for other in self.values if any(value.axes | other.axes <= home for home in self.homes)
        ]
        self._binary(value, self.random.choice(fitting))

    def _normalize(self, value: Value) -> None:
        if not value.axes:
            return self._combine(value)
        over = ", ".join(sorted(self._some(value.axes, 1)))
        self._assign(self.random.choice(_NORMS).format(value.name, over), value.axes)

    def _reduce(self, value: Value) -> None:
        if not value.axes:
            return self._combine(value)
        over = self._some(value.axes, 1)
        self._assign(
            f"{self.random.choice(_REDUCTIONS)}({value.name}, {', '.join(sorted(over))})", value.axes - over
        )
        if self.random.random() < 0.7:
            self._binary(value, self.values[-1])

    def _position(self, value: Value) -> None:
        if not value.axes - {"..."}:
            return self._unary(value)
        axis = self.random.choice(sorted(value.axes - {"..."}))
        forms = ["where(index({1}) < size({1}) - 1, {0}, 0.5)", "{0}[{1} = size({1}) - 1 - index({1})]"]
        forms += ["{0} + {0}[{1} = index({1}) + 1 else 0]", "{0} * {0}[{1} = index({1}) - 9 else 1]"]
        forms += ["{0}[{1} = maximum(index({1}) - 2, 0)]", "{0} - {0}[{1} = 2 * index({1}) else 0]"]
        forms += [
            "{0} * {0}[{1} = 0]",
            "{0}[{1} = where(index({1}) < 2, index({1}) + 2, index({1}) - 2) else 0]",
        ]
        self._assign(self.random.choice(forms).format(value.name, axis), value.axes)

    def _gather(self, value: Value) -> None:
        if not value.axes - {"..."}:
            return self._normalize(value)
        axis = self.random.choice(sorted(value.axes - {"..."}))
        (size,) = self.sizes[axis]
        # The first gather may bring an axis. A later one picks by the axes that there are.
        brings = "J" not in self.sizes and self.random.random() < 0.8
        if brings:
            self.sizes["J"] = (self.random.choice([other for other in _SIZES if other <= 2 * size]),)
        slots = self._slots_of(self._some(value.axes - {axis}, 0) | ({"J"} if brings else set()))
        fallback = self.random.choice(["", "", " else 0", " else 1.5"])
        margin = 2 if fallback else 0
        chosen = data.indices(self._shape(slots), size + margin, self.random.choice(["i32", "i64"]), -margin)
        index = self._input(f"picks{len(self.inputs)}", slots, chosen, "int")
        self.homes.append(value.axes - {axis} | index.axes)
        self._assign(f"{value.name}[{axis} = {index.name}{fallback}]", self.homes[-1])


def random_case(seed: int) -> Case:
    data.reseed(seed)
    return Writer(seed).case()
