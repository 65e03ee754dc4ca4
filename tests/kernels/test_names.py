"""What a user writes in a spec stays text: it cannot break or alter the generated code."""

from tests.kernels.data import indices, normal
from tests.kernels.harness import cases, check

TEMPLATE = """op {0}({1}: [{2}, {3}], {4}: [{3}], {5} = 1e-5) -> {6} {{
    {7} = mean({1}, {3})
    {8} = rsqrt(var({1}, {3}) + {5})
    {6} = ({1} - {7}) * {8} * {4}
}}"""


@cases(
    "names",
    [
        "main float template this auto double new register volatile",
        "ng threadIdx blockIdx gridDim size0 stride0 workspace i row",
        "exp NG_KERNEL NAN INFINITY __restrict__ _ __CUDA_ARCH__ linux sqrtf",
    ],
    [
        "kernel x d_x dx x_ptr saved_mean lane thread v0",
        "Bytes shared tile slab mean var sum j k",
        "char y Y y_ y__ dy d_y t0 t1",
        "max min asm typeof warpSize NULL errno xor compl",
    ],
)
def test_names_that_mean_something_in_cuda(device, names):
    check(device, TEMPLATE.format(*names.split()), normal((5, 72)), normal(72))


def test_such_names_in_a_gather(device):
    spec = "op switch(case: [do, for_], bad_index: int[goto]) -> break_: [goto, for_] {\n"
    check(device, spec + "break_ = case[do = bad_index] }", normal((5, 8)), indices(9, 5))


def test_comments(device):
    spec = """op commented(x: [..., D]) -> y {  # */ "quoted' {% if %}
        m = mean(x, D)  # ends the line with \\
        h = (x -  # /* {{ m }} ??/
             m)  # größe \\\x20
        y = h * h  # */ #error
    }"""
    check(device, spec, normal((5, 24)))
