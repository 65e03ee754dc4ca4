"""An op as Python calls it."""

import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from keyword import iskeyword
from typing import Any

from normgen.binding.signature import OPTIONS, Wrt
from normgen.errors import CallError
from normgen.explain.report import Explanation
from normgen.ir.op import Op
from normgen.runtime import plugins
from normgen.runtime.definition import Definition, Source
from normgen.runtime.explain import ARRAYS, explain_call
from normgen.runtime.fastpath import FastPaths
from normgen.runtime.forward import run_forward
from normgen.runtime.groups import Sharding, parse_sharding
from normgen.runtime.memo import remember
from normgen.runtime.pullback import Pullback, return_pullback


class Operator:
    """One op of a spec. Call it with its inputs, and its parameters by keyword. Threads may share it.

    It is a value, which can be copied and pickled. Ops are equal if their texts are, and for traced ones
    also what they assume of a call.
    """

    def __new__(cls, definition: Definition) -> "Operator":
        return super().__new__(cls if definition.op.outputs else _StateWriter)

    def __init__(self, definition: Definition) -> None:
        self._definition, self._handle = definition, definition.handle
        self._states = tuple((name, definition.signature.inputs[name]) for name in definition.op.updates)
        torch = sys.modules.get("torch")
        self._may_be_traced = torch.compiler.is_dynamo_compiling if torch else lambda: True
        self._paths = FastPaths()
        self._vjp_paths: dict[Wrt, FastPaths] = {}
        self._on_shards: dict[Sharding, Operator] = {}
        self.__name__, self.__doc__ = definition.op.name, definition.op.text
        self.__signature__ = _python_signature(definition.op)

    def __repr__(self) -> str:
        return f"<normgen op {self.__name__}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operator) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[str, str]:
        source = self._definition.source
        return self._definition.op.text, source.cases if source else ""

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self._definition.source or Source(self._definition.op.text)).stored

    def __deepcopy__(self, memo: object = None) -> "Operator":
        return self

    __copy__ = __deepcopy__

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        """The output, or a tuple of several. `inspect.signature(op)` has the keywords."""
        # A compiler that traces this must not meet the fast paths, which come and go.
        if self._may_be_traced() and _has_tensor(inputs, keywords) and plugins.torch.is_compiling():
            return plugins.torch.traced.call(self, inputs, keywords)
        if (results := self._paths.latest(inputs, keywords)) is not None:
            return results
        if (results := self._paths.run(inputs, keywords)) is not None:
            return results
        if keywords.get("sharded") is not None:
            return self._sharded(keywords.pop("sharded"))(*inputs, **keywords)
        if _has_tensor(inputs, keywords):
            return plugins.torch.call(self._definition, self._paths, inputs, keywords)
        definition = self._definition.for_call(inputs, keywords)
        arguments = definition.signature.bind(inputs, keywords)
        return run_forward(definition, self._paths, inputs, keywords, arguments)

    def vjp(self, /, *inputs: Any, wrt: Iterable[str] | None = None, **keywords: Any) -> tuple[Any, Pullback]:
        """What a call returns, and the function that turns its gradients into those of the inputs `wrt`."""
        names = self._definition.signature.wrt(wrt)
        if names not in self._vjp_paths:
            remember(self._vjp_paths, names, FastPaths())
        paths = self._vjp_paths[names]
        if (results := paths.run(inputs, keywords)) is not None:
            return results
        if _has_tensor(inputs, keywords):
            raise CallError(
                f"{self.__name__}: PyTorch tensors need no `vjp`; call the op, and autograd differentiates it"
            )
        if keywords.get("sharded") is not None:
            sharded = self._sharded(keywords.pop("sharded"))
            return sharded.vjp(*inputs, wrt=None if wrt is None else names, **keywords)
        definition = self._definition.for_call(inputs, keywords)
        arguments = definition.signature.bind(inputs, keywords, names)
        return run_forward(definition, paths, inputs, keywords, arguments, return_pullback)

    def explain(self, /, *inputs: Any, wrt: Iterable[str] | None = None, **keywords: Any) -> Explanation:
        """What each pass of this call would cost, and why, if that is much. It launches nothing.

        `arch="sm_90"` asks for another GPU than the arrays' own or, for arrays on none, this machine's.
        """
        library = plugins.torch.explain.TENSORS if _has_tensor(inputs, keywords) else ARRAYS
        return explain_call(self._definition, library, inputs, keywords, wrt)

    def _sharded(self, sharded: Any) -> "Operator":
        """The op whose every call is sharded so."""
        sharding = parse_sharding(self._definition.op, sharded)
        if sharding is None:
            return self
        if sharding not in self._on_shards:
            remember(self._on_shards, sharding, Operator(self._definition.on_shards(sharding)))
        return self._on_shards[sharding]


class _StateWriter(Operator):
    """An op with no output. Its fast paths give `()`, since None means that they have given up."""

    def __call__(self, /, *inputs: Any, **keywords: Any) -> None:
        super().__call__(*inputs, **keywords)


def restore(text: str, jit: bool, folder: str, cases: str = "") -> Operator:
    """Pickles name this function, so it keeps its place and its parameters."""
    return Operator(Definition.restored(Source(text, jit, folder, cases)))


def _has_tensor(inputs: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether the first array is a PyTorch tensor, found out without importing PyTorch."""
    if inputs and inputs[0] is not None:
        return hasattr(inputs[0], "requires_grad")
    return any(hasattr(value, "requires_grad") for value in (*inputs, *keywords.values()))


def _python_signature(op: Op) -> inspect.Signature:
    """An input has a default only if all later ones do. A name such as `lambda` cannot be a keyword."""
    Parameter, parameters = inspect.Parameter, []
    for place, each in enumerate(op.inputs):
        unnamed = any(iskeyword(later.name) for later in op.inputs[place:])
        required = any(later.default is None for later in op.inputs[place:])
        kind = Parameter.POSITIONAL_ONLY if unnamed else Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(Parameter(each.name, kind, default=Parameter.empty if required else None))
    defaults = {p.name: Parameter.empty if p.default is None else p.default for p in op.parameters} | OPTIONS
    named = [name for name in defaults if not iskeyword(name)]
    parameters += [Parameter(name, Parameter.KEYWORD_ONLY, default=defaults[name]) for name in named]
    if len(named) < len(defaults):
        unused = "_" * max(len(each.name) + 1 for each in parameters)
        parameters.append(Parameter(unused, Parameter.VAR_KEYWORD))
    return inspect.Signature(parameters)
