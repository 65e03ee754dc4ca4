"""Compares a call of a traced op with its code: results, gradients and the inputs afterwards.

The code runs on the CPU, and the op on the device under test. They may differ by what rounding explains.
"""

import math
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import normgen
from normgen.torch.translation.assumptions import INTEGERS, REALS
from normgen.torch.translation.calls import COMPLEX_RULES, DECOMPOSED, RULES
from normgen.torch.translation.operators import Operators
from normgen.torch.translation.structure import as_reals

aten = torch.ops.aten
ALL_RULES = sorted({*RULES, *DECOMPOSED})
DTYPES = (*REALS, *INTEGERS, torch.bool)
SPECIAL = (
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    0.1,
    3.0,
    -3.0,
    6.0,
    20.0,
    -30.0,
    200.0,
    1e-3,
    math.inf,
    -math.inf,
    math.nan,
)
AGREED, REFUSED, UNDEFINED = "agreed", "refused", "undefined"
_MOST_NOISY_RUNS = 64
_TRAPPING = torch.int32, torch.int64
_DIVIDING = ("div", "mean", "native_", "_softmax")  # a kernel's reciprocal may miss even an exact quotient
# Where one of these gives NaN, PyTorch's slope is some finite number, which differs between its own kernels.
_NO_SLOPE_AT_NAN = ("clamp", "hard", "max.default", "min.default", "linalg_vector_norm", "norm", "var", "std")
_NO_SLOPE_AT_NAN += ("cumprod", "prod", "logit", "softshrink")


@contextmanager
def noting_rules():
    """A set that gets the name of each rule that runs."""
    used, decompose = set(), Operators._decompose

    def noting(name, translate):
        return lambda call: used.add(name) or translate(call)

    def decomposing(self, name, func, *arguments):
        used.update(DECOMPOSED & {name, func.__name__})
        return decompose(self, name, func, *arguments)

    rules = {name: rule._replace(translate=noting(name, rule.translate)) for name, rule in RULES.items()}
    complex_rules = {name: noting(name, translate) for name, translate in COMPLEX_RULES.items()}
    with (
        mock.patch.dict(RULES, rules),
        mock.patch.dict(COMPLEX_RULES, complex_rules),
        mock.patch.object(Operators, "_decompose", decomposing),
    ):
        yield used


def traced(code, tensors, device="cpu"):
    """The op, or None if the translator refuses. A slip of the translator's own is no refusal."""
    try:
        return normgen.torch.trace(code, *(copy_of(tensor, device) for tensor in tensors))
    except normgen.Error as error:
        if isinstance(error.__cause__, TypeError | KeyError | AttributeError | ZeroDivisionError):
            raise
        return None


def with_special_values(tensor, generator):
    """About a third of the elements are replaced."""
    if tensor.dtype is torch.bool:
        return tensor
    if tensor.is_floating_point():
        # Half the time all are finite, since one NaN can make every result NaN.
        pool = SPECIAL if torch.rand((), generator=generator) < 0.5 else SPECIAL[:-3]
    else:
        limits = torch.iinfo(tensor.dtype)
        pool = (0, 1, limits.min, limits.max, limits.max - 1, limits.max // 2 + 1)
    chosen = torch.tensor(pool, dtype=tensor.dtype)[
        torch.randint(len(pool), tensor.shape, generator=generator)
    ]
    return torch.where(torch.rand(tensor.shape, generator=generator) < 0.3, chosen, tensor)


def copy_of(tensor, device="cpu"):
    """With the same strides."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in pairs) if tensor.numel() else 0
    memory = tensor.detach().as_strided([span], [1]).to(device, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride()).detach().requires_grad_(tensor.requires_grad)


def outcome(function, tensors, device="cpu", mode=None, differentiates=True):
    """The results and the inputs afterwards, and then the gradients."""
    inputs = [copy_of(tensor, device) for tensor in tensors]
    with mode or nullcontext():
        results = [as_reals(each) for each in tree_leaves(function(*inputs)) if torch.is_tensor(each)]
    values = [as_reals(each.detach()).to("cpu", copy=True) for each in (*results, *inputs)]
    leaves = [new for new, old in zip(inputs, tensors, strict=True) if old.requires_grad and differentiates]
    generator = torch.Generator().manual_seed(1)
    cotangents = [
        (torch.randint(-8, 9, y.shape, generator=generator) / 4).to(y.device, y.dtype) for y in results
    ]
    pairs = [(y, cotangent) for y, cotangent in zip(results, cotangents, strict=True) if y.requires_grad]
    if not (pairs and leaves):
        return values, [torch.zeros_like(as_reals(leaf), device="cpu") for leaf in leaves]
    outputs, cotangents = zip(*pairs, strict=True)
    if mode:
        mode.is_forward = False
    with mode or nullcontext():
        gradients = torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
    return values, [as_reals(gradient.detach()).cpu() for gradient in gradients]


def verdict(op, code, tensors, device="cpu"):
    """AGREED or REFUSED; or UNDEFINED if the code raises, or PyTorch does not say what it gives."""
    text = op.__doc__
    try:
        actual = outcome(partial(op, seed=1) if "seed: int" in text else op, tensors, device)
        normgen.synchronize()
    except normgen.Error:
        actual = None
    differentiates = actual is not None  # at some sizes that the op refuses, PyTorch's backward pass crashes
    guard = _WithoutTraps() if any(map(_has_least_integer, tensors)) else None
    try:
        try:
            expected = outcome(code, tensors, mode=guard, differentiates=differentiates)
        except (RuntimeError, NotImplementedError):  # PyTorch may lack the derivative
            expected = outcome(code, tensors, mode=guard, differentiates=(differentiates := False))
    except Exception:
        return UNDEFINED
    if actual is None:
        return REFUSED
    actual = actual if differentiates else actual[:1]
    ours, theirs = tree_leaves(actual), tree_leaves(expected)
    kinds = [[(of.dtype, of.shape) for of in each] for each in (ours, theirs)]
    assert kinds[0] == kinds[1], f"{kinds}\n{text}"
    spreads = [0.0] * len(ours)
    if not _first_difference(ours, theirs, spreads, len(expected[0])):
        return AGREED
    for seed in range(_MOST_NOISY_RUNS):
        noise = _RoundingNoise(seed)
        try:
            noisy = tree_leaves(outcome(code, tensors, mode=noise, differentiates=differentiates))
        except (RuntimeError, IndexError):  # a rounding has changed a position
            return UNDEFINED
        if seed == 0 and noise.is_undefined:
            return UNDEFINED
        if seed == 0 and noise.gradients_are_undefined:
            ours, theirs, spreads = (each[: len(expected[0])] for each in (ours, theirs, spreads))
        spreads = [_distance(*pair).clamp(min=of) for of, *pair in zip(spreads, noisy, theirs, strict=False)]
        if not (difference := _first_difference(ours, theirs, spreads, len(expected[0]))):
            return AGREED
    raise AssertionError(f"{difference}\n{text}\ninputs: {tensors}")


def _has_least_integer(tensor):
    return tensor.dtype in _TRAPPING and bool((tensor == torch.iinfo(tensor.dtype).min).any())


class _WithoutTraps(TorchDispatchMode):
    """Raises where PyTorch would end the process: at the least integer over -1, rounded towards zero."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("rounding_mode") == "trunc" and (dtype := torch.result_type(*args[:2])) in _TRAPPING:
            dividend, divisor = (torch.as_tensor(each).to(dtype) for each in args[:2])
            if ((dividend == torch.iinfo(dtype).min) & (divisor == -1)).any():
                raise OverflowError("the quotient does not fit")
        return func(*args, **kwargs)


def _distance(first, second):
    is_same = (first == second) | (first.isnan() & second.isnan())
    gap = (first.double() - second.double()).abs().nan_to_num(math.inf, math.inf)
    return torch.where(is_same, 0, gap if first.is_floating_point() else math.inf).double()


def _first_difference(ours, theirs, spreads, values):
    """After the first `values` come the gradients, of which the language keeps more finite than PyTorch."""
    for place, (actual, expected, spread) in enumerate(zip(ours, theirs, spreads, strict=True)):
        bound = 4 * spread
        if expected.is_floating_point() and expected.numel():
            sizes, limits = expected.double().abs().nan_to_num(0, 0), torch.finfo(expected.dtype)
            arithmetic = min(limits.eps, torch.finfo(torch.float32).eps)
            floor = 16 * arithmetic * sizes.max().clamp(min=1 if place >= values else 0)
            bound = bound + 2 * limits.eps * sizes + limits.tiny + floor
        is_wrong = _distance(actual, expected) > bound
        if place >= values:
            is_wrong &= expected.isfinite()
        if is_wrong.any():
            kind = "value" if place < values else "gradient"
            where = is_wrong.nonzero()[:4].tolist()
            return f"{kind} {place} has {actual[is_wrong][:4]} for {expected[is_wrong][:4]} at {where}"
    return None


def _nearly_ties(tensor, is_max, dims=()):
    """Whether a rounding might change which elements share the gradient of an extreme."""
    if not (tensor.is_floating_point() and tensor.numel()):
        return False
    extreme = (tensor.amax if is_max else tensor.amin)(dims, keepdim=True)
    gaps = (tensor - extreme).abs()
    return bool(((gaps > 0) & (gaps < 4 * torch.finfo(tensor.dtype).eps * extreme.abs())).any())


def _written_places(packet, args, kwargs):
    """How often a write at positions hits each element."""
    if packet in (aten.scatter, aten.scatter_) and torch.is_tensor(args[3]) and "reduce" not in kwargs:
        return torch.zeros(args[0].shape).scatter_add(args[1], args[2], torch.ones(args[2].shape))
    if packet in (aten.index_put, aten.index_put_) and not any(args[3:]):
        return aten.index_put(torch.zeros(args[0].shape), args[1], torch.ones(()), True)
    return None


class _RoundingNoise(TorchDispatchMode):
    """Moves each result that an operator has rounded, as another order of its arithmetic might.

    With the seed 0, each is the correctly rounded one, and the mode notes what has no one right answer.
    """

    def __init__(self, seed):
        super().__init__()
        self.is_undefined = self.gradients_are_undefined = False
        self.is_forward = True
        self._seed, self._generator = seed, torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.is_forward:
            self._note_undefined(func, args, kwargs)
        elif func is aten.convolution_backward.default:  # its kernels differ in which zeros they multiply
            self.gradients_are_undefined |= not args[0].isfinite().all()
        elif func in (aten.gt.Scalar, aten.ge.Scalar, aten.lt.Scalar, aten.le.Scalar):  # a bound of `clamp`
            self.gradients_are_undefined |= bool(((args[0] == args[1]) & (args[0].double() != args[1])).any())
        # The op makes the code's own casts, but does not round a gradient on its way back through them.
        is_cast = self.is_forward and func.overloadpacket in (aten._to_copy, aten.copy_)
        is_exact = func.is_view or is_cast or func.overloadpacket is aten.clone
        reals = [of for of in tree_leaves(args) if torch.is_tensor(of) and of.is_floating_point()]
        if not (reals or is_exact) and torch.Tag.pointwise in func.tags and "_." not in func.__name__:
            result = self._noting_large_integers(args, func(*args, **kwargs))
            if result.is_complex() and func.overloadpacket is aten.mul and self._seed:
                self._move_parts(result)
            if not result.is_floating_point() or func.overloadpacket is aten.where:
                return result
            args = reals = tree_map_only(torch.Tensor, lambda of: of.to(result.dtype), args)
        if func.overloadpacket is aten.linspace and (points := func(*args, **kwargs)).numel():
            errors = self._moved(torch.ones(points.shape), torch.finfo(points.dtype).eps) - 1
            return (points + errors * points.abs().max()).to(points.dtype)
        if is_exact or not reals or "empty" in func.__name__ or "like" in func.__name__:
            return self._noting_large_integers(args, func(*args, **kwargs))
        precise, moved = (tree_leaves(self._in_f64(func, args, kwargs, moves)) for moves in (False, True))
        result = func(*args, **kwargs)
        if func is aten.native_batch_norm.default and self._seed and args[5]:
            for running in filter(torch.is_tensor, args[3:5]):  # it has updated these too
                running += self._moved(running.abs() + 1, torch.finfo(args[0].dtype).eps) - running.abs() - 1
        if func.overloadpacket is aten.polar and self._seed:  # the loop below moves only reals
            self._move_parts(result)
        for own, exact, other in zip(tree_leaves(result), precise, moved, strict=True):
            if torch.is_tensor(own) and own.is_floating_point() and own.numel() and own.shape == exact.shape:
                limits = torch.finfo(own.dtype)
                # The op does not round each step, so a step may leave the dtype's range only in the code.
                is_lost = (exact != 0) & (exact.abs() < limits.tiny) | ~own.isfinite() & (
                    _distance(own, exact) > 0
                )
                self.is_undefined |= bool(is_lost.any())
                if self.is_forward and func.__name__.startswith(_NO_SLOPE_AT_NAN):
                    self.gradients_are_undefined |= bool(own.isnan().any())
                if func.overloadpacket is aten.xlogy:  # its slope skips a logarithm that gets no gradient
                    self.gradients_are_undefined |= not own.isfinite().all()
                if func.overloadpacket in (aten.grid_sampler_2d, aten.grid_sampler_3d):
                    # It rounds positions in the grid's dtype, and so may miss an infinite neighbour.
                    self.is_undefined |= bool((own.isfinite() & ~exact.isfinite()).any())
                if func.overloadpacket is aten.soft_margin_loss:  # it overflows on the way
                    self.is_undefined |= bool(own.isinf().any())
                is_rounded = (
                    (own != exact) | (exact * 2**20 % 1 != 0) if own.dtype is torch.float64 else own != exact
                )
                is_rounded |= self._seed > _MOST_NOISY_RUNS // 2 and func.__name__.startswith(_DIVIDING)
                new = self._moved(other, limits.eps) if self._seed else exact
                new = torch.where(is_rounded & new.isfinite() & own.isfinite(), new, own)
                own.copy_(torch.where(new == 0, -new, new) if self._flips_zeros() else new)
        if func.overloadpacket is aten.upsample_bicubic2d and self._seed and result.numel():
            # Its weights cancel, so a small one of a large neighbour is off by a rounding of 1.
            eps = min(torch.finfo(result.dtype).eps, torch.finfo(torch.float32).eps)
            errors = self._moved(torch.ones(result.shape), eps) - 1
            result += errors * args[0].abs().nan_to_num(0, 0).amax((2, 3), keepdim=True)
        return self._noting_large_integers(args, result)

    def _move_parts(self, result):
        """Of complex numbers."""
        parts = torch.view_as_real(result)
        parts.copy_(self._moved(parts.double(), torch.finfo(parts.dtype).eps))

    def _noting_large_integers(self, args, result):
        """f32 rounds them, and the reference evaluator does not."""
        if torch.is_tensor(result) and result.is_floating_point():
            integers = (of for of in tree_leaves(args) if torch.is_tensor(of) and of.dtype in INTEGERS)
            self.is_undefined |= any((of.double().abs() > 2**24).any() for of in integers)
        return result

    def _in_f64(self, func, args, kwargs, moves):
        def wide(tensor):
            if not tensor.is_floating_point():
                return tensor.clone()
            exact = tensor.to(torch.float64, copy=True)
            return self._moved(exact, torch.finfo(tensor.dtype).eps) if moves else exact

        args, kwargs = tree_map_only(torch.Tensor, wide, (args, kwargs))
        args, kwargs = tree_map_only(
            torch.dtype, lambda of: torch.float64 if of in REALS else of, (args, kwargs)
        )
        return func(*args, **kwargs)

    def _flips_zeros(self):
        """The sign of a zero depends on the algorithm too."""
        return self._seed and torch.rand((), generator=self._generator) < 0.3

    def _moved(self, exact, eps):
        return exact * (1 + eps * torch.randint(-2, 3, exact.shape, generator=self._generator).double())

    def _note_undefined(self, func, args, kwargs):
        packet, tensors = func.overloadpacket, [of for of in tree_leaves(args) if torch.is_tensor(of)]
        if packet in (aten._to_copy, aten.copy_, aten.sum, aten.cumsum, aten.fill_, aten.masked_fill):
            dtype = kwargs.get("dtype") or args[0].dtype
            if tensors[-1].is_floating_point() and dtype in INTEGERS:  # C++ leaves these casts open
                self.is_undefined |= not (tensors[-1].double().abs() < 2**31).all()
        if any(word in func.__name__ for word in ("_norm", "var", "std")):  # NaN or inf, by the algorithm
            self.is_undefined |= any(of.isinf().any() for of in tensors)
        # PyTorch's kernels differ in which zeros they multiply by these.
        factors = tensors if any(of.is_complex() for of in tensors) else ()
        factors = args[1:2] if packet is aten.convolution else factors
        factors = args[:1] if "linear" in func.__name__ and "upsample" in func.__name__ else factors
        self.is_undefined |= not all(of.isfinite().all() for of in factors)
        if func in (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default):
            self.gradients_are_undefined |= _nearly_ties(args[0], "max" in func.__name__, *args[1:2])
        if packet in (aten.searchsorted, aten.bucketize):  # its boundaries must rise
            bounds = args[packet is aten.bucketize]
            self.is_undefined |= not (bounds[..., 1:] >= bounds[..., :-1]).all()
        if packet is aten.atan2:  # infinitely far away, one of its two slopes is NaN
            self.gradients_are_undefined |= any(of.isinf().any() for of in tensors)
        if packet is aten.hardsigmoid and args[0].dtype is torch.float64:  # its slope is an f32 constant
            self.gradients_are_undefined = True
        if (places := _written_places(packet, args, kwargs)) is not None:
            # Of several values for one place PyTorch may keep any, and it gives a gradient to all.
            self.gradients_are_undefined |= bool((places > 1).any())
        if packet is aten.topk:  # and PyTorch the order of equal values
            ordered = (
                args[0].sort(args[2] if len(args) > 2 else -1)[0].movedim(args[2] if len(args) > 2 else -1, 0)
            )
            self.gradients_are_undefined |= bool((_distance(ordered[1:], ordered[:-1]) == 0).any())
