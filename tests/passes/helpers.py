"""Short ways from spec text to programs and the arrays that they run on."""

import numpy as np

from normgen import frontend
from normgen.ir.dtypes import FLOATS, DType, Kind
from normgen.ir.evaluate import evaluate
from normgen.ir.graph import walk
from normgen.ir.nodes import Reduce
from normgen.ir.numerics import round_to
from normgen.ir.op import shape_axes
from normgen.ir.printer import show
from normgen.passes import programs
from normgen.passes.specialize import variant

LAYER_NORM = """op f(x: [..., D], weight: [D] = 1, bias: [D] = 0, eps = 1e-5) -> y {
    y = (x - mean(x, D)) * rsqrt(var(x, D) + eps) * weight + bias
}"""
BATCH_NORM = """op f(x: [N, C, ...], weight: [C], bias: [C], eps = 1e-5) -> y {
    y = (x - mean(x, N, ...)) * rsqrt(var(x, N, ...) + eps) * weight + bias
}"""
ADD_RMS_NORM = """op f(x: [..., D], residual: [..., D], weight: [D], eps = 1e-6) -> (y, h: like(residual)) {
    h = cast(x + residual, residual)
    y = h * rsqrt(mean(h * h, D) + eps) * weight
}"""
SIZES = {"...": 3, "D": 5, "N": 4, "C": 3, "G": 2, "K": 3, "V": 6, "J": 7, "P": 2}


class Case:
    """One op with every float input in `dtype`, but for those that `dtypes` names."""

    def __init__(self, text, dtype=DType.F32, sizes=None, **dtypes):
        (self.op,) = frontend.check(text).values()
        declared = {"int": DType.I64, "float": dtype, "any": dtype}
        self.dtypes = {t.name: declared.get(t.dtype, t.dtype) for t in self.op.inputs} | dtypes
        self.variant = variant(self.op, self.dtypes)
        self.sizes = SIZES | (sizes or {})
        self.parameters = {p.name: 7 if p.default is None else p.default for p in self.op.parameters}
        self.wrt = tuple(name for name, dtype in self.dtypes.items() if dtype in FLOATS)
        self.forward = programs.forward(self.op, self.variant)
        self.training = programs.training(self.op, self.variant, self.wrt)
        outputs = dict(self.variant.outputs)
        self.cotangents = {name: outputs[name] for name in self.training.differentiable}
        self.backward = self.training.backward(self.cotangents)
        self.reference = self.training.reference(self.cotangents)

    def arrays(self, seed=0):
        """Inputs and cotangents: normal reals, and integers that are valid along every axis."""
        random = np.random.default_rng(seed)
        tensors = [(t.name, t.shape, self.dtypes[t.name]) for t in self.op.inputs]
        tensors += [(f"d.{t.name}", t.shape, self.cotangents.get(t.name)) for t in self.op.outputs]
        arrays = {}
        for name, shape, dtype in tensors:
            if dtype is not None:
                size = [self.sizes[axis] for axis in shape_axes(shape)]
                values = (
                    random.normal(size=size) if dtype.kind is Kind.REAL else random.integers(2, size=size)
                )
                arrays[name] = round_to(values, dtype)
        return arrays

    def run(self, program, arrays):
        return evaluate(program, arrays, self.sizes, self.parameters)

    def gradients(self, arrays):
        """By the road that a caller takes: forward, then backward from what forward saved."""
        return self.run(self.backward, arrays | self.run(self.training.forward, arrays))


def formula(body, signature="x: [..., D]", outputs="y"):
    return f"op f({signature}) -> {outputs} {{ {body} }}"


def statements(program):
    """The printed program without its heading and its tensors."""
    lines = [line.strip() for line in show(program).splitlines()[1:]]
    return [line for line in lines if not line.startswith(("load ", "store "))]


def reductions(program):
    return [node for node in walk(program.stores.values()) if isinstance(node, Reduce)]


def loads(program):
    return set(program.tensors) - set(program.stores)
