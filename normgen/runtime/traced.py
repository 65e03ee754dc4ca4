"""Checks a call of a traced op against its cases, and finds the text of the plain op that runs it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, NamedTuple

from normgen import frontend
from normgen.binding.cases import Case, decode, promoted
from normgen.binding.overlap import share_bytes
from normgen.binding.view import View
from normgen.errors import CallError
from normgen.ir.dtypes import DType
from normgen.ir.op import Op, Shape, is_group, shape_axes
from normgen.ir.program import Role
from normgen.passes.specialize import variant
from normgen.runtime.groups import Sharding
from normgen.runtime.validate import validate

# Takes the names of an op and an input, and the array. Gives its view, its memory, and its first byte there.
Describe = Callable[[str, str, Any], tuple[View, Hashable, int]]


def describe_array(op: str, name: str, array: Any) -> tuple[View, Hashable, int]:
    """For an array of a registered library."""
    (view,), home = validate(op, [(array, name, Role.DECLARED, False)])
    return view, None, home.library.describe(array).address


class _Argument(NamedTuple):
    array: Any
    view: View
    memory: Hashable
    start: int

    def overlaps(self, other: "_Argument") -> bool:
        if self.memory != other.memory or not (self.view.bytes and other.view.bytes):
            return False
        return share_bytes(_known(self.view), _known(other.view), int(self.start - other.start))


def _known(view: View) -> View:
    """A graph guards the values of sizes that were symbols."""
    return replace(view, shape=tuple(map(int, view.shape)), strides=tuple(map(int, view.strides)))


class Traced:
    """`op` is the translation for the examples, which gives the call its signature."""

    def __init__(self, op: Op, cases: str) -> None:
        self._op, self._cases = op, decode(cases)
        self._parsed = {op.text: op}

    def text_for(
        self,
        inputs: Sequence[Any],
        keywords: Mapping[str, Any],
        describe: Describe,
        sharding: Sharding | None,
    ) -> str:
        """Raises unless the op with that text gives what the traced code would."""
        op, arguments = self._op, {}
        for each, array in zip(op.inputs, chain(inputs, repeat(None)), strict=False):
            if (array := keywords.get(each.name) if array is None else array) is None:
                raise CallError(f"{op.name}: the input `{each.name}` is required")
            view, memory, start = describe(op.name, each.name, array)
            arguments[each.name] = _Argument(array, _of_all_ranks(view, each.shape, sharding), memory, start)
        case = self._choose(arguments)
        if case.text not in self._parsed:
            (self._parsed[case.text],) = frontend.check(case.text, "<string>").values()
        plain = self._parsed[case.text]
        self._check_conditions(case, arguments)
        self._check_axes(plain, keywords, sharding)
        return self._with_output_dtypes(plain, case, arguments, keywords)

    def _choose(self, arguments: Mapping[str, _Argument]) -> Case:
        arrays, views, *_ = zip(*arguments.values(), strict=True)
        ranks, dtypes = [len(view.shape) for view in views], [view.dtype for view in views]
        call = ", ".join(f"{name}: {each.view}" for name, each in arguments.items())
        for case in self._cases:
            # Only a tensor has these attributes, so any other array counts as being like the example.
            has_flags = all(getattr(arrays[at], name, value) == value for at, name, value in case.flags)
            if case.ranks == ranks and case.takes_dtypes(dtypes) and has_flags:
                if case.refusal:
                    raise CallError(f"{self._op.name}: the traced code fails for ({call}): {case.refusal}")
                return case
        raise self._not_traced(f"the code was not traced for the ranks and dtypes of ({call})")

    def _check_conditions(self, case: Case, arguments: Mapping[str, _Argument]) -> None:
        if condition := case.unmet({name: each.view for name, each in arguments.items()}):
            call = ", ".join(f"{name}: {list(each.view.shape)}" for name, each in arguments.items())
            raise self._not_traced(f"it gives what the code does only if `{condition}`, unlike ({call})")
        names = list(arguments)
        for written, read in ((names[written], names[read]) for written, read in case.apart):
            if arguments[written].overlaps(arguments[read]):
                raise CallError(
                    f"{self._op.name}: the traced code overwrites `{written}` and then reads `{read}`, "
                    "and they share memory; pass a copy"
                )

    def _check_axes(self, plain: Op, keywords: Mapping[str, Any], sharding: Sharding | None) -> None:
        if sharding and [each.shape for each in plain.inputs] != [each.shape for each in self._op.inputs]:
            raise self._not_traced(f"in this call `{sharding.axis}` is not the axis that it was")
        for each in (each for each in plain.parameters if each.name in plain.axes):
            ranks = sharding.group.size if sharding and sharding.axis == each.name else 1
            if (keywords.get(each.name, each.default), 0) != divmod(each.default or 0, ranks):
                raise self._not_traced(f"the traced code fixes `{each.name}` at {each.default}")

    def _with_output_dtypes(
        self, plain: Op, case: Case, arguments: Mapping[str, _Argument], keywords: Mapping[str, Any]
    ) -> str:
        """As in any op, `out=` and `out_dtype=` decide for an output that declares no dtype."""
        dtypes = {name: each.view.dtype for name, each in arguments.items()}
        outs = out if isinstance(out := keywords.get("out"), tuple | list) else [out]
        wanted: list[DType | None] = [
            None
            if output.dtype is None and not (given is None and keywords.get("out_dtype") is None)
            else promoted(promotion, list(dtypes.values()))
            for output, promotion, given in zip(
                self._op.outputs, case.outputs, chain(outs, repeat(None)), strict=False
            )
        ]
        if wanted == [dtype for _, dtype in variant(plain, dtypes).outputs]:
            return plain.text
        pairs = zip(plain.outputs, wanted, strict=True)
        outputs = ", ".join(f"{each.name}: {dtype or ''}{each.layout_text}" for each, dtype in pairs)
        header, _, body = plain.text.partition("\n")  # a traced op's header is one line
        return f"{header.partition(' -> ')[0]} -> ({outputs}) {{\n{body}"

    def _not_traced(self, reason: str) -> CallError:
        return CallError(f"{self._op.name}: {reason}; trace it again with tensors like these")


def _of_all_ranks(view: View, shape: Shape, sharding: Sharding | None) -> View:
    """As if each rank had as much as this one. A range of sizes that all of them meet holds the total too."""
    sizes = list(view.shape)
    for place, slot in enumerate(shape):
        follows_group = any(map(is_group, shape_axes(shape[:place])))
        if sharding and sharding.axis in slot and len(sizes) >= len(shape) - follows_group:
            sizes[place - len(shape) if follows_group else place] *= sharding.group.size
    return replace(view, shape=tuple(sizes))
