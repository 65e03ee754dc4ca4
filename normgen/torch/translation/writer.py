"""Writes a recording as the text of an op."""

import keyword
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import torch

from normgen.adapters.torch.tensors import DTYPE_OF_TORCH
from normgen.binding.signature import OPTIONS
from normgen.ir import notation
from normgen.ir.notation import INFIX, PREFIX, Printed, call
from normgen.torch.translation import layout
from normgen.torch.translation.assumptions import REALS
from normgen.torch.translation.memory import TracedInput
from normgen.torch.translation.recorder import Recorder
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.size_terms import size_term
from normgen.torch.translation.sizes import Axis, Dim, flat, leaves
from normgen.torch.translation.terms import Term, Value, apply, in_order, reads_tensor, reduced_axes

_LONGEST_NAME, _LONGEST_INLINED = 60, 70
_NOUNS = {"mean": "mean", "var": "variance", "sum": "total", "l2": "length", "gather": "picked"}


@dataclass(frozen=True)
class Spec:
    name: str
    text: str
    inputs: tuple[TracedInput, ...]
    names: tuple[str, ...]  # of the inputs, in the text
    keywords: dict[str, float]  # that a call must give
    has_root: bool
    reduced: set[int]  # the dimensions of the first input that a statistic runs over


def write(recorder: Recorder, name: str, results: Sequence[Value], for_people: bool = False) -> Spec:
    """For people, unused inputs stay and parameters have defaults. Else one text suits all their values."""
    return _Writer(recorder, results, for_people).spec(name)


class _Writer:
    def __init__(self, recorder: Recorder, results: Sequence[Value], for_people: bool) -> None:
        self._sizes, self._results, self._for_people = recorder.recording.sizes, results, for_people
        self._assume = recorder.recording.assume
        self._updates = {given: given.update for given in recorder.inputs if given.update}
        self._roots = [value.term for value in (*results, *self._updates.values())]
        self._terms = in_order(self._roots)
        sized = flat(term.over for term in self._terms if term.head == "size")
        self._inputs = [
            given
            for given in recorder.inputs
            if for_people or given.value.term in self._terms or given.update
        ]
        if not self._inputs or any(value.term.head == "put" for value in results):
            raise Untranslatable("it reads no tensor, or returns an input that it has written at positions")
        if any(value.dtype.is_complex or self._sizes.of(flat(value.dims)) == 0 for value in results):
            raise Untranslatable("a result is complex or empty")
        self._shapes = [given.value.dims for given in self._inputs]
        inner = (dim for term in self._terms for dim in (term.axes, *term.parts))
        used = flat([sized, *inner, *(flat(of.dims) for of in results)])
        derived = layout.settle(
            self._sizes, self._shapes, used, recorder.shapes, self._terms, recorder.branches
        )
        self._axes = dict.fromkeys(flat([*map(flat, self._shapes), used]))
        self._defaults = self._axis_defaults(derived)
        named = flat([tuple(self._defaults), *(each.over for each in in_order(self._defaults.values()))])
        outputs = [value.dims for value in results]
        self._group = layout.group(self._sizes, self._shapes, outputs, self._terms, named)
        dtypes = [given.value.dtype for given in self._inputs]
        self._real = torch.float64 if torch.float64 in dtypes else torch.float32
        wide = [value for value in recorder.shapes if torch.float64 in value.promotion]
        if any(value in results or not _is_constant(value.term) for value in wide):
            self._assume.precision()
            if self._real is torch.float32:
                raise Untranslatable("it computes in float64 from narrower inputs")
        if len({given.fake.device for given in self._inputs}) > 1:
            raise Untranslatable("its tensors are on several devices")
        self._taken = {*OPTIONS, *keyword.kwlist, "inf", "wrt"}
        self._texts: dict[Term, Printed] = {}
        self._axis_names: dict[Axis, str] = {}

    def _axis_defaults(self, derived: Dim) -> dict[Axis, Term]:
        """The sizes of the axes that the inputs do not give."""
        defaults = {}
        for axis in self._axes:
            if (size := self._sizes.of([axis])).is_number or axis in derived:
                formula, axes = layout.in_axes(size, self._sizes)
                # Only a formula may give an axis no elements.
                defaults[axis] = apply("-", 1, 1) if formula == 0 else size_term(formula, self._sizes, axes)
        return defaults

    def spec(self, name: str) -> Spec:
        names = [self._declare(given.value.term) for given in self._inputs]
        parameters = {self._declare(term): term.detail for term in self._terms if term.head == "parameter"}
        for axis in self._axes:
            letters = layout.suggested_name(axis, self._shapes)
            self._axis_names[axis] = "..." if axis in self._group else self._fresh(*letters)
        entries = [
            f"{input}: {_declared_dtype(given.value.dtype)}{self._shape(given.value.dims)}"
            for input, given in zip(names, self._inputs, strict=True)
        ]
        entries += self._sizing_parameters()
        for parameter, value in parameters.items():
            default = f" = {value!r}" if self._for_people else ""
            entries.append(f"{parameter}: int" if value is None else parameter + default)
        wishes = [
            value.term.name if value.term.operands and len(self._results) > 1 else ""
            for value in self._results
        ]
        outputs = [self._fresh(wish or "y") for wish in wishes]
        body = self._statements(outputs)
        declared = list(map(self._output, outputs, self._results))
        is_bare = len(declared) == 1 and ":" not in declared[0]
        returns = f" -> {declared[0]}" if is_bare else f" -> ({', '.join(declared)})" if declared else ""
        name = _identifier(name) or "traced"
        name += "_" * (keyword.iskeyword(name) or name == "inf")
        text = "\n    ".join([f"op {name}({', '.join(entries)}){returns} {{", *body]) + "\n}\n"
        heads = {term.head for term in self._terms}
        powers = [term.operands[1] for term in self._terms if term.head == "**"]
        is_root = [power.head == "number" and 0 < abs(power.detail) < 1 for power in powers]
        has_root = bool(heads & {"sqrt", "rsqrt", "l2"}) or any(is_root)
        over = set(reduced_axes(*self._roots))
        reduced = {place for place, dim in enumerate(self._shapes[0]) if over.intersection(leaves(dim))}
        return Spec(name, text, tuple(self._inputs), tuple(names), parameters, has_root, reduced)

    def _fresh(self, *wishes: str) -> str:
        stems = [_identifier(wish) or "v" for wish in wishes]
        name = next(n for n in chain(stems, (f"{stems[0]}{n}" for n in count(2))) if n not in self._taken)
        self._taken.add(name)
        return name

    def _declare(self, term: Term) -> str:
        self._texts[term] = Printed(name := self._fresh(term.name))
        return name

    def _sizing_parameters(self) -> list[str]:
        declared = flat(map(flat, self._shapes))
        for term in in_order(self._defaults.values()):
            self._texts[term] = self._expression(term)
        return [
            f"{self._axis_names[axis]}{': axis' * (axis not in declared or default.head != 'number')}"
            f" = {self._text(default)}"
            for axis, default in self._defaults.items()
        ]

    def _list(self, axes: Iterable[Axis], separator: str = ", ") -> str:
        return separator.join(dict.fromkeys(self._axis_names[axis] for axis in leaves(axes)))

    def _as_one(self, dim: Dim) -> str:
        return f"({self._list(dim, ' ')})" if len(leaves(dim)) > 1 else self._list(dim) or "1"

    def _shape(self, dims: Sequence[Dim]) -> str:
        slots = (dim for dim in dims if not (dim and leaves(dim)[0] in self._group[1:]))
        return f"[{', '.join(map(self._as_one, slots))}]"

    def _output(self, name: str, value: Value) -> str:
        first, shape = self._inputs[0].value, self._shape(value.dims)
        is_usual = shape == self._shape(first.dims) and set(leaves(value.term.axes)) == set(flat(first.dims))
        if self._for_people and layout.is_resized(value.dims, first.dims, self._shapes):
            shape += f" like_order({self._text(first.term)})"
        reals = [given.value.dtype for given in self._inputs if given.value.dtype.is_floating_point]
        dtype = (
            "" if reals[:1] == [value.dtype] and value.dtype in REALS else str(DTYPE_OF_TORCH[value.dtype])
        )
        return f"{name}: {dtype}{shape * (not is_usual)}" if dtype or not is_usual else name

    def _statements(self, outputs: list[str]) -> list[str]:
        uses = Counter(operand for term in self._terms for operand in term.operands)
        # A store rounds by itself, so only a value that is read again keeps its cast.
        stored = [
            value.term.operands[0] if _rounds_to(value) and not uses[value.term] else value.term
            for value in (*self._results, *self._updates.values())
        ]
        terms = in_order(stored)
        uses = Counter([*stored, *(operand for term in terms for operand in term.operands)])
        defines = {
            term: name for name, term in reversed(list(zip(outputs, stored, strict=False))) if term.operands
        }
        lines = []
        for term in terms:
            if term in self._texts or term.head == "put":
                continue
            if term.head == "split" and self._only_part(term) is None:
                lines.append(self._split(term, terms, defines))
                continue
            self._texts[term] = text, _ = self._expression(term)
            is_new = term.operands and not text.isidentifier()
            is_long = len(text) > _LONGEST_INLINED and not (uses[term] == 1 and term in stored)
            if term in defines or (is_new and (uses[term] > 1 or term.name or is_long)):
                inner = term.operands[0] if term.head == "cast" else term
                name = defines.get(term) or self._fresh(term.name or _NOUNS.get(inner.head, "v"))
                lines.append(f"{name} = {text}")
                self._texts[term] = Printed(name)
        lines += [
            f"{n} = {self._text(t)}" for n, t in zip(outputs, stored, strict=False) if defines.get(t) != n
        ]
        for given, term in zip(self._updates, stored[len(outputs) :], strict=True):
            place = f"[{self._positions(term)}]" if term.head == "put" and term.indexed else ""
            new = term.operands[0] if term.head == "put" else term
            lines.append(f"{self._text(given.value.term)}{place} <- {self._text(new)}")
        return lines

    def _split(self, first: Term, terms: Sequence[Term], defines: dict[Term, str]) -> str:
        """One statement for all the parts of this operand."""

        def key(term: Term) -> Any:
            return term.head, term.operands, leaves(term.whole), list(map(leaves, term.parts))

        names = []
        for number in range(len(first.parts)):
            alike = [term for term in terms if key(term) == key(first) and term.detail == number]
            wish = next((term.name for term in alike if term.name), "part" if alike else "unused")
            names.append(next((defines[term] for term in alike if term in defines), "") or self._fresh(wish))
            self._texts |= dict.fromkeys(alike, Printed(names[-1]))
            for term in alike:
                if defines.get(term) != names[-1]:
                    defines.pop(term, None)
        return f"{', '.join(names)} = {call('split', self._text(first.operands[0]), self._sum(first))}"

    def _sum(self, term: Term) -> str:
        return f"{self._as_one(term.whole)} = {' + '.join(map(self._as_one, term.parts))}"

    def _only_part(self, term: Term) -> int | None:
        """The number of the part that has turned out to be the whole, which leaves the others empty."""
        return next((at for at, part in enumerate(term.parts) if leaves(part) == leaves(term.whole)), None)

    def _text(self, term: Term) -> str:
        return self._texts[term].text

    def _expression(self, term: Term) -> Printed:
        head, operands = term.head, [self._texts[operand] for operand in term.operands]
        if head == "number":
            return notation.number(term.detail)
        if head == "cast":
            return self._cast(term)
        if head == "index":
            return call(head, self._as_one(term.over))
        if term.parts and (only := self._only_part(term)) is not None:
            return operands[only if head == "concat" else 0]
        if head == "concat":
            return call(head, *operands, self._sum(term))
        if head == "gather":
            return notation.subscript(operands[0], [self._positions(term)])
        if head in INFIX or head in PREFIX:
            return notation.operation(head, *operands)
        if head == "argtop":
            return call(head, *operands, self._as_one(term.over[:-1]), self._as_one(term.over[-1:]))
        if head in layout.ALONG_ONE_AXIS:
            return call(head, *operands, self._as_one(term.over))
        values = operands[: len(operands) - len(term.indexed)]
        arguments = [*map(str, values), self._list(term.over), self._positions(term)]
        return call(head, *filter(None, arguments))

    def _cast(self, term: Term) -> Printed:
        (operand,), dtype = term.operands, term.detail
        if dtype in (self._real, torch.float64):
            return self._texts[operand]
        alike = [given for given in self._inputs if given.value.dtype is dtype]
        like = min(alike, key=lambda given: not given.value.promotion <= term.promotion, default=None)
        if like is None or like.value.promotion != term.promotion:
            self._assume.dtype(term.promotion)
            self._assume.dtype(like.value.promotion if like else frozenset())
        if like is None:
            return call(DTYPE_OF_TORCH[dtype], self._text(operand))
        return call("cast", self._text(operand), self._text(like.value.term))

    def _positions(self, term: Term) -> str:
        pairs, positions = [], term.operands[len(term.operands) - len(term.indexed) :]
        for dim, position in zip(term.indexed, positions, strict=True):
            pairs.append(f"{self._as_one(dim)} = {self._text(position)}")
        otherwise = "" if term.detail is None or term.head == "put" else f" else {term.detail}"
        return ", ".join(pairs) + otherwise if pairs else ""


def _is_constant(term: Term) -> bool:
    return not term.axes and not reads_tensor(term)


def _rounds_to(value: Value) -> bool:
    return value.term.head == "cast" and value.term.detail is value.dtype


def _declared_dtype(dtype: Any) -> str:
    if dtype in REALS:
        return ""
    return "int" if not dtype.is_floating_point and dtype is not torch.bool else str(DTYPE_OF_TORCH[dtype])


def _identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:_LONGEST_NAME]
    return f"v{name}" if name[:1].isdigit() else name
