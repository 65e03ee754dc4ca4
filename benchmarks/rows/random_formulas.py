"""Random formulas on the tensors of real models, each written both as a spec and in PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from random import Random

from benchmarks.rows import scenes
from benchmarks.rows.row import Array, Row
from benchmarks.rows.scenes import Slot

_OP = "formula"
# Each form is in the language, then in PyTorch. `{v}` is a value and `{over}` the axes of a statistic.
_ACTIVATIONS = [
    ("silu({v})", "functional.silu({v})"),
    ("tanh({v})", "{v}.tanh()"),
    ("sigmoid({v})", "{v}.sigmoid()"),
    ("gelu({v})", "functional.gelu({v})"),
    ("{v} * abs({v})", "{v} * {v}.abs()"),
]
_NORMS = [
    ("{v} * rsqrt(mean({v} * {v}, {over}) + 1e-3)", "{v} * ({v}.square().mean({over}) + 1e-3).rsqrt()"),
    (
        "({v} - mean({v}, {over})) * rsqrt(var({v}, {over}) + 1e-3)",
        "({v} - {v}.mean({over})) * ({v}.var({over}, correction=0) + 1e-3).rsqrt()",
    ),
    ("{v} / (l2({v}, {over}) + 0.1)", "{v} / (torch.linalg.vector_norm({v}, 2, {over}) + 0.1)"),
    ("{v} - mean({v}, {over})", "{v} - {v}.mean({over})"),
    (
        "exp({v} - max({v}, {over})) / sum(exp({v} - max({v}, {over})), {over})",
        "(e := ({v} - {v}.amax({over}).detach()).exp()) / e.sum({over})",
    ),
    ("{v} / detach(max(abs({v}), {over}) + 0.1)", "{v} / ({v}.abs().amax({over}) + 0.1).detach()"),
]
# Scaled by their count `{n}`, or the next activation would saturate and leave no gradient to check.
_REDUCTIONS = [
    ("sum({v}, {over}) / {n}", "{v}.sum({over}) / {n}"),
    ("mean({v}, {over})", "{v}.mean({over})"),
    ("l2({v}, {over}) / sqrt({n})", "torch.linalg.vector_norm({v}, 2, {over}) / {n} ** 0.5"),
    ("max({v}, {over}) + log(sum(exp({v} - max({v}, {over})), {over}))", "{v}.logsumexp({over})"),
]


@dataclass(frozen=True)
class _Value:
    """In PyTorch it is f32, and has a dimension for each axis of the scene, of size one where it lacks it."""

    name: str
    axes: frozenset[str]
    # A second statistic of a value that one has shaped could be constant, and its gradient only noise.
    plain: bool = True


class _Writer:
    def __init__(self, random: Random, elements: Sequence[int]) -> None:
        self.random, self.scene = random, scenes.draw(random, elements)
        self.dtype = random.choice(["bf16", "bf16", "bf16", "f32"])
        self.sizes = self.scene.sizes
        self.axes = [axis for slot in self.scene.slots for axis in slot]
        self.inputs: dict[str, Array] = {}
        self.declared: list[str] = []
        self.statements: list[str] = []
        self.lines: list[str] = []
        self.values: list[_Value] = []

    def row(self, name: str) -> Row:
        whole = frozenset(self.axes)
        value = self._gather_rows() if self.scene.indexed else self._input("x", whole)
        steps = [self._scale, self._gate, self._normalize, self._normalize, self._normalize, self._reduce]
        steps += [self._pick]
        for _ in range(self.random.randint(2, 4)):
            if value.axes - {self.scene.batch}:
                value = self.random.choice(steps)(value)
        earlier = [other for other in self.values[:-1] if self.random.random() < 0.15]
        outputs = [value, *earlier[:1]]
        sized = [f"{slot[1]} = {self.sizes[slot[1]]}" for slot in self.scene.slots if len(slot) > 1]
        results = ", ".join(f"{output.name}: {self._spell(output.axes)}" for output in outputs)
        body = "".join(f"    {statement}\n" for statement in self.statements)
        spec = f"op {_OP}({', '.join(self.declared + sized)}) -> ({results}) {{\n{body}}}"
        first = next(iter(self.inputs))
        returned = [f"{o.name}.reshape({self._shape(o.axes)}).to({first}.dtype)" for o in outputs]
        lines = [f"def {_OP}({', '.join(self.inputs)}):", *self.lines, f"return {', '.join(returned)}"]
        arrays = tuple(Array(self._shape(output.axes), self.dtype) for output in outputs)
        return Row(name, "user", _OP, self.inputs, arrays, spec=spec, pytorch="\n    ".join(lines))

    def _slots(self, axes: frozenset[str]) -> list[Slot]:
        return [kept for slot in self.scene.slots if (kept := tuple(axis for axis in slot if axis in axes))]

    def _shape(self, axes: frozenset[str]) -> tuple[int, ...]:
        return tuple(prod(self.sizes[axis] for axis in slot) for slot in self._slots(axes))

    def _spell(self, axes: frozenset[str]) -> str:
        slots = (slot[0] if len(slot) == 1 else f"({' '.join(slot)})" for slot in self._slots(axes))
        return f"[{', '.join(slots)}]"

    def _spread(self, axes: frozenset[str]) -> list[int]:
        return [self.sizes[axis] if axis in axes else 1 for axis in self.axes]

    def _declare(self, name: str, array: Array, shape: str) -> None:
        self.inputs[name] = array
        self.declared.append(f"{name}: {'int' if array.fill == 'ids' else ''}{shape}")

    def _input(self, hint: str, axes: frozenset[str]) -> _Value:
        name = f"{hint}{len(self.inputs)}"
        order = self.scene.order if len(self._slots(axes)) == len(self.scene.slots) else ()
        if self.inputs and self.random.random() < 0.2:  # one made by another layer may lie otherwise
            order = ()
        self._declare(name, Array(self._shape(axes), self.dtype, order=order), self._spell(axes))
        self.lines.append(f"{name}_ = {name}.float().reshape({self._spread(axes)})")
        return _Value(name, axes)

    def _assign(
        self, forms: tuple[str, str], value: _Value, axes: frozenset[str], plain: bool = True
    ) -> _Value:
        """In the forms, `{v}` is `value` and `{over}` has been filled in."""
        result = _Value(f"v{len(self.values)}", axes, plain)
        self.statements.append(f"{result.name} = {forms[0].format(v=value.name)}")
        self.lines.append(f"{result.name} = {forms[1].format(v=self._in_pytorch(value))}")
        self.values.append(result)
        return result

    def _in_pytorch(self, value: _Value) -> str:
        return f"{value.name}_" if value.name in self.inputs else value.name

    def _with(self, value: _Value, operator: str, other: _Value) -> _Value:
        forms = f"{{v}} {operator} {other.name}", f"{{v}} {operator} {self._in_pytorch(other)}"
        return self._assign(forms, value, value.axes, operator == "*" and other.axes == value.axes)

    def _gather_rows(self) -> _Value:
        *counted, width = self.axes
        count = prod(self.sizes[axis] for axis in counted)
        rows = max(2, int(count * self.random.choice([0.1, 0.5, 1, 1])))
        self._declare("table", Array((rows, self.sizes[width]), self.dtype), f"[R, {width}]")
        ids = frozenset(counted)
        self._declare("ids", Array(self._shape(ids), "i64", "ids", rows), self._spell(ids))
        whole = frozenset(self.axes)
        return self._assign(("table[R = ids]", "table[ids].float()"), _Value("table", whole), whole)

    def _activate(self, value: _Value) -> _Value:
        return self._assign(self.random.choice(_ACTIVATIONS), value, value.axes)

    def _scale(self, value: _Value) -> _Value:
        """By a weight, a bias or a value for each sample."""
        weighted = sorted(value.axes - {self.scene.batch} - set("SHW")) or sorted(value.axes)
        axes = frozenset(self.random.choice([weighted, weighted, weighted, weighted[-1:], self._some(value)]))
        return self._with(value, self.random.choice("**+"), self._input("w", axes))

    def _gate(self, value: _Value) -> _Value:
        other = self._input("x", value.axes)
        if self.random.random() < 0.5:
            return self._with(value, "+", other)
        return self._with(value, "*", self._activate(other))

    def _some(self, value: _Value) -> list[str]:
        return self.random.sample(sorted(value.axes), self.random.randint(1, max(1, len(value.axes) - 1)))

    def _statistic(self, forms: list[tuple[str, str]], value: _Value, keeps: bool) -> _Value:
        value = value if value.plain else self._activate(value)
        usual = [list(slab) for slab in self.scene.slabs if value.axes >= set(slab)]
        over = self.random.choice(usual) if usual and self.random.random() < 0.9 else self._some(value)
        count = str(prod(self.sizes[axis] for axis in over))
        ours, theirs = (form.replace("{n}", count) for form in self.random.choice(forms))
        dims = sorted(map(self.axes.index, over))
        filled = ours.replace("{over}", ", ".join(over)), theirs.replace("{over}", f"{dims}, keepdim=True")
        return self._assign(filled, value, value.axes if keeps else value.axes - set(over), plain=False)

    def _normalize(self, value: _Value) -> _Value:
        return self._statistic(_NORMS, value, keeps=True)

    def _reduce(self, value: _Value) -> _Value:
        return self._statistic(_REDUCTIONS, value, keeps=False)

    def _pick(self, value: _Value) -> _Value:
        axis = self.random.choice(sorted(value.axes - {self.scene.batch}))
        dim, size, rest = self.axes.index(axis), self.sizes[axis], value.axes - {axis}
        if size == 2 and self.random.random() < 0.6:
            halves = f"functional.silu({{v}}.narrow({dim}, 0, 1)) * {{v}}.narrow({dim}, 1, 1)"
            return self._assign((f"silu({{v}}[{axis} = 0]) * {{v}}[{axis} = 1]", halves), value, rest)
        if size <= 4:
            mirror = f"{{v}} * {{v}}[{axis} = {size - 1} - index({axis})]"
            return self._assign(
                (f"{mirror} + {{v}}", f"{{v}} * {{v}}.flip({dim}) + {{v}}"), value, value.axes
            )
        if self.random.random() < 0.6:
            padding = [0, 0] * (len(self.axes) - 1 - dim) + [1, -1]
            shifted = f"{{v}}[{axis} = index({axis}) - 1 else 0]", f"functional.pad({{v}}, {padding})"
            return self._assign(
                (f"{{v}} + 0.5 * {shifted[0]}", f"{{v}} + 0.5 * {shifted[1]}"), value, value.axes
            )
        name = f"labels{len(self.inputs)}"
        self._declare(name, Array(self._shape(rest), "i64", "ids", size), self._spell(rest))
        chosen = f"{{v}}.gather({dim}, {name}.reshape({self._spread(rest)}))"
        forms = f"mean({{v}} * {{v}}, {axis}) - {{v}}[{axis} = {name}]"
        return self._assign((forms, f"{{v}}.square().mean({dim}, keepdim=True) - {chosen}"), value, rest)


def random_rows(seed: int, count: int, elements: Sequence[int] = scenes.ELEMENTS) -> list[Row]:
    """A row is the same whatever the count."""
    names = (f"random {seed}.{number:03}" for number in range(count))
    return [_Writer(Random(name), elements).row(name) for name in names]
