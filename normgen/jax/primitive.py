"""The one JAX primitive. Its parameter is a `Work`, which answers each transformation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from normgen.jax.custom_call import Arrays

Dims = Sequence[int | None]  # where each array has the batch


class JaxPass(ABC):
    @property
    @abstractmethod
    def results(self) -> dict[str, jax.ShapeDtypeStruct]: ...

    @abstractmethod
    def run(self, *operands: Any) -> list[Any]: ...

    @abstractmethod
    def jvp(self, operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]: ...

    @abstractmethod
    def transpose(self, cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]: ...

    @abstractmethod
    def batch(self, operands: Sequence[Any], dims: Dims) -> tuple[list[Any], Dims]: ...

    def bind(self, operands: Sequence[Any]) -> Arrays:
        """Under `shard_map` they must all vary over the same axes of the mesh, and so do the results."""
        return dict(zip(self.results, _primitive.bind(*operands, work=self), strict=True))

    def bind_batch(self, operands: Sequence[Any], dims: Dims) -> tuple[list[Any], Dims]:
        """As `batch`, but perhaps no operand has one."""
        if all(dim is None for dim in dims):
            return list(self.bind(operands).values()), [None] * len(self.results)
        return self.batch(operands, dims)


def varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """The gradient of this cast adds up a replicated weight's gradients over the devices."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    lacking = [tuple(sorted(frozenset().union(*varying) - own, key=str)) for own in varying]
    return [
        jax.lax.pcast(of, axes, to="varying") if axes else of
        for of, axes in zip(arrays, lacking, strict=True)
    ]


def whole(array: Any) -> Any:
    """Outside `shard_map` every device runs the op on all of an array, and its gradient is split again."""
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else array


def _types(first: Any, *_: Any, work: JaxPass) -> list[Any]:
    replicated = first.sharding.update(spec=PartitionSpec())
    return [
        first.update(shape=of.shape, dtype=of.dtype, weak_type=False, sharding=replicated)
        for of in work.results.values()
    ]


def _run(*operands: Any, work: JaxPass) -> list[Any]:
    return work.run(*operands)


_primitive = Primitive("normgen")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(_types)
mlir.register_lowering(_primitive, mlir.lower_fun(_run))
ad.primitive_jvps[_primitive] = lambda operands, tangents, work: work.jvp(operands, tangents)
ad.primitive_transposes[_primitive] = lambda cotangents, *operands, work: work.transpose(cotangents, operands)
batching.fancy_primitive_batchers[_primitive] = lambda _axis, operands, dims, work: work.bind_batch(
    operands, dims
)
