"""The programs of one op, each derived once."""

from dataclasses import dataclass, replace
from math import prod

from normgen.ir.dtypes import FLOATS, DType
from normgen.ir.op import Op
from normgen.ir.program import Program, Role
from normgen.ir.sizes import Extents
from normgen.passes import save
from normgen.passes.programs import Training, forward, training
from normgen.passes.shard.partition import Partition, partition
from normgen.passes.specialize import Variant

NamedDTypes = tuple[tuple[str, DType], ...]


@dataclass(frozen=True)
class Recipe:
    """Names one program of an op. Every tuple is in the order of the signature."""

    variant: Variant
    wrt: tuple[str, ...] | None = None  # None for a plain call
    cotangents: NamedDTypes | None = None  # by output; None for a forward pass
    accumulate: NamedDTypes = ()  # by input
    piece: tuple[str, int] | None = None  # a sharded axis, and a place in `Partition.programs`
    shared: tuple[tuple[str, str], ...] = ()  # (an input whose gradient is not stored, one with the same)
    recomputes: tuple[str, ...] = ()  # backward finds the statistics within these axes again
    repeated: tuple[str, ...] = ()  # inputs whose gradient is stored although another has the same
    passed: tuple[
        tuple[str, str], ...
    ] = ()  # (an input whose gradient is not stored, an output with the same)

    @property
    def backward(self) -> bool:
        return self.cotangents is not None

    @property
    def unstored(self) -> dict[str, str]:
        """The inputs whose gradient is not stored, each with the input or output that has the same."""
        passed = dict(self.passed)
        return passed | {name: passed.get(twin, twin) for name, twin in self.shared}


class Programs:
    """The programs of one op, each made once for its recipe."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self._trainings: dict[tuple[Variant, tuple[str, ...], tuple[str, ...]], Training] = {}
        self._programs: dict[Recipe, Program] = {}
        self._partitions: dict[tuple[Recipe, str], Partition] = {}

    def __getitem__(self, recipe: Recipe) -> Program:
        if recipe not in self._programs:
            self._programs.setdefault(recipe, self._derive(recipe))
        return self._programs[recipe]

    def training(self, recipe: Recipe) -> Training:
        assert recipe.wrt is not None
        key = recipe.variant, recipe.wrt, recipe.recomputes
        if key not in self._trainings:
            self._trainings.setdefault(key, training(self.op, *key))
        return self._trainings[key]

    def has_gradient(self, recipe: Recipe) -> bool:
        """Whether it asks for gradients, and some output has one."""
        return bool(recipe.wrt and self.training(recipe).differentiable)

    def leaner(self, recipe: Recipe, extents: Extents) -> Recipe:
        """The recipe of a forward pass that leaves out short statistics, which backward finds for free."""
        burdened = save.burdened_axes(self[recipe], lambda axis: prod(extents[axis]))
        if not burdened:
            return recipe
        lean = replace(recipe, recomputes=tuple(axis for axis in self.op.axes if axis in burdened))
        cotangents = tuple((name, DType.F32) for name in self.training(recipe).differentiable)

        def read(recipe: Recipe) -> set[str]:
            """Not vectors such as a bias, beside larger tensors."""
            tensors = self[replace(recipe, cotangents=cotangents)].tensors.values()
            rank = max(len(tensor.axes) for tensor in tensors)
            return {
                each.name
                for each in tensors
                if each.role is not Role.SAVED and len(each.axes) > min(rank - 1, 1)
            }

        return lean if read(lean) <= read(recipe) else recipe

    def partition(self, recipe: Recipe, axis: str) -> Partition:
        if (recipe, axis) not in self._partitions:
            self._partitions.setdefault((recipe, axis), partition(self[recipe], axis, self.op.sizes))
        return self._partitions[recipe, axis]

    def default_wrt(self, variant: Variant) -> tuple[str, ...]:
        """Every float input that is given, but for state that no output reads."""
        unread_state = self.op.updates.keys() - self.op.reads
        return tuple(name for name, dtype in variant.inputs if dtype in FLOATS and name not in unread_state)

    def _derive(self, recipe: Recipe) -> Program:
        if recipe.wrt is None:
            return forward(self.op, recipe.variant)
        if recipe.cotangents is None:
            return self.training(recipe).forward
        if recipe.unstored:
            whole = self[replace(recipe, shared=(), passed=())]
            dropped = {Role.GRADIENT.of(name) for name in recipe.unstored}
            return replace(
                whole,
                tensors={name: tensor for name, tensor in whole.tensors.items() if name not in dropped},
                stores={name: value for name, value in whole.stores.items() if name not in dropped},
            )
        return self.training(recipe).backward(dict(recipe.cotangents), dict(recipe.accumulate))
