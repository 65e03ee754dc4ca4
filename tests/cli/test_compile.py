"""`normgen compile`, and the package that it writes."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import normgen
from normgen.binding.view import View
from normgen.codegen.render import headers
from normgen.device import nvrtc
from normgen.ir.dtypes import DType
from normgen.runtime.inspection import vjp_passes
from normgen.store import entries
from normgen.tools.python_modules import python_name
from normgen.tools.verification import verify
from tests.cli.conftest import SMALL, files_under
from tests.kernels.data import normal
from tests.kernels.harness import cases
from tests.runtime.recording import RecordingDevice


def compile_ok(cli, *arguments: str, arch: str = "sm_90") -> str:
    outcome = cli("compile", *arguments, "--arch", arch)
    assert outcome.status == 0, outcome.err
    return outcome.out


@pytest.fixture
def import_package(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    yield lambda name: importlib.import_module(f"built.{name}")
    for name in [name for name in sys.modules if name.split(".")[0] == "built"]:
        del sys.modules[name]


def test_a_package_has_source_and_cubin_of_each_pass_and_architecture(cli, project):
    outcome = cli("compile", "small", "--arch", "sm_80", "--arch", "90")
    assert outcome.status == 0
    assert "from generated.small import scale" in outcome.out
    assert outcome.err.splitlines()[-1] == "[8/8] sm_90 double(n: i32[64]): forward"
    folder = project / "generated" / "small"
    assert (folder / "spec.norm").read_text() == SMALL
    assert json.loads((folder / "manifest.json").read_text())["format"] == entries.FORMAT
    assert {path.name: path.read_text() for path in (folder / "include").iterdir()} == headers()
    for arch in ("sm_80", "sm_90"):
        for stem in ("scale.forward.0", "scale.backward.0", "double.forward.0"):
            assert f"{stem.split('.')[0]}_" in (folder / "kernels" / arch / f"{stem}.cu").read_text()
            assert (folder / "kernels" / arch / f"{stem}.cubin").read_bytes().startswith(b"\x7fELF")


@cases("dtype", ["bf16"], ["f32", "f16"])
def test_the_readme_s_example_is_compiled_imported_and_right(cli, device, import_package, empty_cache, dtype):
    spec = Path(__file__).parents[2] / "examples" / "llama.norm"
    compile_ok(cli, str(spec), "--for", f"x: {dtype}[?, 4096]", "-o", "built", arch=str(device.arch))
    shutil.rmtree(empty_cache)
    inputs = normal((37, 4096), dtype), normal((37, 4096), dtype), normal(4096, dtype)
    verify(import_package("llama").add_rms_norm, inputs, {}, device.put, device.get)
    assert not empty_cache.exists()  # nothing was compiled again


def forward_and_backward(op, device: RecordingDevice, *inputs) -> None:
    op(*inputs)
    outputs, pullback = op.vjp(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    pullback(*(device.allocate(output.view) for output in outputs))


def test_a_moved_package_runs_any_batch_and_row_stride_without_compiling(cli, project, empty_cache):
    compile_ok(cli, "llama")
    shutil.rmtree(empty_cache)
    moved = (project / "generated" / "llama").rename(project / "elsewhere")
    op, device = normgen.load(moved, jit=False).add_rms_norm, RecordingDevice()

    def run(view: View) -> None:
        weight = device.array(view.shape[-1], dtype=DType.BF16)
        forward_and_backward(op, device, device.allocate(view), device.allocate(view), weight)

    for shape in [(1, 256), (7, 256), (4, 4096, 256), (2**23, 256), (256,)]:
        run(View.dense(DType.BF16, shape))
    run(View(DType.BF16, (33, 256), (768, 1)))
    assert len(device.log) >= 6 * 3
    with pytest.raises(normgen.CallError, match=r"build add_rms_norm\(x: bf16\[7, 128\]"):
        run(View.dense(DType.BF16, (7, 128)))


@pytest.mark.parametrize("path", ["generated/llama", "llama.norm"])
def test_forward_only_runs_plain_calls_and_says_what_a_gradient_lacks(cli, project, empty_cache, path):
    compile_ok(cli, "llama", "--forward-only")
    kernels = (project / "generated" / "llama" / "kernels" / "sm_90").iterdir()
    assert {kernel.name.split(".")[1] for kernel in kernels} == {"forward"}
    op, device = normgen.load(path, jit=False).add_rms_norm, RecordingDevice()
    inputs = [device.array(*shape, dtype=DType.BF16) for shape in [(7, 256), (7, 256), (256,)]]
    op(*inputs)
    with pytest.raises(
        normgen.CallError, match="--forward-only, so it has no training forward and no backward"
    ):
        op.vjp(*inputs)
    assert len(device.log) == 1


@pytest.mark.parametrize(("jit", "error"), [(False, normgen.CallError), (True, normgen.DeviceError)])
def test_forward_only_on_a_server_with_no_compiler(cli, project, empty_cache, monkeypatch, jit, error):
    def missing():
        raise normgen.DeviceError("no NVRTC")

    def load_as_a_gpu(kernels, cubins):
        cubins.from_compiler([kernel for kernel in kernels if not cubins.from_package(kernel, 90)], 90)
        return [kernel.name for kernel in kernels]

    compile_ok(cli, "small", "--op", "scale", "--for", "x: f32[?, 32]", "--forward-only")
    monkeypatch.setattr(nvrtc, "_bindings", missing)
    op, device = normgen.load("generated/small", jit=jit).scale, RecordingDevice()
    monkeypatch.setattr(device, "load", load_as_a_gpu)
    op(device.array(8, 32), device.array(32))
    assert len(device.log) == 1
    with pytest.raises(error, match=r"needs a gradient.* compiled with --forward-only"):
        forward_and_backward(op, device, device.array(8, 32), device.array(32))


def test_a_forward_only_package_that_may_compile_trains_as_its_spec_does(cli, project, device):
    (project / "short.norm").write_text("norm f { affine: none }\nbuild f(x: f32[?, 16])")
    compile_ok(cli, "short", "--forward-only", arch=str(device.arch))
    op, x = normgen.load("generated/short").f, normal((9, 16), "f32")
    assert "d.x" in verify(op, [x], {}, device.put, device.get)
    assert vjp_passes(op, device.put(x))[0].job.recipe.recomputes


def test_an_op_with_no_build_line_takes_f32_of_any_size(cli, project, empty_cache):
    (project / "any.norm").write_text("op f(x: [N, (G K)], G = 4) -> y { y = x - mean(x, K) }")
    compile_ok(cli, "any")
    shutil.rmtree(empty_cache)
    op, device = normgen.load("generated/any", jit=False).f, RecordingDevice()
    for shape, groups in [((3, 20), 4), ((1, 7), 7), ((5000, 4096), 32), ((2, 3), 1)]:
        op(device.array(*shape), G=groups)
    assert len(device.log) >= 4


@cases("widths", [["?", "16"]], [["?"], ["16"]])
def test_short_rows_run_on_the_kernels_that_were_built(cli, project, empty_cache, widths):
    """A call that compiles for itself would save no statistics for them, and one built for `?` must."""
    lines = "".join(f"build f(x: f32[?, {width}])\n" for width in widths)
    (project / "short.norm").write_text(f"norm f {{ affine: none }}\n{lines}")
    compile_ok(cli, "short")
    shutil.rmtree(empty_cache)
    op, device = normgen.load("generated/short", jit=False).f, RecordingDevice()
    for width in (16, 24) if "?" in widths else (16,):
        x = device.array(9, width)
        forward_and_backward(op, device, x)
        assert bool(vjp_passes(op, x)[0].job.recipe.recomputes) == (str(width) in widths)


def test_the_spec_itself_finds_what_was_compiled(cli, empty_cache):
    compile_ok(cli, "small", "--op", "double", "--for", "n: i32[?]")
    device = RecordingDevice()
    normgen.load("small.norm", jit=False).double(device.array(12345, dtype=DType.I32))
    assert len(device.log) == 1


def test_compiling_again_replaces_its_own_files_and_keeps_the_users(cli, project):
    compile_ok(cli, "small", arch="sm_80")
    folder = project / "generated" / "small"
    (folder / "notes.txt").write_text("mine")
    compile_ok(cli, "small", "--op", "double")
    compile_ok(cli, "small", "--op", "double", "-o", "fresh")
    assert files_under(folder) == files_under(project / "fresh" / "small") | {"notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["generated", "generated/small", "generated/small/__init__.py"])
def test_a_file_of_the_users_is_never_overwritten(cli, project, name):
    (project / name).parent.mkdir(parents=True, exist_ok=True)
    (project / name).write_text("mine")
    before = files_under(project)
    outcome = cli("compile", "small", "--op", "double")
    assert outcome.status == 1
    assert f"`{name}` is in the way" in outcome.err
    assert files_under(project) == before


def test_an_edited_record_removes_nothing_outside_the_package(cli, project):
    compile_ok(cli, "small", "--op", "double")
    with open("generated/small/written-by-normgen.txt", "a") as record:
        record.write(f"../../llama.norm\n{project / 'small.norm'}\n")
    compile_ok(cli, "small", "--op", "double")
    assert (project / "llama.norm").exists() and (project / "small.norm").exists()


@pytest.mark.parametrize("spelling", ["sm_90a", "compute_90", "9.0"])
def test_an_architecture_may_be_spelt_as_for_nvcc(cli, spelling):
    assert "for sm_90\n" in compile_ok(cli, "small", "--op", "double", arch=spelling)


@pytest.mark.thorough
def test_every_architecture_that_nvrtc_knows_is_compiled_for(cli):
    from cupy.cuda import nvrtc as bindings

    archs = [f"sm_{arch}" for arch in bindings.getSupportedArchs() if arch >= 75]
    outcome = cli("compile", "small", "--op", "double", *(f"--arch={arch}" for arch in archs))
    assert f"for {', '.join(archs)}" in outcome.out


def test_an_architecture_that_nvrtc_lacks_names_both(cli, project):
    outcome = cli("compile", "small", "--arch", "sm_990")
    assert outcome.status == 1
    assert "sm_990" in outcome.err and f"NVRTC {nvrtc.version()}" in outcome.err
    assert not (project / "generated").exists()


@pytest.mark.parametrize(
    ("where", "failure", "status"),
    [
        ("normgen.device.cubins.binary", KeyboardInterrupt(), 130),
        ("pathlib.Path.write_bytes", KeyboardInterrupt(), 130),
        ("pathlib.Path.write_bytes", OSError(28, "No space left on device"), 1),
    ],
)
def test_a_failure_on_the_way_leaves_the_last_package(cli, project, monkeypatch, where, failure, status):
    compile_ok(cli, "small", "--op", "scale", "-o", "warms_the_cache")
    compile_ok(cli, "small", "--op", "double")
    before = files_under(project)

    def fail(*_):
        raise failure

    monkeypatch.setattr(where, fail)
    assert cli("compile", "small", "--op", "scale", "--arch", "sm_90").status == status
    assert files_under(project) == before


@pytest.mark.parametrize(
    ("name", "expected"),
    [("my-spec.v2", "my_spec_v2"), ("3d", "_3d"), ("class", "class_"), ("__init__", "_init__"), ("", "_")],
)
def test_what_python_forbids_in_a_name_becomes_an_underscore(name, expected):
    assert python_name(name) == expected


AWKWARD = '''
op lambda(self: i32[N], in: i32[N] = 0, def: int = 2) -> class: i32[N] {  # """ \\N{ {{ \\
    class = def * self + in
}
op lambda_(x: i32[N] = 0, y: i32[N], keywords: int = 3, pass: int = 0) -> z: i32[N] {
    z = keywords * y + x + pass
}
op _ops(x: i32[N]) -> y: i32[N] { y = 4 * x }
op __path__(x: i32[N]) -> y: i32[N] { y = 5 * x }
op tuple(x: i32[N]) -> (y: i32[N], z: i32[N]) { y = 6 * x; z = x }
'''


def test_names_cannot_break_the_package(cli, project, import_package):
    (project / "for.norm").write_text(AWKWARD)
    assert "from built.for_ import lambda__" in compile_ok(cli, "for", "-o", "built")
    package, ones = import_package("for_"), np.ones(3, np.int32)
    results = [
        package.lambda__(ones),
        package.lambda_(None, ones),
        package._ops_(ones),
        package._path__(ones),
        package.tuple(ones)[0],
    ]
    assert [result[0] for result in results] == [2, 3, 4, 5, 6]


def test_the_package_is_typed(cli, project):
    pytest.importorskip("mypy")
    (project / "typed.norm").write_text(AWKWARD + SMALL)
    compile_ok(cli, "typed")
    lines = [
        "from generated.typed import lambda__, lambda_, scale, tuple as pair",
        "class Array: ...",
        "x: Array = scale(Array(), weight=None, deterministic=True)",
        "x, pullback = scale.vjp(x, wrt=['x'])",
        "x, y = pair(lambda__(x, x))",
        "scale(x, wieght=x)",
        "lambda_(x, x, keywords=0.5)",
        "number: int = scale(x)",
    ]
    (project / "use.py").write_text("\n".join(lines))
    (project / "mypy.ini").write_text(
        "[mypy]\nexplicit_package_bases = True\n"
        "[mypy-normgen.*]\nignore_errors = True\n"
        "[mypy-numpy.*,cupy.*,torch.*,jinja2.*,lark.*,ml_dtypes.*]\nfollow_imports = skip\n"
    )
    environment = {**os.environ, "MYPYPATH": str(Path(normgen.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "use.py"], env=environment, capture_output=True, text=True
    )
    places = [line.split(": error")[0] for line in done.stdout.splitlines() if ": error" in line]
    assert places == ["use.py:6", "use.py:7", "use.py:8"], done.stdout


def compile_what_is_suggested(cli, project, empty_cache, arch, call) -> normgen.Operator:
    text = "op f(x: [N, D]) -> y { y = x - mean(x, D) }\n"
    with pytest.raises(normgen.CallError, match="Add this line") as raised:
        call(normgen.loads(text, jit=False).f)
    (project / "asked.norm").write_text(text + str(raised.value).splitlines()[-1])
    compile_ok(cli, "asked", arch=str(arch))
    shutil.rmtree(empty_cache)
    return normgen.load("generated/asked", jit=False).f


@pytest.mark.parametrize(("strides", "alignment"), [((1, 8), 16), ((130, 2), 16), ((64, 1), 4)])
def test_the_suggested_line_covers_any_out(cli, project, empty_cache, strides, alignment):
    device = RecordingDevice()
    x, out = device.array(8, 64), device.allocate(View(DType.F32, (8, 64), strides))
    out = replace(out, address=out.address + alignment)
    compile_what_is_suggested(cli, project, empty_cache, 90, lambda op: op(x, out=out))(x, out=out)
    assert len(device.log) == 2 and out.address in device.log[-1]


@pytest.mark.gpu
def test_a_column_major_out_is_right_without_jit(cli, project, empty_cache, device):
    values = normal((8, 64))
    x, out = device.put(values), device.put(np.zeros((64, 8), np.float32).T)
    compile_what_is_suggested(cli, project, empty_cache, device.arch, lambda op: op(x, out=out))(x, out=out)
    np.testing.assert_allclose(device.get(out), values - values.mean(1, keepdims=True), atol=1e-6)
