"""Each form of each family: as this GPU runs it, and as sm_75 does."""

import re

import pytest

from normgen.codegen.assemble import clearing_kernel
from normgen.codegen.plan import Kernel
from normgen.codegen.render import headers
from normgen.codegen.text import Names
from normgen.device import cubins, nvrtc
from normgen.device.gpu import open_gpu
from normgen.runtime.inspection import vjp_passes
from normgen.schedule.target import OLDEST_ARCH, Target
from normgen.tools.verification import verify, view_of
from tests.kernels import data
from tests.kernels.families import FORMS, Form
from tests.runtime.recording import RecordingDevice

EACH_FORM = pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))


def passes_on(arch: int, form: Form):
    gpu = RecordingDevice(arch)
    arrays = [gpu.allocate(view_of(array)) for array in form.inputs()]
    return vjp_passes(form.operator(), *arrays, **form.keywords)


def portable(kernel: Kernel, arch: int) -> nvrtc.Binary:
    """PTX in place of a cubin, which the driver compiles for the GPU that is there."""
    bindings = nvrtc._bindings()
    texts, names = [text.encode() for text in headers().values()], [name.encode() for name in headers()]
    program = bindings.createProgram(kernel.source, f"{kernel.name}.cu", texts, names)
    try:
        bindings.compileProgram(program, [*nvrtc.OPTIONS, f"-arch=compute_{arch}"])
        return nvrtc.Binary(bindings.getPTX(program), "")
    finally:
        bindings.destroyProgram(program)


@EACH_FORM
@pytest.mark.parametrize("arch", [OLDEST_ARCH, 90])
def test_the_call_reaches_its_form(form, arch):
    for found, wanted in zip(passes_on(arch, form), [form.forward, form.backward], strict=True):
        assert any(re.search(wanted, kernel.source) for kernel in found.plan.kernels)


@EACH_FORM
def test_no_name_of_a_user_can_meet_one_that_the_kernel_has_by_itself(form, monkeypatch):
    fresh = Names.fresh
    monkeypatch.setattr(Names, "fresh", lambda names, hint: f"{fresh(names, hint)}_chosen")
    kernels = {kernel for found in passes_on(90, form) for kernel in found.plan.kernels} - {clearing_kernel()}
    for kernel in kernels:
        code = re.sub(r"//.*|#.*|\[\[.*?]]|NG_KERNEL.*", "", kernel.source)
        own = {word for word in re.findall(r"(?<![\w.:])[A-Za-z_]\w*", code) if not word.endswith("_chosen")}
        assert own and not {word for word in own if fresh(Names(), word) == word}


def test_the_ptx_for_sm_75_has_no_newer_instruction():
    pytest.importorskip("cupy")
    kernel = passes_on(OLDEST_ARCH, FORMS["row in a block"])[1].plan.kernels[0]
    old, new = (portable(kernel, arch).cubin for arch in (OLDEST_ARCH, 90))
    assert b".target sm_75" in old
    for instruction in [b"cp.async", b"griddepcontrol", b"cvt.rn.bf16x2"]:
        assert instruction in new and instruction not in old


@pytest.mark.parametrize(
    "name", ["owners that merge in each step", "transposed stores", "shared launch", "gathers within a row"]
)
def test_a_form_that_is_small_enough_for_the_emulator(device, name):
    form, operator = FORMS[name], FORMS[name].operator()
    forward, _ = vjp_passes(operator, *map(device.put, form.inputs()), **form.keywords)
    assert any(re.search(form.forward, kernel.source) for kernel in forward.plan.kernels)
    verify(operator, form.inputs(), form.keywords, device.put, device.get)


@pytest.mark.gpu
@EACH_FORM
def test_the_form_of_this_gpu(device, form):
    verify(form.operator(), form.inputs(), form.keywords, device.put, device.get)


@pytest.mark.gpu
@EACH_FORM
@pytest.mark.parametrize("lay_out", [data.flipped, data.upside_down])
def test_the_call_of_a_form_with_negative_strides(device, form, lay_out):
    verify(form.operator(), [*map(lay_out, form.inputs())], form.keywords, device.put, device.get)


@pytest.mark.gpu
@EACH_FORM
def test_the_form_of_sm_75(device, form, monkeypatch):
    major, minor = nvrtc._bindings().getVersion()
    if 1000 * major + 10 * minor > device.cupy.cuda.runtime.driverGetVersion():
        pytest.skip("the driver cannot read the PTX of a newer NVRTC")
    gpu = open_gpu()
    monkeypatch.setattr(gpu, "target", Target.of(OLDEST_ARCH))
    monkeypatch.setattr(gpu, "_functions", {})
    monkeypatch.setattr(cubins, "binary", portable)
    verify(form.operator(), form.inputs(), form.keywords, device.put, device.get)
    assert gpu._functions
