"""Checks the dtypes and shapes of a call, and works out what it runs on. Needs views, not arrays."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Literal

from normgen.binding.orders import declared_strides
from normgen.binding.packing import HOW_TO_PACK, check_even, with_pairs_apart
from normgen.binding.programs import Programs, Recipe
from normgen.binding.shapes import (
    axis_strides,
    bind_axes,
    dimension_strides,
    dimensions,
    shape_as_given,
)
from normgen.binding.view import View
from normgen.diagnostics import listing
from normgen.errors import CallError
from normgen.frontend.limits import MAX_WINDOW_BITS
from normgen.ir.dtypes import FLOATS, DType
from normgen.ir.nodes import Node
from normgen.ir.op import Input, Op, Output, Shape, is_group, shape_axes
from normgen.ir.program import Program, Role, Tensor
from normgen.ir.ranking import MOST_PLACES
from normgen.ir.sizes import Extents
from normgen.passes.specialize import Variant, variant
from normgen.passes.state import reduced_axes
from normgen.schedule.geometry import VECTOR_BYTES, Geometry
from normgen.schedule.loop_ir.tiling import round_up

Storage = Callable[[DType], DType]  # see `ArrayLibrary.storage`
BUNDLE = Role.SAVED.of("")  # one array for all statistics, since each array costs the host microseconds


@dataclass(frozen=True, eq=False)
class Job:
    """One program on one geometry."""

    recipe: Recipe
    program: Program
    deterministic: bool
    extents: Extents
    # By tensor: those of the program, and every other one that the call or its forward pass has.
    shapes: dict[str, Shape]
    views: dict[str, View]
    bundle: dict[str, int] = field(default_factory=dict)  # where tensors start in BUNDLE, in bytes

    @cached_property
    def geometry(self) -> Geometry:
        tensors = self.program.tensors
        extents = {axis: self.extents[axis] for axis in self.program.axes}
        strides = {name: self.strides_by_axis(name) for name in tensors}
        geometry = Geometry(extents, strides, {name: self.views[name].alignment for name in tensors})
        packed = {name: self.shapes[name] for name in tensors if self.views[name].dtype.is_packed}
        return with_pairs_apart(self.program.name, geometry, packed)

    @property
    def unchanged_states(self) -> list[Tensor]:
        """The new states that would come from a reduction over no elements, and so are not written."""
        return [
            state
            for state in self.program.stored(Role.STATE)
            if any(0 in self.extents[axis] for axis in reduced_axes(self.program.stores[state.name]))
        ]

    def strides_by_axis(self, name: str) -> Extents:
        return axis_strides(self.shapes[name], self.views[name], self.extents)

    def bundled(self) -> "Job":
        """Of a forward job."""
        saved = [tensor for tensor in self.program.stored(Role.SAVED) if tensor.dtype is self.program.real]
        starts, end = {}, 0
        if len(saved) < 2:
            return self
        for tensor in saved:
            starts[tensor.name] = end
            end += round_up(self.views[tensor.name].bytes, VECTOR_BYTES)
        whole = View.dense(self.program.real, [end // self.program.real.size])
        return replace(self, views=self.views | {BUNDLE: whole}, bundle=starts)

    def holders(self, tensors: Iterable[str]) -> list[str]:
        """The names of the arrays that hold these tensors."""
        return list(dict.fromkeys(BUNDLE if name in self.bundle else name for name in tensors))

    def gradient_of(self, name: str) -> str:
        """The tensor of a backward job that holds an input's gradient."""
        return Role.GRADIENT.of(self.recipe.unstored.get(name, name))


def forward_job(
    programs: Programs,
    inputs: Mapping[str, View],
    sizes: Mapping[str, int],
    *,
    wrt: Collection[str] | Literal["default"] | None = None,
    outs: Mapping[str, View] | None = None,
    out_dtype: DType | None = None,
    deterministic: bool = False,
    saves_all: bool = False,
    storage: Storage = lambda dtype: dtype,
    may_recompute: Callable[[Recipe, Extents], bool] = lambda recipe, extents: True,
) -> Job:
    """A plain call if `wrt` is None, or else the forward pass of `vjp`.

    `inputs` lacks those that are left out, and `sizes` are the parameters that name an axis.
    """
    op, outs = programs.op, outs or {}
    views = {i.name: _check_input(op, i, inputs[i.name], storage) for i in op.inputs if i.name in inputs}
    shapes = {i.name: shape_as_given(op, i, views[i.name]) for i in op.inputs if i.name in views}
    for name in (name for name, view in views.items() if view.dtype.is_packed):
        check_even(op.name, name, views[name].in_elements.shape)
    extents = bind_axes(op, views, sizes)

    chosen = {output.name: outs[output.name].dtype for output in op.outputs if output.name in outs}
    if out_dtype is not None:
        chosen = {output.name: out_dtype for output in op.outputs}
    dtypes = {
        declared.name: views[declared.name].dtype if declared.name in views else None
        for declared in op.inputs
    }
    typed = variant(
        op, dtypes, {o.name: chosen[o.name] for o in op.outputs if o.dtype is None and o.name in chosen}
    )
    recipe = Recipe(typed, None if wrt is None else _check_wrt(programs, typed, wrt))
    program = programs[recipe]
    for axis in program.axes:
        if axis not in extents:
            missing = op.sizes.sources(axis) - extents.keys()
            holders = " or ".join(
                f"`{i.name}`" for i in op.inputs if not missing.isdisjoint(shape_axes(i.shape))
            )
            raise CallError(f"{op.name}: nothing gives the size of `{axis}`; pass {holders}")
    _check_places(op.name, program, extents)
    if declared_axes := {each.name for each in op.parameters if each.declares_axis}.union(op.sizes.derived):
        _check_windows(op.name, program, extents, declared_axes)
    lean = recipe if wrt is None or saves_all else programs.leaner(recipe, extents)
    if lean.recomputes and may_recompute(lean, extents):
        recipe, program = lean, programs[lean]

    declared_shapes = {output.name: _shape_of(op, output, shapes) for output in op.outputs}
    for name in program.stores:
        tensor = program.tensors[name]
        if tensor.role in (Role.STATE, Role.OLD_STATE):
            shapes[name], view = shapes[tensor.owner], views[tensor.owner]
            views[name] = view if tensor.role is Role.STATE else view.compact()
            continue
        dtype = dict(typed.outputs).get(name, tensor.dtype)  # a program may move floats as integers
        shapes[name] = shape = declared_shapes.get(name, tuple((axis,) for axis in tensor.axes))
        if dtype.is_packed:
            check_even(op.name, name, dimensions(shape, extents))
        views[name] = new_view(op, name, dtype, shapes, views, extents)
        if name in outs:
            if (outs[name].dtype, outs[name].shape) != (storage(dtype), views[name].shape):
                needed = replace(views[name], dtype=storage(dtype))
                raise CallError(
                    f"{op.name}: the `out=` array for `{name}` is {outs[name]}, and must be {needed}"
                )
            views[name] = replace(outs[name], dtype=dtype)
    return Job(recipe, program, deterministic, extents, shapes, views)


def backward_job(
    programs: Programs,
    forward: Job,
    cotangents: Mapping[str, View] | None = None,
    accumulate: Mapping[str, View] | None = None,
    shares_reshaped: bool = False,
) -> Job:
    """A pullback, given gradients by output (a missing one is zero) and accumulators by input.

    By default each output's gradient lies as it does. Gradients that would be equal arrays, as for both terms
    of a sum, are stored once. With `shares_reshaped`, so are row-major ones that differ only in their shapes.
    """
    op, wrt, accumulate = programs.op, forward.recipe.wrt or (), accumulate or {}
    shapes, views, gradient = dict(forward.shapes), dict(forward.views), Role.GRADIENT.of
    differentiable = programs.training(forward.recipe).differentiable
    if cotangents is None:
        cotangents = {name: views[name] for name in differentiable}
    for name, view in cotangents.items():
        if views[name].dtype not in FLOATS:
            raise CallError(f"{op.name}: `{name}` is {views[name].dtype} and takes no gradient; pass None")
        _check_gradient(op.name, f"the gradient of `{name}`", view, views[name])
        shapes[gradient(name)], views[gradient(name)] = shapes[name], view
    for name in wrt:
        shapes[gradient(name)], views[gradient(name)] = shapes[name], views[name].compact()
    for name, view in accumulate.items():
        _check_gradient(op.name, f"the accumulator of `{name}`", view, views[name])
        shapes[Role.ACCUMULATOR.of(name)] = shapes[name]
        views[Role.ACCUMULATOR.of(name)] = views[gradient(name)] = view
    recipe = replace(
        forward.recipe,
        cotangents=tuple((name, cotangents[name].dtype) for name in differentiable if name in cotangents),
        accumulate=tuple((name, accumulate[name].dtype) for name in wrt if name in accumulate),
    )

    def layout(name: str) -> tuple[object, ...]:
        view = views[gradient(name)]
        if shares_reshaped and not accumulate and view.lies_like(View.dense(view.dtype, view.shape)):
            return shape_axes(shapes[name]), view.dtype
        return shapes[name], view

    # A list, because sizes that are symbols have no hash.
    traits = [(programs[recipe].stores[gradient(name)], layout(name)) for name in wrt]
    twins = [(name, wrt[traits.index(mine)]) for name, mine in zip(wrt, traits, strict=True)]
    recipe = replace(recipe, shared=tuple((name, twin) for name, twin in twins if name != twin))
    return Job(
        recipe, programs[recipe], forward.deterministic, forward.extents, shapes, views, forward.bundle
    )


def with_passed_gradients(programs: Programs, backward: Job) -> Job:
    """The same pass, less the stores that would only copy an output's gradient, as for a residual."""
    program, views = backward.program, backward.views
    given: dict[Node, Tensor] = {tensor.load(): tensor for tensor in program.tensors.values()}
    passed = []
    for stored in program.stored(Role.GRADIENT):
        source = given.get(program.stores[stored.name])
        if source and source.role is Role.GRADIENT and source.dtype is stored.dtype:
            is_alike = backward.shapes[source.name] == backward.shapes[stored.name]
            if is_alike and views[source.name].lies_like(views[stored.name]):
                passed.append((stored.owner, source.owner))
    recipe = replace(backward.recipe, passed=tuple(passed))
    return replace(backward, recipe=recipe, program=programs[recipe])


def with_own_gradients(programs: Programs, backward: Job) -> Job:
    """The same pass, storing each gradient even if it equals another."""
    repeated = tuple(name for name, _ in backward.recipe.shared)
    recipe = replace(backward.recipe, shared=(), passed=(), repeated=repeated)
    return replace(backward, recipe=recipe, program=programs[recipe])


def new_view(
    op: Op, name: str, dtype: DType, shapes: Mapping[str, Shape], views: Mapping[str, View], extents: Extents
) -> View:
    """A new array for a tensor that a call stores, in the order that it declares or that an input has."""
    shape, order = shapes[name], next((each.order for each in op.outputs if each.name == name), None)
    if order is None:
        given = (each.name for each in op.inputs if each.name in views)
        orders = [axis_strides(shapes[n], views[n], extents) for n in given]
        if name.startswith(Role.SAVED.of("")):
            orders += [_renamed(order, shape_axes(shape)) for order in orders]
        return dense_view(dtype, shape, extents, orders)
    return View.holding(
        dtype, dimensions(shape, extents), declared_strides(op, name, order, shape, views, extents)
    )


def _renamed(order: Extents, axes: Sequence[str]) -> Extents:
    """For the results of a window, which has new axes in the places of those that it slides along."""
    pairs = list(zip(order, axes, strict=False))
    is_alike = len(order) == len(axes) > 2 and all(
        old == new or not (old in axes or new in order or is_group(old) or is_group(new))
        for old, new in pairs
    )
    return {new: order[old] for old, new in pairs} if is_alike else order


def dense_view(dtype: DType, shape: Shape, extents: Extents, orders: Iterable[Extents]) -> View:
    """A new array in the first of `orders` (strides by axis) that has its axes, or else row-major."""
    fitting = [order for order in orders if order.keys() == set(shape_axes(shape))]
    # One number that is broadcast has no order.
    order = next((order for order in fitting if any(step != 0 for of in order.values() for step in of)), None)
    like = None if order is None else dimension_strides(shape, order, extents)
    return View.holding(dtype, dimensions(shape, extents), like)


def _shape_of(op: Op, output: Output, given: Mapping[str, Shape]) -> Shape:
    """One that is `like` an input has that one's shape as it was given."""
    model = output.dtype if isinstance(output.dtype, str) else ""
    return given[model] if model in given and op.shapes[model] == output.shape else output.shape


def _check_input(op: Op, declared: Input, view: View, storage: Storage) -> View:
    """The view as the formula sees it."""
    is_target, where = declared.name in op.write_only, f"{op.name}: `{declared.name}`"
    if is_target and len(declared.shape) == 1 < len(view.shape):
        if not view.lies_like(View.dense(view.dtype, view.shape)):
            raise CallError(f"{where} has one axis, so its {len(view.shape)} dimensions must be contiguous")
        view = replace(view, shape=(prod(view.shape),), strides=(1,))
    if isinstance(declared.dtype, DType):
        as_bytes = is_target and declared.dtype.is_code and view.dtype is DType.U8
        if as_bytes or view.dtype is storage(declared.dtype):
            return replace(view, dtype=declared.dtype)
        if declared.dtype.is_packed:
            raise CallError(f"{where} is {view.dtype}, not {declared.dtype}; {HOW_TO_PACK}")
        allowed = [storage(declared.dtype)]
    else:
        allowed = list(op.dtypes_of(declared))
    if view.dtype not in allowed:
        raise CallError(f"{where} is {view.dtype}; convert it to {' or '.join(map(str, allowed))}")
    return view


def _check_places(op: str, program: Program, extents: Extents) -> None:
    for top in program.rankings:
        (length,), (places,) = extents[top.axis], extents[top.into] if top.into else (1,)
        if top.into is None and length < 1:
            raise CallError(
                f"{op}: `{top.axis}` is empty, so no position along it is the largest or the least"
            )
        if places > MOST_PLACES or places > length:
            raise CallError(
                f"{op}: `{top.into}` is {places}, but `argtop` takes at most {MOST_PLACES}, and at most the "
                f"size of `{top.axis}`, which is {length}"
            )


def _check_windows(op: str, program: Program, extents: Extents, declared_axes: set[str]) -> None:
    """No array bounds the size of a declared axis."""
    for axes in (sorted(axes) for axes in program.spans if axes & declared_axes):
        # Comparing a symbol would add a guard to a compiled graph.
        count = prod(size for axis in axes for size in extents[axis] if isinstance(size, int))
        if count > 2**MAX_WINDOW_BITS:
            declared = listing((axis for axis in axes if axis in declared_axes), "or")
            raise CallError(
                f"{op}: a value over {listing(axes)} would have {count:,} elements, over the limit of "
                f"2^{MAX_WINDOW_BITS}; make {declared} smaller"
            )


def _check_wrt(
    programs: Programs, typed: Variant, wrt: Collection[str] | Literal["default"]
) -> tuple[str, ...]:
    if wrt == "default":
        return programs.default_wrt(typed)
    dtypes = dict(typed.inputs)
    for name in wrt:
        if name not in dtypes:
            fault = f"no input; the inputs are {', '.join(dtypes)}"
        elif dtypes[name] is None:
            fault = "left out of the call"
        elif dtypes[name] not in FLOATS:
            fault = f"{dtypes[name]} and has no gradient"
        else:
            continue
        raise CallError(f"{programs.op.name}: `wrt` names `{name}`, which is {fault}")
    return tuple(name for name in dtypes if name in wrt)


def _check_gradient(op: str, what: str, view: View, of: View) -> None:
    if view.shape != of.shape:
        raise CallError(f"{op}: {what} has shape {list(view.shape)}, and must have {list(of.shape)}")
    if view.dtype not in FLOATS:
        raise CallError(f"{op}: {what} is {view.dtype}; convert it to {' or '.join(map(str, FLOATS))}")
