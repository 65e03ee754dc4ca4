"""The value that each fake tensor holds, and what a write in place does to those that share its memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from normgen.torch.private import without_torch_function
from normgen.torch.translation.calls import Lens, Recording
from normgen.torch.translation.refusal import Untranslatable
from normgen.torch.translation.terms import Term, Value, cast, gradient_sources, reduced_axes

Note = Callable[[], Any]  # records an assumption, or refuses


@dataclass(eq=False)
class TracedInput:
    name: str
    fake: Tensor
    value: Value
    requires_grad: bool
    update: Value | None = None


class Memory:
    def __init__(self, recording: Recording) -> None:
        self.inputs: list[TracedInput] = []
        self._recording = recording
        self._values: dict[int, tuple[Tensor, Value | None]] = {}  # by id; None once it is overwritten
        self._bases: dict[int, tuple[int, Lens]] = {}  # of views, by id, in the order of their making
        self._on_read: dict[StorageWeakRef, list[Note]] = defaultdict(list)
        self._on_write: dict[StorageWeakRef, list[Note]] = defaultdict(list)
        self._might_be: dict[StorageWeakRef, list[tuple[StorageWeakRef, Note]]] = defaultdict(list)

    def bind(self, tensor: Tensor, value: Value) -> None:
        self._values[id(tensor)] = tensor, value
        self._recording.history.append(value)

    def note_view(self, view: Tensor, base: Tensor, lens: Lens) -> None:
        self._bases[id(view)] = id(base), lens

    def known(self, variable: Any) -> Value | None:
        return self._values.get(id(variable), (None, None))[1]

    def serial(self, tensor: Tensor) -> int:
        """The same for a tensor and its counterpart in another run of the code."""
        return list(self._values).index(id(tensor))

    def peek(self, tensor: Tensor) -> Value:
        """For its shape or dtype."""
        if id(tensor) not in self._values:
            raise Untranslatable("it reads a tensor that is neither passed to it nor its module's")
        if (value := self.known(tensor)) is None:
            raise Untranslatable(
                "the translator cannot follow a write through a view such as `reshape` or `expand` gives"
            )
        return value

    def read(self, tensor: Tensor) -> Value:
        value = self.peek(tensor)
        for note in self._on_read.pop(storage(tensor), []):
            note()
        return value

    def input_of(self, tensor: Tensor) -> TracedInput | None:
        return next((given for given in self.inputs if storage(given.fake) == storage(tensor)), None)

    def are_new(self, tensors: Sequence[Tensor]) -> bool:
        """Whether each has memory of its own."""
        return len(set(map(storage, tensors))) == len(tensors) and not any(map(self.input_of, tensors))

    def may_share(self, source: Tensor, result: Tensor, note: Note) -> None:
        """In another call the result might be a copy and not an alias, or the reverse.

        `note` runs if that would show.
        """
        first, second = storage(source), storage(result)
        if first != second:
            self._might_be[first].append((second, note))
            self._might_be[second].append((first, note))
        elif source is result or self.input_of(source):  # any other such alias is unreadable after a write
            self._on_write[first].append(note)

    def overwrite(self, tensor: Tensor, value: Value, stops: bool, is_statistic: bool = False) -> None:
        """`stops` if autograd does not see the write. A norm's statistic stays if the batch is empty."""
        written, given = storage(tensor), self.input_of(tensor)
        self._note_write(written)
        aliases = {key: old for key, (other, old) in self._values.items() if storage(other) == written}
        for key in aliases:
            self._values[key] = self._values[key][0], None
        if given is not None:
            may_stay = is_statistic and given.update is None
            value = self._update(given, tensor, value, stops)
            # The op would skip a whole write that reduces over nothing.
            if not (may_stay or (value.term.head == "put" and value.term.indexed)):
                self._recording.sizes.need_elements(reduced_axes(value.term))
        elif stops and any(old is None or gradient_sources(old.term) for old in aliases.values()):
            raise Untranslatable("it overwrites a result behind autograd's back")
        else:
            value = without_put(value).detached() if stops else without_put(value)
            self._write_through(id(tensor), value.term, aliases)
        self.bind(tensor, value)

    def _write_through(self, key: int, new: Term, aliases: dict[int, Value | None]) -> None:
        """Gives new values to the bases of a view, and to their views. Any other alias stays unreadable."""
        terms = {key: new}
        while key in self._bases and (old := aliases[self._bases[key][0]]) is not None:
            key, lens = self._bases[key]
            terms[key] = new = lens.write(old.term, new)
        for view, (base, lens) in self._bases.items():
            if base in terms and view not in terms:
                terms[view] = lens.read(terms[base])
        for key, new in terms.items():
            if (old := aliases[key]) is not None:
                self._values[key] = self._values[key][0], old._replace(term=new)

    def _update(self, given: TracedInput, tensor: Tensor, value: Value, stops: bool) -> Value:
        assume, place = self._recording.assume, self.inputs.index(given)
        if given.requires_grad:
            assume.flags.add((place, "requires_grad"))
        if given.requires_grad or _geometry(given.fake) != _geometry(tensor):
            raise Untranslatable(f"it overwrites `{given.name}`, which needs a gradient, or a part of it")
        self._recording.sizes.match(given.value.dims, value.dims)  # a slice may span only the example
        for at, other in enumerate(self.inputs):
            if other is not given:
                self._on_read[storage(other.fake)].append(partial(assume.apart.add, (place, at)))
        if value.term.head == "put":
            old, whole = value.term.detail
            value = value if old is given.value.term else value._replace(term=Term("put", (whole,)))
        elif stops or tensor is not given.fake:  # autograd would go on as if it had not been overwritten
            self._on_read[storage(tensor)].append(partial(assume.flags.add, (place, "requires_grad")))
        given.update = value
        if value.term.head != "put" and value.dtype.is_floating_point:
            value = value._replace(term=cast(value.term, value.dtype, value.promotion))
            value = value.detached() if stops else value
        self.bind(given.fake, value)
        return value

    def _note_write(self, written: StorageWeakRef) -> None:
        for note in self._on_write.pop(written, []):
            note()
        inputs, reached = {storage(given.fake) for given in self.inputs}, {written}
        pending: list[tuple[StorageWeakRef, list[Note]]] = [(written, [])]
        while pending:
            here, notes = pending.pop()
            for there, note in self._might_be[here]:
                if there not in reached:
                    reached.add(there)
                    pending.append((there, [*notes, note]))
                    self._on_read[there] += [*notes, note]
                    # The caller reads an input afterwards.
                    for each in self._on_read.pop(there) if there in inputs else ():
                        each()


def without_put(value: Value) -> Value:
    """A write at positions as an expression, for a tensor that is no input."""
    return value._replace(term=value.term.detail[1]) if value.term.head == "put" else value


def storage(tensor: Tensor) -> StorageWeakRef:
    with without_torch_function():
        return StorageWeakRef(tensor.untyped_storage())


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()
