"""The steps of random PyTorch programs. Between them they use every rule of the translator."""

import math
import operator

import numpy as np
import torch
import torch.nn.functional as F

from normgen.torch.translation.assumptions import INTEGERS, REALS

aten = torch.ops.aten


class Settings:
    """What a step draws once, and the further inputs that it takes.

    `take(make)` gives the next input of the program. `make` takes a maker of tensors, and runs only while the
    inputs are being made, so traced code reads no size for it.
    """

    def __init__(self, chance, rank):
        self.a, self.b = (chance.randrange(-rank, rank) for _ in "ab")
        self.k, self.flag = chance.choice((2, 2, 3, 4)), chance.random() < 0.5
        self.c, self.n = (
            chance.choice((0.5, -2.0, 0.1, 3, 1.0, 0)),
            chance.choice((1, 3, -1, -7, 100, 255, 70000)),
        )
        self.real, self.integer = chance.choice(REALS[:3]), chance.choice(INTEGERS)
        self.earlier = self.take = None

    def like(self, v, kind=None):
        return self.take(lambda new: new(v.shape, kind or v.dtype))

    def along(self, v, dim, kind=None):
        return self.take(lambda new: new([v.shape[dim]], kind or v.dtype))

    def other(self, v):
        """An operand for `v`: of its shape, of its last dimension, with none, or an earlier value."""
        if self.k == 4:
            return self.earlier
        return self.take(
            lambda new: new(v.shape[-1:] if self.flag else v.shape if self.k == 2 else [], v.dtype)
        )

    def state(self, v, dim=None, kind=None):
        """An input that needs no gradient."""
        return self.take(
            lambda new: new(v.shape if dim is None else [v.shape[dim]], kind or v.dtype).detach()
        )

    def ids(self, v, dim, negative=False):
        return self.take(lambda new: new.positions([5], v.shape[dim], negative))

    def index(self, v, dim, limit=None):
        """For `gather` and `scatter_add`; it may be narrower than `v`."""

        def make(new):
            shape = [1 if self.flag and at == self.b % v.dim() else size for at, size in enumerate(v.shape)]
            return new.positions(shape, (v if limit is None else limit).shape[dim])

        return self.take(make)

    def slots(self, v, dim):
        """A different position in `wider(v, dim)` for each of `v`."""
        return self.take(lambda new: new.distinct(v.shape[dim], v.shape[dim] + 3))

    def wider(self, v, dim):
        def make(new):
            return new(
                [size + 3 * (at == dim % v.dim()) for at, size in enumerate(v.shape)], v.dtype
            ).detach()

        return self.take(make)


def cut(v, dim, *bounds):
    return v[(slice(None),) * (dim % v.dim()) + (slice(*bounds),)]


def written(view, source):
    """A write through what may or may not be an alias, and then a read of the source."""
    view *= 2
    return source + 1


def rewritten(v, s):
    cache, new = s.wider(v, 0), s.wider(v, 0)
    cache.copy_(new)
    cache[s.slots(v, 0) - cache.shape[0] * int(s.flag)] = v.detach()
    return v


def stored(v, s):
    s.wider(v, s.a).index_copy_(s.a, s.slots(v, s.a), v.detach())
    return v


def put(v, s):
    s.wider(v, 0)[s.slots(v, 0)] = v.detach()
    return v


def segments(v, s):
    base = s.wider(v, s.a)
    return base.index_add(
        s.a, s.take(lambda new: new.positions([v.shape[s.a]], base.shape[s.a])), v, alpha=s.k
    )


def scattered(v, s):
    base = s.wider(v, s.b) if s.k == 3 else torch.zeros_like(v)
    return base.scatter_add(s.a, s.index(v, s.a, base), v)


def without_gradient(v, s):
    with torch.no_grad():
        scale = v.abs().amax(s.a, keepdim=True)
    return v * scale


def running(norm, v, s, **keywords):
    mean, variance = s.state(v, 1), s.state(v, 1)
    variance.abs_()
    return norm(v, mean, variance, s.along(v, 1), s.along(v, 1), **keywords)


def image(v, rank):
    """With a batch, channels, and this many other dimensions."""
    return v[(None,) * (rank + 2 - v.dim())] if v.dim() <= rank + 2 else v.flatten(0, v.dim() - rank - 2)


def in_ranks(step, ranks=(1, 2, 3)):
    return [lambda v, s, rank=rank: step(image(v, rank), s, rank) for rank in ranks]


def max_pooled(v, s, rank):
    pool, settings = getattr(F, f"max_pool{rank}d"), (s.k, 1 + s.a % 3, s.b % 2, 1 + (s.n == 3))
    return pool(v, *settings, ceil_mode=s.flag) + pool(v, *settings, ceil_mode=s.flag, return_indices=True)[1]


def average_pooled(v, s, rank):
    kernel = [min(s.k, 2 if rank < 3 else 1)] * (rank - 1) + [s.k]
    return getattr(F, f"avg_pool{rank}d")(
        v, kernel, 1 + s.a % 3, [0] * (rank - 1) + [s.b % 2], s.flag, s.n > 1
    )


def convolved(v, s, rank):
    weight = s.take(lambda new: new([v.shape[1] * (1 + s.flag), 1, *[2] * (rank - 1), s.k], v.dtype))
    padding = "same" if s.n == 1 else 1 + s.b % 2
    return getattr(F, f"conv{rank}d")(v, weight, s.along(weight, 0), 1 + (s.n == 3), padding, 1, v.shape[1])


def spread_out(v, s, rank):
    weight = s.take(lambda new: new([v.shape[1], 1 + s.flag, *[2] * (rank - 1), s.k], v.dtype))
    stride = 1 + s.a % 2
    return getattr(F, f"conv_transpose{rank}d")(v, weight, None, stride, s.b % 2, stride - 1, v.shape[1])


def resized(*modes):
    def step(v, s, rank):
        mode = modes[(rank - 1) % len(modes)]
        corners = {} if "nearest" in mode else {"align_corners": s.flag}
        how = {"size": s.k + 3} if s.n > 3 else {"scale_factor": s.k if s.n > 0 else 1.5}
        return F.interpolate(v, mode=mode, **how, **corners)

    return step


def sampled(v, s, rank):
    grid = s.take(lambda new: new([v.shape[0], *[3] * rank, rank], v.dtype))
    mode, padding = ("bilinear", "nearest", "bicubic")[s.a % 3], ("zeros", "border", "reflection")[s.b % 3]
    return F.grid_sample(v, grid.nan_to_num(0, 9, -9), mode, padding, s.flag)  # or PyTorch may crash


def reduction_of(s):
    return ("none", "mean", "sum")[s.k - 2]


def loss(function, first=lambda v: v, second=lambda v: v):
    return lambda v, s: function(first(v), second(s.state(v)), reduction=reduction_of(s)) + v.sum(0, True)


def classified(function, **keywords):
    def step(v, s):
        labels = s.take(lambda new: new.positions([v.shape[0], *v.shape[2:]], v.shape[1]))
        weight = s.state(v, 1).abs() if s.flag else None
        return function(v, labels, weight=weight, reduction=reduction_of(s), **keywords).unsqueeze(0)

    return step


def filled_in(v, s):
    """Writes into slices of a new tensor."""
    out = (torch.empty_like(v), v.new_empty(v.shape), torch.empty(v.shape, device=v.device))[s.k - 2]
    cut(out, s.a, 0, None, 2).copy_(cut(v, s.a, 0, None, 2) * 2)
    out[(slice(None),) * (s.a % v.dim()) + (slice(1, None, 2),)] = s.c
    return out


def patched(v, s):
    out = v.clone()
    earlier = out.transpose(s.a, s.b)
    cut(out, s.a, 1, s.k + 1).mul_(3)
    out[..., -1] += v[..., 0]
    out[0, s.k - 2 :] = s.c
    return out + earlier.transpose(s.a, s.b)


def set_at(v, s):
    out = v.clone()
    out[v > 0] = s.c
    out[s.ids(v, 0, negative=True)] = s.k
    return out


def rotated(v, s):
    pairs = torch.view_as_complex(torch.stack([v, s.like(v)], -1))
    turned = pairs * torch.polar(s.like(v).abs(), s.like(v)) + torch.complex(v, v).conj().resolve_conj()
    return torch.view_as_real(turned.transpose(s.a, s.b)).flatten(-2) if s.flag else turned.real - turned.imag


def drawn(v, s):
    """Nothing that it gives depends on the numbers."""
    new = torch.ones_like(v)
    draws = [torch.rand_like(v), torch.randn_like(v), new.clone().uniform_(), new.clone().normal_()]
    draws += [torch.rand(v.shape, device=v.device), torch.randn(v.shape, device=v.device)]
    return v * (sum(draws) + new.clone().exponential_() < 99) * torch.bernoulli(new)


def reduced_into(v, s):
    function = ("sum", "mean", "amax", "amin", "prod")[s.n % 5]
    return s.like(v).round().scatter_reduce(s.a, s.index(v, s.a), v.round(), function, include_self=s.flag)


def unary(function):
    return lambda v, s: function(v)


def binary(function):
    return lambda v, s: function(v, s.other(v))


def with_number(function):
    return lambda v, s: function(v, s.c if v.is_floating_point() or s.k == 3 else s.n)


def in_place(name):
    return lambda v, s: getattr(v.clone(), name)(s.other(v))


def reduction(function):
    return lambda v, s: function(v, s.a if s.k < 4 else (s.a, s.b), keepdim=s.flag)


def functions(names):
    return [getattr(torch, name, None) or getattr(F, name) for name in names.split()]


ARITHMETIC = functions("add sub rsub mul subtract multiply div divide true_divide lt le gt ge eq ne")
ON_INTEGERS = [
    *functions("floor_divide remainder bitwise_and bitwise_or bitwise_xor"),
    *(operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift),
]
# Each takes a tensor and its settings.
STEPS = [
    *map(
        unary, functions("abs absolute neg negative positive square sign floor ceil round trunc reciprocal")
    ),
    *map(unary, functions("sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tanh erf erfc sigmoid")),
    *map(
        unary, functions("relu relu6 silu gelu mish elu selu celu hardswish hardsigmoid hardtanh leaky_relu")
    ),
    *map(unary, functions("softplus logsigmoid isnan isinf isfinite logical_not bitwise_not clone detach")),
    *map(binary, [*ARITHMETIC, *ON_INTEGERS]),
    *map(binary, functions("maximum minimum max min logical_and logical_or logical_xor clamp_min clamp_max")),
    *map(with_number, [*ARITHMETIC, *ON_INTEGERS, *functions("clamp_min clamp_max")]),
    *map(in_place, ("add_", "mul_", "copy_", "gt_", "logical_and_", "clamp_min_")),
    *map(in_place, ("__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__")),
    lambda v, s: v**s.k + v.abs() ** s.c,
    lambda v, s: v**s.k,
    lambda v, s: s.k**v + (s.c - v),
    lambda v, s: v.abs().pow(s.other(v)),
    lambda v, s: v.clamp(-1, s.k) + v.clip(min=0),
    lambda v, s: v.clamp(s.like(v), s.other(v)),
    lambda v, s: torch.addcmul(v, s.like(v), s.other(v), value=s.k),
    lambda v, s: torch.addcdiv(v, s.like(v), s.other(v), value=s.c),
    lambda v, s: torch.lerp(v, s.like(v), s.like(v) if s.flag else s.c),
    lambda v, s: torch.where(s.like(v, torch.bool), v, s.other(v) if s.flag else s.c),
    lambda v, s: v.masked_fill(v > 0, s.c if s.flag else v.amin()),
    lambda v, s: F.threshold(v, 0.5, s.c) + F.softplus(v, s.k, 5) + F.gelu(v, approximate="tanh"),
    lambda v, s: F.prelu(v, s.along(v, 1)),
    lambda v, s: F.glu(v, s.a),
    lambda v, s: F.dropout(v, 0.5, training=False),
    # Dtypes.
    lambda v, s: v.to(s.real),
    lambda v, s: v.to(s.integer),
    lambda v, s: (v * 50).to(s.integer) * s.like(v, s.integer),
    lambda v, s: v.bool(),
    lambda v, s: (v.float() * 300).pow(2),
    lambda v, s: v.half().to(v.dtype),
    lambda v, s: v.type_as(s.earlier),
    lambda v, s: v.to(s.along(v, 0, s.real)),
    lambda v, s: aten._to_copy(v, dtype=s.real),
    lambda v, s: v.to(torch.promote_types(v.dtype, s.real)) + v.to(torch.result_type(v, s.c)),
    lambda v, s: v / torch.finfo(v.dtype).eps ** 0.25,
    lambda v, s: v * (2 if v.dtype == s.real else 3) + v.element_size(),
    lambda v, s: v * (2 if v.requires_grad else 3) if v is s.earlier and s.k == 4 else v,
    # Aliases.
    lambda v, s: written((own := s.state(v)).float(), own) + v,
    lambda v, s: written((own := v + 1).to(s.real), own),
    lambda v, s: written((own := s.state(v)).contiguous(), own) + v,
    lambda v, s: written((own := v + 1).transpose(s.a, s.b).reshape(-1), own),
    lambda v, s: s.state(v).mul_(2).add_(v.detach()) + v,
    lambda v, s: v * (2 if v.is_contiguous() else 3),
    lambda v, s: aten.lift_fresh(aten.alias(v) * 2).transpose(s.a, s.b).contiguous(),
    lambda v, s: v + s.state(v, -1).mul_(0.5).add_(v.detach().sum(tuple(range(v.dim() - 1)))),
    without_gradient,
    # Constants and sizes.
    lambda v, s: v * torch.tensor(2.5) + torch.scalar_tensor(s.c),
    lambda v, s: v + torch.full_like(v, s.c) * torch.ones_like(v) + torch.zeros_like(v),
    lambda v, s: v + v.new_full([1], s.c) * v.new_ones(v.shape[-1]) + v.new_zeros(v.shape),
    lambda v, s: (
        v + torch.full(v.shape, s.c, device=v.device) * torch.ones([], dtype=s.real) + torch.zeros(())
    ),
    lambda v, s: v + v.clone().zero_() + v.clone().fill_(s.c if s.flag else v.sum()),
    lambda v, s: v * torch.arange(v.shape[-1], device=v.device, dtype=s.integer if s.flag else None),
    lambda v, s: v / math.sqrt(v.shape[s.a]) + v.numel() / v.size(s.b),
    lambda v, s: v / np.sqrt(v.size(s.a)) + (np.log(v.size(s.b)) if s.flag else v.shape[s.b] ** 2),
    lambda v, s: v * (2 if isinstance(v.size(s.a), int) else 3),
    lambda v, s: (
        v if v.shape[s.a] == 0 else v - v.mean(s.a, keepdim=True).expand_as(v).sum(s.b, keepdim=True)
    ),
    # Statistics.
    *map(reduction, functions("sum mean amax amin logsumexp any all var std")),
    lambda v, s: v.sum(s.a, dtype=s.real if s.flag else s.integer),
    lambda v, s: sum(torch.var_mean(v, s.a, correction=s.k - 2)) + sum(torch.std_mean(v, s.a)),
    lambda v, s: torch.linalg.vector_norm(v, (1, 2, 3, math.inf)[s.k - 2 + s.flag], s.a),
    lambda v, s: aten.norm(v, 2, [s.a]) + torch.linalg.norm(v, dim=s.a) + aten.frobenius_norm(v, [s.a]),
    lambda v, s: F.normalize(v, dim=s.a),
    lambda v, s: F.cosine_similarity(v, s.other(v), s.a),
    lambda v, s: v.softmax(s.a) + aten._softmax(v, s.b, False),
    lambda v, s: v.log_softmax(s.a, dtype=s.real if s.flag else None) + aten._log_softmax(v, s.b, False),
    lambda v, s: v.cumsum(s.a, dtype=s.integer if s.k == 4 else None),
    lambda v, s: v.argmax(s.a, s.flag) - v.argmin(s.a, s.flag),
    lambda v, s: v.max(s.a)[s.flag] + v.min(s.a)[s.flag],
    lambda v, s: v - v.max() + v.min(),
    lambda v, s: v.topk(s.k - 1, s.a, largest=s.flag).values,
    lambda v, s: F.layer_norm(v, v.shape[s.a :]),
    lambda v, s: F.layer_norm(v, v.shape[-1:], s.along(v, -1), s.along(v, -1)),
    lambda v, s: F.rms_norm(v, [v.size(-1)], s.along(v, -1), 1e-3 if s.flag else None),
    lambda v, s: F.group_norm(v, s.k - 1, s.along(v, 1)),
    lambda v, s: running(F.batch_norm, v, s, training=s.flag),
    lambda v, s: running(F.instance_norm, v, s, use_input_stats=s.flag),
    lambda v, s: F.local_response_norm(v, s.k, 0.5),
    # Movement.
    lambda v, s: v.transpose(s.a, s.b),
    lambda v, s: v.swapaxes(s.a, s.b).swapdims(0, -1),
    lambda v, s: v.movedim(s.a, s.b).moveaxis(0, -1),
    lambda v, s: v.permute(*range(1, v.dim()), 0).mT,
    lambda v, s: v.flatten(1).t() * v.flatten(1).T,
    lambda v, s: v.flatten(*sorted((s.a % v.dim(), s.b % v.dim()))),
    lambda v, s: v.unflatten(s.a, (s.k, -1) if s.flag else (-1, s.k)),
    lambda v, s: v.reshape(-1, s.k),
    lambda v, s: v.reshape(v.shape[s.a], -1),
    lambda v, s: v.reshape(*v.shape[: s.a], v.shape[s.a] // s.k, s.k, -1),
    lambda v, s: v.reshape([int(size) for size in v.shape]),
    lambda v, s: aten._unsafe_view(v.contiguous(), [-1]).view(v.shape[0], -1).view_as(v).reshape_as(v),
    lambda v, s: v.unsqueeze(s.a).repeat_interleave(s.k, s.b),
    lambda v, s: v.unsqueeze(s.a).squeeze(s.b),
    lambda v, s: v.squeeze() if s.flag else v.squeeze(s.a),
    lambda v, s: v.repeat(*[1] * (v.dim() - 1), s.k),
    lambda v, s: v[None].expand(s.k, *[-1] * v.dim()),
    lambda v, s: v.sum(s.a, keepdim=True).broadcast_to(v.shape),
    lambda v, s: v.chunk(s.k, s.a)[-1],
    lambda v, s: v.split(s.k, s.a)[0],
    lambda v, s: v.split([1, v.shape[s.a] - 1], s.a)[s.flag],
    lambda v, s: sum(v.unbind(s.a)),
    lambda v, s: cut(v, s.a, s.k),
    lambda v, s: cut(v, s.a, -s.k, None),
    lambda v, s: cut(v, s.a, 1, None, s.k),
    lambda v, s: cut(v, s.a, 0, 2 * s.k, 2) * cut(v, s.a, 1, 2 * s.k, 2),
    lambda v, s: cut(v, s.a, v.shape[s.b] - s.k, v.shape[s.b]),
    lambda v, s: v.narrow(s.a, v.shape[s.a] // s.k, v.shape[s.a] // s.k),
    lambda v, s: v.select(s.a, s.k - 3),
    lambda v, s: torch.cat(v.chunk(s.k, s.a)[::-1], s.a),
    lambda v, s: torch.concat([v, s.wider(v, s.a)], s.a),
    lambda v, s: torch.concatenate([v, s.like(v, s.real)], s.a),
    lambda v, s: torch.stack([v, s.like(v), v > 0], s.a),
    lambda v, s: v.roll(s.k, s.a).flip(s.b),
    # Positions.
    lambda v, s: v.index_select(s.a, s.ids(v, s.a)),
    lambda v, s: v[(slice(None),) * (s.a % v.dim()) + (s.ids(v, s.a, negative=True),)],
    lambda v, s: F.embedding(s.ids(v, 0), v.flatten(1), padding_idx=-1 if s.flag else None),
    lambda v, s: v.gather(s.a, s.index(v, s.a)),
    lambda v, s: v.gather(s.a, (v > 0).sum(s.a, keepdim=True).clamp(max=1)),
    lambda v, s: v.take_along_dim(s.index(v, s.a), s.a),
    lambda v, s: v[s.ids(v, 0), ..., s.ids(v, -1, negative=True)],
    lambda v, s: v.scatter(s.a, s.index(v, s.a), s.c if s.flag else s.like(v)),
    lambda v, s: v.index_fill(s.a, s.ids(v, s.a), s.c),
    lambda v, s: v.index_put([s.ids(v, 0)], v.sum(0), accumulate=s.flag),
    lambda v, s: s.wider(v, s.a).index_reduce(s.a, s.slots(v, s.a), v, ("mean", "amax")[s.flag]),
    lambda v, s: F.one_hot(v.argmax(s.a), v.shape[s.a]),
    lambda v, s: v.argmax(s.a).flatten().bincount(minlength=v.shape[s.a] + 1),
    lambda v, s: torch.bucketize(
        v.contiguous(), torch.arange(-1, s.k, dtype=v.dtype, device=v.device), right=s.flag
    ),
    lambda v, s: torch.searchsorted(v.detach().sort().values.contiguous(), s.state(v).contiguous()),
    lambda v, s: v.flatten(0, 1).clone().view(*s.like(v).shape[:2], -1),
    lambda v, s: torch.histc(v.detach().round(), 4, -2, 2),
    *(segments, scattered, stored, put, rewritten, filled_in, patched, set_at, reduced_into),
    # Two dimensions of one tensor against each other, and shapes that cut across others.
    lambda v, s: v[..., None] - v[..., None, :],
    lambda v, s: (corner := v[..., : s.k, : s.k]) * corner.mT,
    lambda v, s: v.transpose(s.a, s.b).reshape(v.shape) + v,
    lambda v, s: (
        sum(torch.broadcast_tensors(v, s.other(v))) + torch.meshgrid(v.flatten(1)[0], indexing="ij")[0][0]
    ),
    lambda v, s: v.tril(s.k - 3) - v.triu(s.k - 2) + torch.eye(*v.shape[-2:], device=v.device),
    lambda v, s: v * torch.linspace(-1, s.k, v.shape[-1], device=v.device),
    lambda v, s: v[..., None] * torch.tensor([1, s.k, -2], device=v.device),
    # Joins and padding.
    lambda v, s: torch.cat([cut(v, s.a, s.k, None), s.wider(v, s.a), cut(v, s.a, s.k)], s.a),
    lambda v, s: (
        torch.hstack([v, v]) if s.flag else torch.vstack(torch.atleast_2d(v, v.tile(2, *[1] * (v.dim() - 1))))
    ),
    lambda v, s: v.diff(1 + s.flag, s.a),
    lambda v, s: F.pad(v, (s.k, s.k - 3, 0, s.flag + 0), value=s.c),
    lambda v, s: aten.constant_pad_nd(v, [0, -v.shape[-1] % s.k]),
    lambda v, s: F.pad(image(v, 2), (1, s.k - 1, 0, 1), ("reflect", "replicate", "circular")[s.a % 3]),
    lambda v, s: F.pixel_shuffle(F.channel_shuffle(F.pixel_unshuffle(image(v, 2), 2), 2), 2),
    # Windows.
    *(*in_ranks(max_pooled), *in_ranks(average_pooled), *in_ranks(convolved), *in_ranks(sampled, (2, 3))),
    *in_ranks(lambda v, s, rank: getattr(F, f"adaptive_avg_pool{rank}d")(v, s.k - 1)),
    *in_ranks(lambda v, s, rank: getattr(F, f"adaptive_max_pool{rank}d")(v, s.k - 1)),
    *(*in_ranks(resized("nearest")), *in_ranks(resized("nearest-exact"))),
    *(*in_ranks(resized("linear", "bilinear", "trilinear")), *in_ranks(resized("bicubic"), (2,))),
    lambda v, s: v.unfold(s.a, s.k, 1 + s.flag),
    lambda v, s: F.unfold(image(v, 2), 2, 1 + s.flag, 1, s.k - 1),
    # Products.
    lambda v, s: v @ v.mT if s.flag else F.linear(v, s.like(v).flatten(0, -2)),
    lambda v, s: (rows := v.flatten(0, -2)).mv(rows[0]) * rows[0].dot(rows[-1]) + rows.mm(rows.T),
    lambda v, s: (
        (batch := image(v, 1)).bmm(batch.mT) + F.linear(batch, batch[0], batch[0, :, 0]) + batch @ batch.mT
    ),
    lambda v, s: torch.einsum("...ij,...j->...i" if s.flag else "...ij,...k", v, s.like(v)[..., 0, :]),
    lambda v, s: torch.outer(s.along(v, 0), v.flatten(1)[0]),
    # Losses.
    *map(loss, functions("mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss")),
    *map(loss, [F.binary_cross_entropy_with_logits, F.poisson_nll_loss, F.multilabel_soft_margin_loss]),
    loss(F.binary_cross_entropy, torch.sigmoid, torch.sigmoid),
    loss(F.kl_div, second=torch.relu),
    loss(F.hinge_embedding_loss, second=torch.sign),
    lambda v, s: F.margin_ranking_loss(v, s.like(v), s.state(v).sign(), 0.5, reduction="none"),
    lambda v, s: F.gaussian_nll_loss(v, s.like(v), s.like(v).abs(), s.flag, 0.1, "none"),
    lambda v, s: F.cosine_embedding_loss(v, s.like(v), s.state(v, 0).sign(), reduction="none"),
    lambda v, s: F.triplet_margin_loss(v, s.like(v), s.like(v), swap=s.flag, reduction="none"),
    lambda v, s: F.cross_entropy(v, s.like(v).softmax(1), reduction="none", label_smoothing=0.1 * s.flag),
    lambda v, s: F.multilabel_margin_loss(v, s.index(v, 1) - 1, reduction="none"),
    classified(F.cross_entropy, ignore_index=1),
    classified(F.cross_entropy, ignore_index=0, label_smoothing=0.2),
    classified(F.nll_loss, ignore_index=1),
    classified(F.multi_margin_loss),
    # More functions.
    *map(unary, functions("tan atan sinh cosh asinh atanh asin acos rad2deg deg2rad logit nan_to_num")),
    *map(unary, functions("softshrink hardshrink atleast_1d frac")),
    *map(binary, functions("atan2 xlogy logaddexp fmod")),
    lambda v, s: v.div(s.n, rounding_mode="floor" if s.flag else "trunc"),
    lambda v, s: v.prod(s.a, s.flag),
    lambda v, s: v.cumprod(s.a),
    lambda v, s: v.cummax(s.a)[s.flag] + v.cummin(s.b)[s.flag],
    lambda v, s: F.dropout2d(image(v, 2), 1.0, s.flag),
    lambda v, s: v.sort(dim=s.a, descending=s.flag, stable=True)[0] + v.argsort(dim=s.b, stable=True),
    lambda v, s: (v * 5).div(s.k, rounding_mode="floor" if s.flag else "trunc") + v % 2 + v.detach() // 3,
    lambda v, s: v.copysign(s.other(v).nan_to_num()),
    lambda v, s: torch.tensor_split(v, s.k if s.flag else [1, s.k], s.a)[1],
    lambda v, s: v.masked_scatter(s.like(v[..., :1] if s.flag else v, torch.bool), s.like(v)),
    lambda v, s: v.diagonal(0, s.a, s.b) if s.flag else v.diagonal(0, 0, 1).flatten().diag(),
    lambda v, s: (
        torch.cross(v[..., :3], s.like(v)[..., :3], -1) + torch.linalg.cross(v[..., -3:], v[..., :3])
    ),
    lambda v, s: (v + 1).unsqueeze_(s.a).transpose_(s.a, s.b),
    lambda v, s: (
        (rows := image(v, 1)).sum(2, True).baddbmm(rows, rows.mT, beta=s.c)
        + rows[0, :, 0].addmm(rows[0], rows[0].T)
    ),
    *in_ranks(spread_out),
    *(rotated, drawn),
]
