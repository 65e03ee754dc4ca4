"""Random ops, cut along each axis in turn. NORMGEN_FUZZ_CASES=n runs the first n seeds."""

import os
import random
from math import prod

import numpy as np
import pytest

from normgen import frontend
from normgen.binding.shapes import bind_axes
from normgen.ir.dtypes import DType
from normgen.ir.op import shape_axes
from normgen.tools.verification import view_of
from tests.kernels.random_ops import random_case
from tests.sharded.cases import Sharded
from tests.sharded.threads import Host, World, train


@pytest.mark.parametrize("seed", range(int(os.environ.get("NORMGEN_FUZZ_CASES", 25))))
def test_a_random_op(seed):
    drawn = random_case(seed)
    (op,) = frontend.check(drawn.spec).values()
    views = {name: view_of(array) for name, array in drawn.inputs.items()}
    keywords = {each.name: each.default for each in op.parameters} | drawn.keywords
    extents = bind_axes(op, views, {name: int(n) for name, n in keywords.items() if name in op.axes})
    sizes = {axis: prod(of) for axis, of in extents.items()}
    # In f32, because each rank rounds its own share of a gradient.
    dtypes = {each.name: DType.F32 for each in op.inputs if each.dtype in ("float", "any")}
    given = {
        each.name: np.reshape(drawn.inputs[each.name], [sizes[axis] for axis in shape_axes(each.shape)])
        for each in op.inputs
    }
    given |= {name: given[name].astype(np.float32) for name in dtypes}
    for axis in (axis for axis in op.axes if f"[{axis} =" not in drawn.spec):
        cuts = sorted(random.Random(seed).choices(range(sizes[axis] + 1), k=2))
        shards = tuple(np.diff([0, *cuts, sizes[axis]]).tolist())
        if axis in keywords:  # a factor that sizes another, so no shard may be empty
            shards = tuple(filter(None, shards))
        case = Sharded(drawn.spec, axis, shards, sizes, dtypes, given=given)
        try:
            case.check(train(case, World(len(shards), Host)))
        except Exception as error:
            error.add_note(f"{drawn.spec}\n{sizes}, {axis} in {shards}")
            raise
