"""The arguments of a launcher: their C names and types, and what they say of each array."""

from collections.abc import Iterable

from normgen.binding.jobs import Job
from normgen.codegen.text import Names
from normgen.ir.dtypes import DType, Kind
from normgen.ir.graph import walk
from normgen.ir.nodes import Const, Map, Node, Size
from normgen.ir.op import Op, is_group, shape_axes
from normgen.ir.sizes import sources_of
from normgen.ir.sums_of_axes import size_of, total_size
from normgen.tools.export.views import CParameter, Pointer

Extent = tuple[str, int]  # an axis, and a position among its sizes: a group has any number

# What op.cu.j2 and the headers of C and CUDA use. A parameter with such a name would hide it.
_TAKEN = """workspace workspace_bytes stream bad_index bytes choice status memory steps sms gpu ceil_div least
most fewer_than current_gpu check_memory Address Choice Gpu InPlace Memory Steps normgen_status normgen_stream
size_t int8_t uint8_t int16_t int32_t int64_t stdin stdout stderr ng I complex imaginary noreturn
floor_div floor_mod layouts Layouts"""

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

_SIZE_FUNCTIONS = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "neg": "(-{})",
    "floor_div": "floor_div({}, {})",
    "remainder": "floor_mod({}, {})",
    "maximum": "most({}, {})",
    "minimum": "least({}, {})",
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
        of_inputs = {axis for each in op.inputs for axis in shape_axes(each.shape)}
        known = {
            axis: size for axis, size in op.sizes.derived.items() if sources_of(size) <= job.extents.keys()
        }
        # The launcher works out the derived sizes, and only checks those that an input has too.
        self.derived = {
            self.sizes[axis, 0]: self._c(size) for axis, size in known.items() if axis not in of_inputs
        }
        self.rules = [
            f"{self.sizes[axis, 0]} == {self._c(known[axis])}" for axis in known if axis in of_inputs
        ]
        self.rules += [
            f"{self._c(size_of(each.whole))} == {self._c(total_size(each.terms))}"
            for each in op.sizes.sums
            if each.axes <= job.extents.keys()
        ]
        self.given_sizes = [name for name in self.sizes.values() if name not in self.derived]
        self.keywords |= {p.name: self.sizes[p.name, 0] for p in op.parameters if p.name in job.extents}
        # Of the caller's own arrays, outermost first. What is saved for backward has no gaps.
        self.strides: dict[str, dict[Extent, str]] = {
            name: {
                (axis, at): names.fresh(f"{name} stride {axis} {at if is_group(axis) else ''}")
                for axis, at in self.memory_order(name)[:-1]
            }
            for name, tensor in job.program.tensors.items()
            if not tensor.role.is_for_backward
        }
        self.given_strides = [name for of in self.strides.values() for name in of.values()]

    def parameters(self, strided: bool = False) -> list[CParameter]:
        """The tensors, the sizes, any strides, and the keywords."""
        keywords = [
            CParameter(
                "double" if parameter.kind is Kind.REAL else "int64_t",
                self.keywords[parameter.name],
                "" if parameter.default is None else f"the spec's default is {parameter.default}",
            )
            for parameter in self._keywords
        ]
        numbers = [CParameter("int64_t", name) for name in self.given_sizes + self.given_strides * strided]
        return [*map(self._tensor_parameter, self.tensors), *numbers, *keywords]

    def pointer(self, tensor: str) -> Pointer:
        dtype, sizes = self._job.views[tensor].dtype, self.names_of(self.memory_order(tensor))
        strides = list(self.strides.get(tensor, {}).values())
        bits = 4 if dtype.is_packed else 8 * dtype.size
        return Pointer(self.tensors[tensor], sizes, strides, bits, tensor in self._job.program.stores)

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

    def _c(self, size: Node) -> str:
        texts: dict[Node, str] = {}
        for node in walk([size]):
            if isinstance(node, Map):
                texts[node] = _SIZE_FUNCTIONS[node.function].format(*(texts[each] for each in node.operands))
            elif isinstance(node, Size):
                names = [name for (axis, _), name in self.sizes.items() if axis in node.of]
                texts[node] = names[0] if len(names) == 1 else f"({' * '.join(names) or 1})"
            else:
                assert isinstance(node, Const)
                texts[node] = f"{node.value}LL" if node.value >= 0 else f"({node.value}LL)"
        return texts[size]

    def _tensor_parameter(self, tensor: str) -> CParameter:
        dtype = self._job.views[tensor].dtype
        constness = "" if tensor in self._job.program.stores else "const "
        layout = "".join(f"[{name}]" for name in self.names_of(self.memory_order(tensor)))
        twins = [name for name, _ in self._job.recipe.shared if self._job.gradient_of(name) == tensor]
        note = f"{dtype}{layout}" + "".join(f", and the gradient of `{name}` too" for name in twins)
        note += ", two to a byte" * dtype.is_packed
        note += ", which holds the old state" * (tensor in self._job.program.puts)
        return CParameter(f"{constness}{_ELEMENT_TYPES.get(dtype, 'void')}*", self.tensors[tensor], note)
