"""The files that `normgen export` writes, and the example program."""

import re
from pathlib import Path

import pytest

from normgen.cli import main
from tests.devices import can_emulate, has_gpu
from tests.export.conftest import export, needs_nvcc
from tests.export.libraries import EmulatedLibrary, run

EXAMPLE = Path(__file__).parents[2] / "examples" / "export"
DOUBLE = "op twice(x: [N]) -> y { y = 2 * x }\n"


def launchers(header: Path) -> list[str]:
    """The plain ones."""
    return re.findall(r"^normgen_status (\w+(?<!_strided))\($", header.read_text(), re.M)


@needs_nvcc
def test_the_example_builds_with_nvcc_alone_and_runs_on_a_gpu(tmp_path):
    folder = export(tmp_path, (EXAMPLE / "norms.norm").read_text())
    arch = re.search(r"sm_\d+", (folder / "rms_norm.h").read_text())[0]
    program = tmp_path / "rms_norm"
    run("nvcc", f"-arch={arch}", "-I", folder, EXAMPLE / "main.cpp", folder / "rms_norm.cu", "-o", program)
    if has_gpu():
        assert "dweight: 1024 of 1024" in run(program)


@pytest.mark.skipif(not can_emulate(), reason="needs g++ on x86-64 Linux")
def test_the_example_runs_on_the_emulator(tmp_path):
    folder = export(tmp_path, (EXAMPLE / "norms.norm").read_text(), "--arch", "sm_90")
    library = EmulatedLibrary(folder, EXAMPLE / "main.cpp")
    assert (library.code.main(), library.faults) == (0, [])


@needs_nvcc
def test_no_name_or_comment_in_a_spec_breaks_c_or_cuda(tmp_path):
    spec = """
        op math(workspace: [t, I], stream: [I], new: i32[t], size_I: [], I = 8, sms = 0.5, EOF = 1) -> steps {
            steps = workspace * stream * sms * EOF + new + size_I + I  # */ \\
        }
        build math(workspace: f32[3, 8])
    """
    folder = export(tmp_path, spec, "--arch", "sm_80")
    (source,) = folder.glob("*.cu")
    run("nvcc", "-arch=sm_80", "-I", folder, "-c", source, "-o", tmp_path / "kernels.o")
    (tmp_path / "caller.c").write_text(
        f'#include <complex.h>\n#include <stdio.h>\n#include "{source.stem}.h"\n'
    )
    run("gcc", "-std=c99", "-Wall", "-Werror", "-fsyntax-only", "-I", folder, tmp_path / "caller.c")


def test_dtypes_and_memory_orders_get_launchers_of_their_own(tmp_path):
    lines = ["f32[2, 3, 4, 5]", "f16[2, 3, 4, 5]", "f16[2, 3, 4, 5] channels_last", "f32[2, 3, 4, 6]"]
    spec = "op copied(x: [N, C, ...]) -> y { y = detach(x) }\n"
    header = export(tmp_path, spec, *(f"--for=x: {line}" for line in lines)) / "copied.h"
    assert launchers(header) == [
        "copied_f32_forward",
        "copied_f16_forward",
        "copied_f16_channels_last_forward",
    ]
    assert "f16[size_N][size_0][size_1][size_C]" in header.read_text()


def test_several_archs_share_a_launcher(tmp_path):
    folder = export(tmp_path, DOUBLE, "--arch", "sm_80", "--arch", "sm_90", "--for", "x: f32[64]")
    assert launchers(folder / "twice.h") == ["twice_forward", "twice_training_forward", "twice_backward"]
    assert set(re.findall(r"gpu.arch == (\d+)", (folder / "twice.cu").read_text())) == {"80", "90"}


def test_forward_only_leaves_out_the_other_passes(tmp_path):
    folder = export(tmp_path, DOUBLE, "--forward-only")
    assert launchers(folder / "twice.h") == ["twice_forward"]
    assert not re.search("training|backward", (folder / "twice.cu").read_text())


def test_a_second_export_replaces_its_own_files_and_no_others(tmp_path):
    folder = export(tmp_path, DOUBLE)
    (folder / "mine.cpp").write_text("")
    export(tmp_path, DOUBLE.replace("twice", "again"))
    assert {path.name for path in folder.glob("*.c*")} == {"again.cu", "mine.cpp"}


def test_an_arch_that_is_too_old(tmp_path, capsys):
    assert main(["export", str(EXAMPLE / "norms"), "--arch", "sm_70", "-o", str(tmp_path)]) == 1
    assert "sm_70 is too old" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_manual_shows_the_real_declaration_and_call(tmp_path):
    manual = (EXAMPLE.parents[1] / "docs" / "export.md").read_text()
    header = export(tmp_path, (EXAMPLE / "norms.norm").read_text()) / "rms_norm.h"
    assert re.search("```c\n(.*?)```", manual, re.S)[1] in header.read_text()
    assert re.search("```cpp\n(.*?)```", manual, re.S)[1] in (EXAMPLE / "main.cpp").read_text()
