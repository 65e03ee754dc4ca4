"""NVRTC compiles kernels of every kind for every generation of GPU. No GPU is needed."""

from dataclasses import replace

import pytest

import normgen
from normgen import pipeline
from normgen.binding.jobs import backward_job, forward_job
from normgen.binding.view import View
from normgen.codegen.render import headers
from normgen.device import cubins, nvrtc
from normgen.ir.dtypes import DType
from normgen.runtime.inspection import programs_of
from normgen.schedule.pattern import classify
from normgen.schedule.target import Target
from tests.kernels import specs
from tests.kernels.harness import cases, load

pytest.importorskip("cupy")

ARCHS = [75, 80, 86, 88, 89, 90, 100, 110, 120, 121]
CHANNELS_LAST = (4, 1, 3, 2)  # stands for strides, of which only the order counts

# Between them they use every instruction that has a form of its own on older GPUs.
SAMPLES = {
    "fp8": (
        specs.RMS_NORM_FP8,
        {"x": View.dense(DType.BF16, (512, 4096)), "weight": View.dense(DType.BF16, (4096,))},
    ),
    "rows": (
        specs.LAYER_NORM,
        {"x": View.dense(DType.BF16, (512, 768)), "weight": View.dense(DType.F32, (768,))},
    ),
    "long rows": (
        specs.RMS_NORM,
        {"x": View.dense(DType.BF16, (512, 32768)), "weight": View.dense(DType.BF16, (32768,))},
    ),
    "team": (specs.STATELESS_BATCH_NORM, {"x": View.dense(DType.F16, (64, 256, 56, 56), CHANNELS_LAST)}),
    "embed": (
        specs.EMBED,
        {"table": View.dense(DType.F32, (1000, 256)), "ids": View.dense(DType.I64, (4096,))},
    ),
    "pick": (
        specs.GATHER_LAST,
        {"x": View.dense(DType.F64, (64, 512)), "i": View.dense(DType.I32, (64, 512))},
    ),
}


def skip_unless_known(arch):
    if arch not in nvrtc._bindings().getSupportedArchs():
        pytest.skip("this NVRTC is older than the architecture")


@cases(
    "sample, arch",
    [(sample, arch) for sample in SAMPLES for arch in (75, 90)]
    + [
        ("team", 80),
        ("rows", 86),
        ("fp8", 89),
        ("embed", 100),
        ("long rows", 100),
        ("team", 120),
        ("team", 110),
    ],
    list(SAMPLES),
    ARCHS,
)
def test_kernels_compile(sample, arch):
    skip_unless_known(arch)
    spec, inputs = SAMPLES[sample]
    programs = programs_of(load(spec))
    jobs = [forward_job(programs, inputs, {}, wrt=None if sample == "fp8" else "default")]
    if sample != "fp8":
        jobs.append(backward_job(programs, jobs[0], {"y": jobs[0].views["y"]}))
    for job in jobs:
        plan = pipeline.build(job.program, classify(job.program, job.geometry), Target.of(arch))
        assert plan.kernels
        assert all(binary.cubin.startswith(b"\x7fELF") for binary in cubins.binaries(plan.kernels, arch))


def test_an_unknown_architecture_is_named_beside_the_compiler():
    with pytest.raises(normgen.DeviceError, match=rf"NVRTC {nvrtc.version()} .*sm_999"):
        nvrtc.check_arch(999)


@pytest.mark.parametrize("arch, in_hardware", [(90, False), (100, True), (121, True)])
def test_fp4_is_converted_in_hardware_where_there_is_some(arch, in_hardware):
    skip_unless_known(121)
    programs = programs_of(load("op narrow(x: [N, D]) -> y: f4e2m1[N, D] { y = x * 2 }"))
    job = forward_job(programs, {"x": View.dense(DType.BF16, (512, 4096))}, {})
    (kernel,) = pipeline.build(job.program, classify(job.program, job.geometry), Target.of(arch)).kernels
    check = f"#if {'!' * in_hardware}defined(NG_CONVERTS_FP4)\n#error\n#endif\n"
    assert nvrtc.compile_kernel(replace(kernel, source=kernel.source + check), headers(), arch).cubin
