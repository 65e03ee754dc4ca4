"""Random ops with functions, segments, windows, rankings, scans, parts and indexed writes too."""

import numpy as np

from tests.kernels import data
from tests.kernels.random_ops import Case, Value, Writer

_FUNCTIONS = """use std
fn parts(v, *A, gain = 2) {
    middle = mean(v, A)
    return (v - middle) * gain, tanh(middle)
}
"""
_UNARY = ["sin({})", "cos({} * 40)", "log1p(abs({}))", "expm1(tanh({}))", "leaky_relu({}, 0.1)"]
_UNARY += ["{0} + sign({0})", "{0} + f4e2m1({0})", "{0} / f8e8m0(abs({0}) + 0.1)"]
_OVER_AXES = [
    "softmax({0}, {1})",
    "log_softmax({0}, {1})",
    "{0} - logsumexp({0}, {1})",
    "rms({0}, {1}, eps = 0.1)",
]
_ALONG_ONE = [
    "cumsum({0}, {1})",
    "cumsum({0}, {1}) / (index({1}) + 1)",
    "{0} * cumsum(index({1}) % 3 == 0, {1})",
]
_ALONG_ONE += ["{0}[{1} = index({1}) ^ 1 else 0]", "{0}[{1} = (index({1}) + 5) % size({1})]"]
_ALONG_ONE += ["{0} + {0}[{1} = index({1}) // 2]", "{0} * ((index({1}) << 2 | 1) & 7)"]
_ALONG_ONE += ["{0} - {0}[{1} = argmax({0}, {1})]", "where(index({1}) == argmin({0}, {1}), 0.5, {0})"]
_REDUCTIONS = ["sum", "mean", "var", "max", "min", "l2"]
_SCANS = [
    "cumprod(1 + tanh({0}) / size({1}), {1})",
    "cummax({0}, {1})",
    "{0} - cummin({0} * 3, {1})",
    "linear_scan(sigmoid({0}), {0}, {1})",
    "linear_scan(-0.75, {0}, {1})",
    "linear_scan(tanh({0}), 1, {1})",
    "{0} * prod(1 + sin({0}) / size({1}), {1})",
    "{0} + cumsum(cummax(index({1}) % 5, {1}) * cumprod(1 - 2 * (index({1}) % 3 == 1), {1}), {1}) % 3",
    "atan2({0}, cos({0}) + 1.5) + tan(atan({0}) / 2) * index({1})",
]


class _FullWriter(Writer):
    def steps(self):
        added = [self._function, self._along_one, self._segments, self._window, self._top, self._gather_two]
        return [*super().steps(), *added * 3, self._segments, self._put, self._put]

    def _one_axis(self, value: Value) -> str | None:
        named = sorted(value.axes - {"..."})
        return self.random.choice(named) if named else None

    def _declare(self, axis: str, size: int) -> None:
        self.sizes[axis] = (size,)
        if self.random.random() < 0.5:
            self.parameters.append(f"{axis}: axis = {size}")
        else:
            self.parameters.append(f"{axis}: axis")
            self.keywords[axis] = size

    def _ids(self, axes: frozenset[str], stop: int, margin: int = 0, is_sorted: bool = False) -> Value:
        slots = self._slots_of(axes)
        ids = data.indices(self._shape(slots), stop + margin, self.random.choice(["i32", "i64"]), -margin)
        ids = np.sort(ids, axis=None).reshape(ids.shape) if is_sorted else ids
        return self._input(f"picks{len(self.inputs)}", slots, ids, "int")

    def _function(self, value: Value) -> None:
        if not value.axes or self.random.random() < 0.4:
            return self._assign(self.random.choice(_UNARY).format(value.name), value.axes)
        self.functions, over = _FUNCTIONS, ", ".join(sorted(self._some(value.axes, 1)))
        if self.random.random() < 0.7:
            return self._assign(self.random.choice(_OVER_AXES).format(value.name, over), value.axes)
        self.statements.append(f"{value.name}_a, {value.name}_b = parts({value.name}, {over}, gain = 0.5)")
        self._assign(f"{value.name}_a + {value.name}_b", value.axes)

    def _along_one(self, value: Value) -> None:
        if not (axis := self._one_axis(value)):
            return self._function(value)
        self._assign(self.random.choice(_ALONG_ONE).format(value.name, axis), value.axes)

    def _segments(self, value: Value) -> None:
        if "S" in self.sizes or not (axis := self._one_axis(value)):
            return self._function(value)
        self._declare("S", self.random.choice([1, 2, 3, 7, max(1, self.sizes[axis][0] // 5)]))
        placing, over = frozenset({axis}), frozenset({axis})
        if self.random.random() < 0.25:
            placing |= self._some(value.axes, 0)
        if self.random.random() < 0.3:
            over |= self._some(value.axes, 0)
        margin = self.random.choice([0, 0, 1])
        ids = self._ids(placing, self.sizes["S"][0], margin, is_sorted=self.random.random() < 0.7).name
        function, skip = self.random.choice(_REDUCTIONS), " else skip" * margin
        pooled = f"{function}({value.name}, {', '.join(sorted(over))}, S = {ids}{skip})"
        self.homes.append(value.axes - over | {"S"})
        if function == "sum":
            return self._assign(pooled, self.homes[-1])
        # An empty segment has no finite result, and no element picks it.
        self._assign(f"{pooled}[S = {ids}{' else 1' * margin}]", value.axes - over | placing)
        self._binary(value, self.values[-1])

    def _window(self, value: Value) -> None:
        if "W" in self.sizes or not (axis := self._one_axis(value)):
            return self._function(value)
        self._declare("W", self.random.choice([1, 2, 3, 5, 18]))
        step = self.random.choice(["+ index(W) - size(W) // 2", "- index(W)", "+ 2 * index(W)"])
        near = f"{value.name}[{axis} = index({axis}) {step} else 0]"
        self._assign(f"{self.random.choice(_REDUCTIONS)}({near}, W)", value.axes)

    def _top(self, value: Value) -> None:
        if "P" in self.sizes or not (axis := self._one_axis(value)):
            return self._function(value)
        self._declare("P", min(self.random.choice([1, 2, 3, 8, 20]), self.sizes[axis][0]))
        self.homes.append(value.axes - {axis} | {"P"})
        self._assign(f"{value.name}[{axis} = argtop({value.name}, {axis}, P)]", self.homes[-1])

    def _gather_two(self, value: Value) -> None:
        if len(named := sorted(value.axes - {"..."})) < 2:
            return self._along_one(value)
        indexed, margin = self.random.sample(named, 2), self.random.choice([0, 1])
        ids = [self._ids(self._some(value.axes, 0), self.sizes[axis][0], margin) for axis in indexed]
        places = ", ".join(f"{axis} = {each.name}" for axis, each in zip(indexed, ids, strict=True))
        axes = value.axes.difference(indexed) | ids[0].axes | ids[1].axes
        self._assign(f"{value.name}[{places}{' else 0' * margin}]", axes)

    def _put(self, value: Value) -> None:
        if "R" not in self.sizes and (axis := self._one_axis(value)):
            (count,) = self.sizes[axis]
            self.sizes["R"] = (count + self.random.choice([0, 3, count]),)
            slots = self._slots_of(value.axes - {axis})
            slots.insert(self.random.randint(0, len(slots)), ("R",))
            self._input("cache", slots, data.normal(self._shape(slots), self.dtype))
            places = np.array(self.random.sample(range(-1, self.sizes["R"][0]), count))
            self._input("places", [(axis,)], places, "int")
            self.statements.append(f"cache[R = places else skip] <- {value.name}")
        self._function(value)


class _PartsWriter(_FullWriter):
    """A writer of its own, so that the seeds of the others keep their ops."""

    def steps(self):
        added = [self._split, self._split, self._pad, self._pool, self._scan, self._scan, self._as_one]
        return [*super().steps(), *added * 6]

    def _new_axis(self, size: int) -> str:
        self.sizes[axis := f"A{len(self.sizes)}"] = (size,)
        return axis

    def _slots_of(self, axes: frozenset[str]) -> list[tuple[str, ...]]:
        return super()._slots_of(axes) + [(axis,) for axis in sorted(axes) if axis[1:].isdigit()]

    def _terms(self, size: int) -> list[str]:
        """Declared axes and ones, and then one whose size follows from the sum."""
        unit = self.random.choice([unit for unit in (1, 2, 8, 8, 8) if size % unit == 0])
        terms, left = [], size
        for _ in range(self.random.randint(1, 2)):
            repeats = self.random.choice([1, 1, 2])
            length = self.random.randint(0, left // repeats // unit) * unit
            if length:
                self._declare(axis := self._new_axis(length), length)
                terms += ["1" if length == 1 else axis] * repeats
                left -= length * repeats
        terms.insert(self.random.randint(0, len(terms)), self._new_axis(left))
        return terms

    def _split(self, value: Value) -> None:
        if len(self.sizes) > 16 or not (axis := self._one_axis(value)):
            return self._function(value)
        terms = self._terms(self.sizes[axis][0])
        names = [f"{value.name}_{len(self.statements)}_{place}" for place in range(len(terms))]
        self.statements.append(f"{', '.join(names)} = split({value.name}, {axis} = {' + '.join(terms)})")
        parts = []
        for term, name in zip(terms, names, strict=True):
            twin = self.random.choice([each for of, each in zip(terms, names, strict=True) if of == term])
            forms = [name, f"-{twin}", f"{name} * tanh({twin})", "0.5"]
            parts.append(self.random.choice(forms + [f"{name} - sum({twin}, {term}) / 8"] * (term != "1")))
        parts[0] += f" + {names[0]}"
        self._assign(f"concat({', '.join(parts)}, {axis} = {' + '.join(terms)})", value.axes)
        if terms[-1] != "1" and self.random.random() < 0.3:
            self._assign(f"{self.values[-1].name} + sum({names[-1]}, {terms[-1]})", value.axes)

    def _pad(self, value: Value) -> None:
        if len(self.sizes) > 16 or not (axis := self._one_axis(value)):
            return self._function(value)
        (size,), extra = self.sizes[axis], self.random.choice([1, 3, 8])
        self._declare(padding := self._new_axis(extra), extra)
        other, term, length = self.random.choice([("0", padding, extra), (f"cos({value.name})", axis, size)])
        whole = self._new_axis(size + length)
        self.homes.append(value.axes - {axis} | {whole})
        self._assign(f"concat({other}, {value.name}, {whole} = {term} + {axis})", self.homes[-1])

    def _pool(self, value: Value) -> None:
        if len(self.sizes) > 16 or not (axis := self._one_axis(value)):
            return self._function(value)
        width = self.random.choice([1, 2, 3])
        self._declare(window := self._new_axis(width), width)
        places = self._new_axis(-(-self.sizes[axis][0] // 2))
        self.parameters.append(f"{places}: axis = (size({axis}) + 1) // 2")
        self.homes.append(value.axes - {axis} | {places})
        near = f"{value.name}[{axis} = 2 * index({places}) + index({window}) else 0]"
        self._assign(f"{self.random.choice(['mean', 'sum'])}({near}, {window})", self.homes[-1])

    def _scan(self, value: Value) -> None:
        if not (axis := self._one_axis(value)):
            return self._function(value)
        self._assign(self.random.choice(_SCANS).format(value.name, axis), value.axes)

    def _as_one(self, value: Value) -> None:
        if len(named := sorted(value.axes - {"..."})) < 2 or len(self.sizes) > 16:
            return self._scan(value)
        form = self.random.choice(_ALONG_ONE + _SCANS)
        self._assign(form.format(value.name, f"({' '.join(self.random.sample(named, 2))})"), value.axes)


def random_full_case(seed: int) -> Case:
    data.reseed(seed)
    return _FullWriter(seed).case()


def random_case_with_parts(seed: int) -> Case:
    data.reseed(seed)
    return _PartsWriter(seed).case()
