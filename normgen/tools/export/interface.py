"""The arguments of a launcher: their C names and types, and what they say of each array."""

from collections.abc import Iterable

from normgen.binding.jobs import Job
from normgen.codegen.text import Names
from normgen.ir.dtypes import DType, Kind
from normgen.ir.op import Op, is_group
from normgen.tools.export.views import CParameter, Pointer

Extent = tuple[str, int]  # an axis, and a position among its sizes: a group has any number

# What op.cu.j2 and the headers of C and CUDA use. A parameter with such a name would hide it.
_TAKEN = """workspace workspace_bytes stream bad_index bytes choice status memory steps sms gpu ceil_div least
most fewer_than current_gpu check_memory Address Choice Gpu InPlace Memory Steps normgen_status normgen_stream
size_t int8_t uint8_t int16_t int32_t int64_t stdin stdout stderr ng I complex imaginary noreturn"""

_ELEMENT_TYPES = {
    DType.F64: "double",
    DType.F32: "float",
    DType.I64: "int64_t",
    DType.I32: "int32_t",
    DType.I16: "int16_t",
    DType.I8: "int8_t",
    DType.U8: "uint8_t",
    DType.BOOL: "bool",
}


class Interface:
    def __init__(self, op: Op, job: Job) -> None:
        self._job = job
        names = Names(_TAKEN)
        self.tensors = {name: names.fresh(name) for name in job.program.tensors}
        self._keywords = [parameter for parameter in op.parameters if parameter.name not in job.extents]
        self.keywords = {parameter.name: names.fresh(parameter.name) for parameter in self._keywords}
        self.sizes: dict[Extent, str] = {
            (axis, at): names.fresh(f"size {axis} {at if is_group(axis) else ''}")
            for axis in op.axes
            for at in range(len(job.extents.get(axis, ())))
        }
        self.keywords |= {p.name: self.sizes[p.name, 0] for p in op.parameters if p.name in job.extents}

    def parameters(self) -> list[CParameter]:
        """The tensors, the sizes and the keywords."""
        keywords = [
            CParameter(
                "double" if parameter.kind is Kind.REAL else "int64_t",
                self.keywords[parameter.name],
                "" if parameter.default is None else f"the spec's default is {parameter.default}",
            )
            for parameter in self._keywords
        ]
        sizes = [CParameter("int64_t", name) for name in self.sizes.values()]
        return [*map(self._tensor_parameter, self.tensors), *sizes, *keywords]

    def pointer(self, tensor: str) -> Pointer:
        factors = [*self.names_of(self.extents(tensor)), str(self._job.views[tensor].dtype.size)]
        count = " * ".join(factors) + " / 2" * self._job.views[tensor].dtype.is_packed
        return Pointer(self.tensors[tensor], count, tensor in self._job.program.stores)

    def extents(self, tensor: str) -> list[Extent]:
        """In the order of the tensor's shape."""
        strides = self._job.geometry.strides[tensor]
        return [(axis, at) for axis in strides for at in range(len(strides[axis]))]

    def memory_order(self, tensor: str) -> list[Extent]:
        """Outermost first. An extent of one stays where the shape has it."""
        strides, order = self._job.geometry.strides[tensor], self.extents(tensor)
        moving = [(axis, at) for axis, at in order if self._job.extents[axis][at] > 1]
        by_stride = iter(sorted(moving, key=lambda extent: -strides[extent[0]][extent[1]]))
        return [next(by_stride) if extent in moving else extent for extent in order]

    def names_of(self, extents: Iterable[Extent]) -> list[str]:
        return [self.sizes[extent] for extent in extents]

    def _tensor_parameter(self, tensor: str) -> CParameter:
        dtype = self._job.views[tensor].dtype
        constness = "" if tensor in self._job.program.stores else "const "
        layout = "".join(f"[{name}]" for name in self.names_of(self.memory_order(tensor)))
        twins = [name for name, _ in self._job.recipe.shared if self._job.gradient_of(name) == tensor]
        note = f"{dtype}{layout}" + "".join(f", and the gradient of `{name}` too" for name in twins)
        note += ", two to a byte" * dtype.is_packed
        note += ", which holds the old state" * (tensor in self._job.program.puts)
        return CParameter(f"{constness}{_ELEMENT_TYPES.get(dtype, 'void')}*", self.tensors[tensor], note)
