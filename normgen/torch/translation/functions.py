"""Sees each function of PyTorch that the code calls, and so all that it learns about its tensors."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normgen.torch.private import tree_leaves, tree_map_only
from normgen.torch.translation.calls import Recording
from normgen.torch.translation.losses import gaussian_nll_loss
from normgen.torch.translation.memory import Memory, TracedInput
from normgen.torch.translation.operators import Operators, at_examples
from normgen.torch.translation.refusal import Refuse, Untranslatable
from normgen.torch.translation.sizes import flat
from normgen.torch.translation.subscripts import assign, subscript
from normgen.torch.translation.terms import Value, gradient_sources

# What code may learn about a tensor besides its sizes. A translation is for one set of answers.
_ABOUT_DTYPE = {"dtype", "element_size", "itemsize", "type", "result_type"}
_ABOUT_DEVICE = {"device", "is_cuda", "is_cpu", "type", "cpu", "cuda"}
_QUESTIONS = {
    *(_ABOUT_DTYPE | _ABOUT_DEVICE),
    *("layout", "ndim", "dim", "ndimension", "is_floating_point", "is_complex", "is_contiguous"),
    *("is_meta", "is_sparse", "is_nested", "is_quantized"),
}
_NAMED_CASTS = {"double", "float", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool"}
# Functions in Python that read sizes where the recorder cannot see it, but only to check them.
_ONLY_CHECK_SIZES = (F.batch_norm, F.instance_norm, F.group_norm)


class Functions(TorchFunctionMode):
    """`Recorder` says what `symbols` and `device` are."""

    def __init__(
        self,
        recording: Recording,
        memory: Memory,
        operators: Operators,
        refuse: Refuse,
        before_each: Callable[[], None],
        symbols: bool,
        device: torch.device | None,
    ) -> None:
        super().__init__()
        self.branches: dict[Any, Any] = {}  # the code's own conditions on sizes, and where they stand
        self._recording, self._memory, self._operators = recording, memory, operators
        self._refuse, self._before_each = refuse, before_each
        self._symbols, self._device = symbols, device
        self._seen_guards = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        self.note_branches()
        self._before_each()
        try:
            if name in ("shape", "size", "numel", "nelement", "__len__"):
                return self._size(name, args[0], *args[1:], *kwargs.values())
            if getattr(func, "namespace", None) == "prim":
                raise Untranslatable(
                    "it runs TorchScript or other compiled code, which the translator cannot watch"
                )
            if name == "requires_grad":
                return self._requires_grad(args[0])
            if name in ("requires_grad_", "register_hook", "retain_grad", "__set__", "as_subclass"):
                raise Untranslatable("it changes how PyTorch treats a tensor, which no op can")
            return self._call(name, func, args, kwargs)
        except Untranslatable as reason:
            raise self._refuse(f"`{name}`: {reason}") from None
        finally:
            self._operators.dtype_donors = []
            self.note_branches(inside=True)

    def _requires_grad(self, tensor: Tensor) -> bool:
        """Of a result it is known if its formula has a gradient, or if autograd cannot have seen it."""
        inputs, value = self._memory.inputs, self._memory.peek(tensor)
        if own := [given for given in inputs if given.fake is tensor]:
            return self._any_requires_grad(own)
        if id(tensor) in self._operators.untracked:
            return False
        sources = gradient_sources(value.term) if value.dtype.is_floating_point else set()
        if self._any_requires_grad([given for given in inputs if given.value.term in sources]):
            return True
        if self._any_requires_grad(inputs):
            raise Untranslatable("the translator does not know it of this tensor")
        return False

    def _any_requires_grad(self, inputs: Sequence[TracedInput]) -> bool:
        self._recording.assume.flags |= {(self._memory.inputs.index(of), "requires_grad") for of in inputs}
        return any(given.requires_grad for given in inputs)

    def _note_questions(self, name: str, given: list[Any], values: list[Value]) -> None:
        """What a function with these arguments may find out about dtypes and the device."""
        assume, tensors = self._recording.assume, filter(torch.is_tensor, given)
        # Autocast leaves no trace where a tensor has its dtype already.
        autocasts = any(torch.is_autocast_enabled("cuda" if each.is_cuda else "cpu") for each in tensors)
        if name in _ABOUT_DTYPE or autocasts:
            assume.dtypes_of(values)
        if name not in _NAMED_CASTS and not any(isinstance(each, torch.dtype) for each in given):
            self._operators.dtype_donors = values
        moves = name == "to" and any(isinstance(each, str | torch.device) for each in given)
        if name in _ABOUT_DEVICE or moves:
            assume.flags.add((0, "is_cuda"))

    def _call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        assume, given = self._recording.assume, tree_leaves((args, kwargs))
        values = [self._memory.peek(each) for each in given if isinstance(each, Tensor)]
        self._note_questions(name, given, values)
        if self._device is not None:
            if name in ("device", "is_cuda", "is_cpu", "is_meta"):
                return self._device if name == "device" else name == f"is_{self._device.type}"
            args, kwargs = self._on_own_device(name, args, kwargs)
        if func is F.local_response_norm:
            args, kwargs = self._operators.autocast(func, args, kwargs)
        if (whole := _taken_whole(func, args, kwargs)) is not None:
            return self._operators.record(name, *whole)
        if (watched := _watched(name, func, args, kwargs)) is not None:
            with self:
                return watched(*args, **kwargs)
        try:
            result = subscript(*args) if name == "__getitem__" else func(*args, **kwargs)
        except Exception:  # it may take other dtypes
            assume.dtypes_of(values)
            raise
        if values and name not in _QUESTIONS and not all(map(torch.is_tensor, tree_leaves(result))):
            raise Untranslatable("it gives Python something of a tensor that no op can")
        if name == "is_contiguous":
            assume.layout(bool(result))
        elif name == "contiguous" and result is args[0]:  # no operator has run
            self._memory.may_share(result, result, partial(assume.layout, True))
        if _reads_sizes(func, kwargs):
            for value in values[1:] if func is F.embedding else values:
                self._recording.sizes.pin(self._recording.sizes.of(flat(value.dims)))
        return result

    def _on_own_device(self, name: str, args: Any, kwargs: Any) -> Any:
        """The arguments, with the fakes' device for the one that the code has been told."""

        def own(argument: Any) -> Any:
            return self._memory.inputs[0].fake.device if argument == self._device else argument

        given = tree_leaves((args, kwargs))
        others = [of for of in given if isinstance(of, str | torch.device) and of != self._device]
        if name in ("cpu", "cuda") or (name == "to" and others) or (name == "type" and len(given) == 1):
            raise Untranslatable("it names a device; trace it on the one that it is to run on")
        return tree_map_only(torch.device, own, (args, kwargs))

    def _size(self, name: str, tensor: Tensor, dim: int | None = None) -> Any:
        sizes, dims = self._recording.sizes, self._memory.peek(tensor).dims

        def for_code(axes: Any) -> Any:
            is_symbol = self._symbols and name != "__len__"
            return sizes.for_code(sizes.of(axes)) if is_symbol else int(sizes.pin(sizes.of(axes)))

        if name in ("numel", "nelement"):
            return for_code(flat(dims))
        if name == "__len__" or dim is not None:
            return for_code(dims[dim or 0])
        return torch.Size(list(map(for_code, dims)))

    def note_branches(self, inside: bool = False) -> None:
        """PyTorch's own functions compare sizes only to check them, but may turn one into a number."""
        sizes = self._recording.sizes
        for guard in (guards := sizes.env.guards)[self._seen_guards :]:
            if inside and not guard.expr.is_Equality:
                sizes.bounds.append(sizes.from_env(guard.expr))
            else:
                self.branches[sizes.from_env(guard.expr)] = guard.sloc.framework_loc
        self._seen_guards = len(guards)


def _taken_whole(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], Callable[[], Tensor]] | None:
    """For a function that has a rule of its own: its arguments by name, and what makes a fake result."""
    if func is F.local_response_norm:
        named = dict(zip(("input", "size"), args, strict=False)) | kwargs
        return named, lambda: named["input"].new_empty(named["input"].shape)
    if func in (torch.bincount, Tensor.bincount):  # a fake tensor does not know how long the result is
        named = dict(zip(("input", "weights", "minlength"), args, strict=False)) | kwargs
        if named.get("weights") is None and "minlength" in named:
            return named, lambda: named["input"].new_empty(at_examples(named["minlength"]), dtype=torch.int64)
    if func is torch.linspace:  # its operator takes no symbol for the count
        named = dict(zip(("start", "end", "steps"), args, strict=False)) | kwargs
        if named.keys() <= {"start", "end", "steps", "dtype", "device"}:
            return named, lambda: func(**at_examples(named))
    return None


def _watched(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """Python code that does the function's work, and that is traced like the user's own."""
    if name == "__setitem__":
        return assign
    if func in (torch.tensor, torch.as_tensor) and [type(each) for each in args] in ([int], [torch.SymInt]):
        return partial(torch.full, ())
    if isinstance(kwargs.get("out"), Tensor):
        return partial(_into, func)
    if func is F.gaussian_nll_loss:
        return gaussian_nll_loss
    is_functional = isinstance(func, FunctionType) and func.__module__ == F.__name__
    return _unwrapped(func) if is_functional and func not in (F.embedding, *_ONLY_CHECK_SIZES) else None


def _into(func: Any, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    result = func(*args, **kwargs)
    if (result.shape, result.dtype) != (out.shape, out.dtype):
        raise Untranslatable("the translator has no rule for an `out=` of another shape or dtype")
    return out.copy_(result)


@cache
def _unwrapped(func: FunctionType) -> FunctionType:
    """A copy that runs its body under a function mode, where the original would hand over the whole call."""
    never = {name: lambda *_: False for name in func.__globals__ if name.startswith("has_torch_function")}
    inner = (
        cell.cell_contents for cell in func.__closure__ or ()
    )  # as in `max_pool2d`, which picks one of two
    cells = tuple(CellType(_unwrapped(each) if isinstance(each, FunctionType) else each) for each in inner)
    copy = FunctionType(func.__code__, func.__globals__ | never, None, func.__defaults__, cells)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def _reads_sizes(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether one of PyTorch's functions in Python may have passed a size on as a plain number."""
    if func is F.embedding:
        return (kwargs.get("padding_idx") or 0) < 0
    names = getattr(getattr(func, "__code__", None), "co_names", ())
    return func not in _ONLY_CHECK_SIZES and not {"size", "shape", "numel"}.isdisjoint(names)
