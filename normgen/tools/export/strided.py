"""The plans that only a strided launcher needs: for arrays with gaps along their outer axes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import gcd, prod

from normgen.schedule.geometry import VECTOR_BYTES, Geometry
from normgen.schedule.int_expr import substitute
from normgen.schedule.pattern import Dim, Pattern, cover
from normgen.tools.builds import Unit
from normgen.tools.examples import ExampleCall
from normgen.tools.export.interface import Interface
from normgen.tools.export.plans import extents_of_dims

_GAP = VECTOR_BYTES  # elements, so whole vectors of any dtype


def strided_patterns(
    interface: Interface, call: ExampleCall, unit: Unit
) -> Iterator[tuple[Pattern, Geometry]]:
    """Fastest first, each with an example that it fits.

    They are for aligned gaps along each array's outermost axis, for such gaps along all, and for any strides.
    """
    job = unit.job
    least = {name: 2 if job.views[name].dtype.is_packed else 1 for name in job.program.tensors}
    for example in (_with_gaps(interface, job.geometry, outermost_only) for outermost_only in (True, False)):
        covering = (
            each for each in cover(job.program, example, call.unknown) if each.measure(example) is not None
        )
        *fast, general = (_with_fixed_sizes(each, call, example) for each in covering)
        yield _asking_no_more_than_dense(fast[0] if fast else general, least), example
    any_strides = tuple((symbol, name, dim, least[name]) for symbol, name, dim, _ in general.free_strides)
    yield replace(general, free_strides=any_strides, wide=True), example


def _with_gaps(interface: Interface, dense: Geometry, outermost_only: bool) -> Geometry:
    strides = dict(dense.strides)
    for tensor, given in interface.strides.items():
        gapped = [(axis, at) for axis, at in given if dense.extents[axis][at] > 1]
        gapped = gapped[:1] if outermost_only else gapped
        steps, step = {}, 1
        for axis, at in reversed(interface.memory_order(tensor)):
            steps[axis, at] = step + _GAP * ((axis, at) in gapped)
            step = steps[axis, at] * max(dense.extents[axis][at], 1)
        strides[tensor] = {
            axis: tuple(steps[axis, at] for at in range(len(of)))
            for axis, of in dense.strides[tensor].items()
        }
    return replace(dense, strides=strides)


def _with_fixed_sizes(pattern: Pattern, call: ExampleCall, example: Geometry) -> Pattern:
    """Gaps divide a group such as `[?, 32]`, and the `build` line gives the size of some of its parts."""
    runs, dims, sizes = extents_of_dims(pattern, example), [], {}
    for dim in pattern.dims:
        size = prod(call.sizes[axis][at] or 0 for axis, at in runs[dim.name])
        if dim.limit is None and isinstance(dim.size, str) and size > 1:
            sizes[dim.size] = size
        dims.append(Dim(dim.name, dim.axis, size, size, size, size) if dim.size in sizes else dim)
    layouts = tuple(
        replace(layout, strides=tuple((name, substitute(stride, sizes)) for name, stride in layout.strides))
        for layout in pattern.layouts
    )
    return replace(pattern, dims=tuple(dims), layouts=layouts)


def _asking_no_more_than_dense(pattern: Pattern, least: Mapping[str, int]) -> Pattern:
    """So that a small array with odd rows and no gaps does not cost a sliced one its vectors."""
    multiples = {dim.name: dim.multiple_of for dim in pattern.dims}
    orders = {layout.tensor: [name for name, _ in layout.strides] for layout in pattern.layouts}
    free = []
    for symbol, tensor, name, multiple_of in pattern.free_strides:
        inner = orders[tensor][: orders[tensor].index(name)]
        dense = prod(multiples[each] for each in inner)
        free.append((symbol, tensor, name, max(gcd(multiple_of, dense), least[tensor])))
    return replace(pattern, free_strides=tuple(free))
