"""Compiled packages, and `jit=False`."""

import json
import pickle
import re

import pytest

import normgen
from normgen import pipeline
from normgen.binding.view import View
from normgen.device import cubins
from normgen.ir.dtypes import DType
from normgen.runtime import inspection
from normgen.runtime.inspection import definition_in
from normgen.schedule.pattern import cover
from normgen.schedule.profiles.profile import H100
from normgen.store import entries, package
from tests.runtime.recording import RecordingDevice
from tests.runtime.specs import TEXT

pytest.importorskip("cupy")
pytestmark = pytest.mark.usefixtures("cache_folder")


def any_rows() -> tuple[entries.Entry, tuple]:
    """The entry and the kernels for `scale(x: f32[?, 64], weight)`."""
    gpu = RecordingDevice()
    found = inspection.call_pass(normgen.loads(TEXT).scale, gpu.array(16, 64), gpu.array(64))
    pattern = cover(found.job.program, found.job.geometry, frozenset({"..."}))[0]
    kernels = pipeline.build(found.job.program, pattern, gpu.target).kernels
    return entries.Entry("scale", 90, H100, found.job.recipe, pattern), kernels


@pytest.fixture
def folder(tmp_path):
    entry, kernels = any_rows()
    files = {cubins.kernel_key(kernel, 90): (f"{kernel.name}.cubin", b"code") for kernel in kernels}
    for name, content in files.values():
        (tmp_path / name).write_bytes(content)
    (tmp_path / package.SPEC).write_text(TEXT)
    (tmp_path / package.MANIFEST).write_text(package.manifest(TEXT, [entry], files))
    return tmp_path


def call(ops, rows: int = 1000, arch: int = 90, **keywords) -> RecordingDevice:
    gpu = RecordingDevice(arch)
    ops.scale(gpu.array(rows, 64), gpu.array(64), **keywords)
    return gpu


def test_a_package_serves_every_size_that_its_pattern_fits(folder):
    ops = normgen.load(folder, jit=False)
    assert all(call(ops, rows).log for rows in (1, 7, 100_000))


@pytest.mark.parametrize("change", [{"arch": 80}, {"out_dtype": "f16"}])
def test_any_other_call_compiles_from_the_spec(folder, change):
    with pytest.raises(normgen.CallError, match="jit=False"):
        call(normgen.load(folder, jit=False), **change)
    assert call(normgen.load(folder), **change).log


def _change_manifest(folder, change):
    path = folder / package.MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 0}, "manifest.json was written by"),
        ({"normgen": "0.0.1"}, "manifest.json was written by normgen 0.0.1"),
        ({"spec": "edited"}, "spec.norm has changed"),
    ],
)
def test_a_stale_package_compiles_again_and_says_so_only_if_it_may_not(folder, recwarn, change, cause):
    _change_manifest(folder, change)
    assert not package.read(folder, TEXT).entries
    assert call(normgen.load(folder)).log and not recwarn
    with pytest.warns(RuntimeWarning, match=re.escape(f"{folder}/{cause}")):
        normgen.load(folder, jit=False)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: _change_manifest(path.parent, {"entries": [{"What": []}]}), "is damaged"),
        (lambda path: _change_manifest(path.parent, {"cubins": 1}), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:99]), "is damaged"),
        (lambda path: path.write_text("[" * 100_000), "is damaged (it is nested too deeply)"),
        (lambda path: path.unlink(), "cannot be read (No such file"),
    ],
)
def test_a_damaged_manifest_is_named_and_passed_over(folder, damage, cause):
    damage(folder / package.MANIFEST)
    with pytest.warns(RuntimeWarning, match=re.escape(f"{folder}/manifest.json {cause}")):
        assert call(normgen.load(folder)).log


def test_a_package_without_its_spec_is_named(folder):
    (folder / package.SPEC).unlink()
    with pytest.raises(normgen.SpecError, match=re.escape(f"{folder}: it is a folder with no spec.norm")):
        normgen.load(folder)


def test_a_spec_without_jit_finds_what_was_built_into_the_cache():
    entry, kernels = any_rows()
    cubins.binaries(kernels, 90)
    entries.store_built(inspection.programs_of(normgen.loads(TEXT).scale).op, [entry])
    assert call(normgen.loads(TEXT, jit=False)).log


def test_the_missing_build_line_is_a_line_of_the_language():
    gpu = RecordingDevice()
    x = gpu.allocate(View(DType.BF16, (2, 8, 3, 5), (120, 1, 40, 8)))
    with pytest.raises(normgen.CallError) as raised:
        normgen.loads(TEXT, jit=False).centre(x, G=4)
    line = "build centre(x: bf16[2, 8, 3, 5] channels_last, G = 4)"
    assert line in str(raised.value) and not gpu.log
    assert inspection.programs_of(normgen.loads(f"{TEXT}\n{line}").centre).op.builds


def test_a_deterministic_call_does_not_take_an_ordinary_entry(folder):
    gpu = RecordingDevice()
    found = inspection.call_pass(
        normgen.load(folder).scale, gpu.array(9, 64), gpu.array(64), deterministic=True
    )
    assert found.plan.pattern.deterministic


def test_a_pickled_op_keeps_its_package_while_that_is_there(folder):
    stored = pickle.dumps(normgen.load(folder, jit=False))
    assert call(pickle.loads(stored)).log
    (folder / package.SPEC).unlink()
    with pytest.raises(normgen.CallError, match="jit=False"):
        call(pickle.loads(stored))


@pytest.mark.parametrize(
    ("strides", "keywords", "obstacle"),
    [
        ((1, 8), {}, "the strides or alignment of `x`"),
        ((64, 1), {"out_dtype": "f16"}, "a chosen dtype"),
        ((64, 1), {"deterministic": True}, "`deterministic=`"),
        ((64, 1), {"wrt": ["x"]}, "the gradients of only some inputs"),
    ],
)
def test_no_build_line_is_suggested_where_none_would_help(strides, keywords, obstacle):
    gpu = RecordingDevice()
    x = gpu.allocate(View(DType.F32, (8, 64), strides))
    with pytest.raises(normgen.CallError, match=f"covers {obstacle}.*once with jit=True") as raised:
        normgen.loads(TEXT, jit=False).scale.vjp(x, gpu.array(64), **keywords)
    assert "build" not in str(raised.value)


def test_nor_for_a_derived_op():
    gpu, definition = RecordingDevice(), definition_in(normgen.loads(TEXT, jit=False).scale)
    with pytest.raises(normgen.CallError, match="covers higher derivatives, tangents or `vmap`"):
        normgen.Operator(definition.derived("batched", ("x",)))(gpu.array(2, 8, 64), gpu.array(64))
