"""An op as Python calls it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from normgen import interop
from normgen.errors import CallError
from normgen.runtime.arguments import Examiner, Number, Signature, identify, parse_dtype
from normgen.runtime.call import Call
from normgen.runtime.cupy_arrays import CuPyArrays
from normgen.runtime.cupy_repeats import Repeat, repeat_of
from normgen.runtime.groups import Sharding, parse_sharding
from normgen.runtime.handles import new_handle
from normgen.runtime.jobs import forward_job
from normgen.runtime.make_call import make_call
from normgen.runtime.memo import REPEATS_PER_SHAPE, remember
from normgen.runtime.overlap import role
from normgen.runtime.plans import Plans
from normgen.runtime.pullback import Pullback

Wrt = tuple[str, ...] | Literal["default"] | None  # None for a plain call


class _Prepared(NamedTuple):
    call: Call
    results: itemgetter  # picks the output, or a tuple of several, from the call's arrays


def _has_tensor(inputs: Sequence[Any], keywords: dict[str, Any]) -> bool:
    """Whether a call is on PyTorch tensors, found out without importing PyTorch."""
    if inputs and inputs[0] is not None:
        return hasattr(inputs[0], "requires_grad")
    return any(hasattr(value, "requires_grad") for value in (*inputs, *keywords.values()))


class Operator:
    """One op of a spec. Call it with its inputs, and its parameters by keyword. Threads may share it."""

    def __init__(self, plans: Plans) -> None:
        self._plans, self._op = plans, plans.programs.op
        self._signature = Signature(self._op)
        self._prepared: dict[Hashable, _Prepared] = {}
        self._tensor_calls: dict[Hashable, Any] = {}  # as `_prepared`, for PyTorch
        self._on_shards: dict[Sharding, Operator] = {}
        self._repeats: dict[Hashable, tuple[Any, ...]] = {}  # a faster way to some of those
        self._cupy_type: type | None = None  # from the first call on CuPy arrays
        self._cupy_repeats: dict[Hashable, tuple[Repeat, ...]] = {}
        self._handle = new_handle(self, self._op)
        self.__name__, self.__doc__ = self._op.name, self._op.text

    def __repr__(self) -> str:
        return f"<normgen op {self._op.name}>"

    def __call__(
        self,
        /,
        *inputs: Any,
        out: Any = None,
        out_dtype: Any = None,
        deterministic: bool = False,
        sharded: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> Any:
        """The output, or a tuple of several."""
        first = inputs[0] if inputs else None
        usual = out is None and out_dtype is None and sharded is None and deterministic is False
        if usual and type(first) is self._cupy_type:
            for repeat in self._cupy_repeats.get(inputs[0].shape, ()):
                if (repeated := repeat(inputs, keywords)) is not None:
                    return repeated
        if sharded is not None:
            keywords.update(out=out, out_dtype=out_dtype, deterministic=deterministic)
            if _has_tensor(inputs, keywords):
                return interop.eager.outside_graphs(self._call_sharded, sharded, inputs, keywords)
            return self._call_sharded(sharded, inputs, keywords)
        if hasattr(first, "requires_grad") or (first is None and _has_tensor(inputs, keywords)):
            return interop.eager.call(self, inputs, keywords, out, out_dtype, deterministic)
        arrays, parameters = self._signature.arrange(inputs, keywords)
        if out is not None:
            arrays += self._signature.outs(out)
        (call, results), addresses = self._find(arrays, parameters, None, out_dtype, deterministic)
        call.run_and_note(arrays, addresses, parameters)
        if usual and first is not None and isinstance(call.home.library, CuPyArrays):
            self._cupy_type, shape = type(first), inputs[0].shape
            if len(repeats := self._cupy_repeats.get(shape, ())) < REPEATS_PER_SHAPE:
                repeat = repeat_of(self._signature, call, results, inputs, keywords)
                remember(self._cupy_repeats, shape, (*repeats, repeat))
        return results(arrays)

    def vjp(
        self,
        /,
        *inputs: Any,
        wrt: Iterable[str] | None = None,
        out_dtype: Any = None,
        deterministic: bool = False,
        sharded: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> tuple[Any, Pullback]:
        """What a call returns, and the function that turns its gradients into those of the inputs `wrt`."""
        if _has_tensor(inputs, keywords):
            raise CallError(
                f"{self._op.name}: PyTorch tensors need no `vjp`; call the op, and autograd differentiates it"
            )
        if sharded is not None:
            keywords.update(wrt=wrt, out_dtype=out_dtype, deterministic=deterministic)
            return self._sharded(sharded).vjp(*inputs, **keywords)
        if keywords.pop("out", None) is not None:
            raise CallError(
                f"{self._op.name}: `vjp` takes no `out=`, because the pullback reads the arrays again"
            )
        arrays, parameters = self._signature.arrange(inputs, keywords)
        (call, results), addresses = self._find(arrays, parameters, self._wrt(wrt), out_dtype, deterministic)
        call.run_and_note(arrays, addresses, parameters)
        return results(arrays), Pullback(self._plans, call, arrays, addresses, parameters)

    def _sharded(self, sharded: Any) -> "Operator":
        """The op whose every call is sharded so."""
        sharding = parse_sharding(self._op, sharded)
        if sharding is None:
            return self
        if sharding not in self._on_shards:
            remember(self._on_shards, sharding, Operator(self._plans.on_shards(sharding)))
        return self._on_shards[sharding]

    def _call_sharded(self, sharded: Any, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return self._sharded(sharded)(*inputs, **keywords)

    def _wrt(self, wrt: Any) -> Wrt:
        if wrt is None:
            return "default"
        names = tuple(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else (wrt,)
        if not all(isinstance(name, str) for name in names):
            raise CallError(
                f'{self._op.name}: `wrt` takes names of inputs, as in wrt=("{self._op.inputs[0].name}",)'
            )
        return names

    def _find(
        self, arrays: list[Any], parameters: Sequence[Number], wrt: Wrt, out_dtype: Any, deterministic: bool
    ) -> tuple[_Prepared, list[int]]:
        if out_dtype is not None:
            out_dtype = parse_dtype(self._op.name, out_dtype)
        if deterministic is not False and deterministic is not True:
            raise CallError(f"{self._op.name}: `deterministic` must be True or False")
        parts = [wrt, out_dtype, deterministic, self._signature.size_key(parameters)]
        addresses = identify(arrays, parts)
        key = tuple(parts)
        prepared = self._prepared.get(key)
        if prepared is None:
            prepared = self._prepare(arrays, parameters, wrt, out_dtype, deterministic)
            remember(self._prepared, key, prepared)
        return prepared, addresses

    def _prepare(
        self, arrays: list[Any], parameters: Sequence[Number], wrt: Wrt, out_dtype: Any, deterministic: bool
    ) -> _Prepared:
        """Checks the arrays: the inputs, then those of `out=` if there are any."""
        op, examiner = self._op, Examiner(self._op.name)
        names = [declared.name for declared in op.inputs] + [output.name for output in op.outputs]
        inputs, outs, given = {}, {}, {}
        for place, (name, array) in enumerate(zip(names, arrays, strict=False)):
            if array is None:
                if place < len(op.inputs) and op.inputs[place].default is None:
                    raise CallError(f"{op.name}: the input `{name}` is required")
                continue
            given[name] = place
            if place >= len(op.inputs):
                outs[name] = examiner.view(array, role(name, written=True), written=True)
            elif name in op.updates:
                inputs[name] = examiner.view(array, role(f"new.{name}", written=True), written=True)
                given[f"new.{name}"] = place
            else:
                inputs[name] = examiner.view(array, role(name, written=False))
        home = examiner.home
        with self._plans.lock:
            job = forward_job(
                self._plans.programs,
                inputs,
                self._signature.sizes(parameters),
                wrt=wrt,
                outs=outs,
                out_dtype=out_dtype,
                deterministic=deterministic,
                storage=home.library.storage,
                may_recompute=self._plans.may_recompute,
            )
        call = make_call(self._plans, job, home, given, len(arrays))
        return _Prepared(call, itemgetter(*(call.places[output.name] for output in op.outputs)))
