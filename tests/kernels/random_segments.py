"""Random ops that reduce again and again by one vector of ids, which is mostly sorted."""

from math import prod

import numpy as np

from tests.kernels import data
from tests.kernels.random_ops import Case, Value, Writer

_REDUCTIONS = ["sum", "sum", "mean", "mean", "var", "max", "min", "l2"]


class _SegmentsWriter(Writer):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        named = [axis for axis in self.sizes if axis != "..."]
        self.rows = max(named, key=self.sizes.__getitem__, default="")
        if not self.rows:
            return
        (count,) = self.sizes[self.rows]
        segments = self.random.choice([2, 3, 7, 2 + count // 20, 2 + count // 5, 2 * count])
        self.sizes["S"] = (segments,)
        self.keywords["S"] = segments
        self.parameters.append("S: axis")
        others = [axis for axis in named if axis != self.rows]
        self.batch = frozenset(self.random.sample(others, 1) if others and self.random.random() < 0.3 else ())
        vectors = [
            self._ids(count, segments) for _ in range(prod(self.sizes[axis][0] for axis in self.batch))
        ]
        slots = [(axis,) for axis in (*self.batch, self.rows)]
        self._input("ids", slots, np.reshape(vectors, self._shape(slots)), "int")
        self.random.choice([self._normalize_segments, self._softmax])(self.values[0])

    def _ids(self, count: int, segments: int) -> np.ndarray:
        ids = data.indices(count, segments, self.random.choice(["i32", "i64"]))
        if self.random.random() < 0.1:
            ids[: count // 2] = ids[0]
        if self.random.random() < 0.2:
            ids -= ids % 2
        return np.sort(ids) if self.random.random() < 0.85 else ids

    def steps(self):
        elsewhere = [self._normalize, self._reduce, self._gather]
        own = [self._normalize_segments, self._softmax, self._pool, self._from_segments, self._within_rows]
        return [*[self._unary, self._scale, self._combine] * 2, *elsewhere, *own * 3]

    def _has_rows(self, value: Value) -> bool:
        return bool(self.rows) and value.axes >= {self.rows, *self.batch} and "S" not in value.axes

    def _reduction(self, function: str, value: Value) -> tuple[str, frozenset[str]]:
        over = (self._some(value.axes, 0) if self.random.random() < 0.3 else frozenset()) | {self.rows}
        self.homes.append(value.axes - over | {"S"})
        return f"{function}({value.name}, {', '.join(sorted(over))}, S = ids)", self.homes[-1]

    def _normalize_segments(self, value: Value) -> None:
        if not self._has_rows(value):
            return self._unary(value)
        pooled, axes = self._reduction(self.random.choice(_REDUCTIONS), value)
        self._assign(f"{pooled}[S = ids]", axes - {"S"} | {self.rows} | self.batch)
        self._binary(value, self.values[-1])

    def _softmax(self, value: Value) -> None:
        if not self._has_rows(value):
            return self._unary(value)
        self._assign(
            f"exp({value.name} - detach(max({value.name}, {self.rows}, S = ids))[S = ids])", value.axes
        )
        weights = self.values[-1].name
        self._assign(f"{weights} / sum({weights}, {self.rows}, S = ids)[S = ids]", value.axes)

    def _pool(self, value: Value) -> None:
        if not self._has_rows(value):
            return self._scale(value)
        self._assign(*self._reduction("sum", value))

    def _from_segments(self, value: Value) -> None:
        if "S" not in value.axes or self.rows in value.axes:
            return self._normalize_segments(value)
        self.homes.append(value.axes - {"S"} | {self.rows} | self.batch)
        self._assign(f"{value.name}[S = ids]", self.homes[-1])

    def _within_rows(self, value: Value) -> None:
        if not (others := value.axes - {self.rows}):
            return self._unary(value)
        over = self._some(others, 1)
        function = self.random.choice(_REDUCTIONS)
        self._assign(f"{function}({value.name}, {', '.join(sorted(over))})", value.axes - over)
        self._binary(value, self.values[-1])


def random_case_of_segments(seed: int) -> Case:
    data.reseed(seed)
    return _SegmentsWriter(seed).case()
