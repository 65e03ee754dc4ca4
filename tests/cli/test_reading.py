"""Usage, `check`, `expand` and `explain`, and what every command does with a mistake."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import normgen
from normgen import frontend
from tests.cli.conftest import files_under

COMMANDS = ["compile", "check", "expand", "explain", "verify", "bench", "tune", "export"]


def run_module(*arguments: str, **environment: str) -> subprocess.CompletedProcess:
    folders = filter(None, [str(Path(normgen.__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders), **environment}
    command = [sys.executable, "-m", "normgen", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["frobnicate", "llama"],
        ["compile"],
        ["compile", "llama", "--arch", "hopper"],
        ["check", "llama", "--json"],
        ["bench", "llama", "--for", "x: f32[4, 4]", "--inputs", "a.npz"],
    ],
)
def test_bad_usage_exits_with_2(cli, arguments):
    outcome = cli(*arguments)
    assert outcome.status == 2
    assert "usage: normgen" in outcome.err


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent"], "cannot read absent"),
        (["."], "cannot read ."),
        (["empty"], "declares no op"),
        (["wrong"], "wrong.norm:2:"),
        (["llama", "--op", "add_rms"], "did you mean `add_rms_norm`?"),
    ],
)
def test_a_mistake_gets_a_cause_and_a_fix_and_changes_nothing(cli, project, command, arguments, words):
    (project / "empty.norm").write_text("# nothing yet\n")
    (project / "wrong.norm").write_text("op f(x: [D]) -> y {\n    y = x / sum(x, d)\n}\n")
    before = files_under(project)
    outcome = cli(command, *arguments)
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith("error") and words in outcome.err and "help:" in outcome.err
    assert files_under(project) == before


def test_check_reports_every_error_at_once(cli, project):
    (project / "two.norm").write_text("op f(x: [D]) -> y { y = z }\nop g(x: [D]) -> y { y = foo(x) }\n")
    assert re.findall(r"two.norm:(\d)", cli("check", "two").err) == ["1", "2"]


def test_a_spec_is_found_with_or_without_its_suffix(cli, project):
    (project / "small").mkdir()
    assert cli("check", "small").out == cli("check", "small.norm").out == "small.norm: 2 ops, no errors\n"


def test_std_is_the_whole_library(cli):
    assert cli("check", "std").out == f"std: {len(dir(normgen.std))} ops, no errors\n"


def test_a_line_that_fits_only_some_ops_points_to_the_op_option(cli):
    outcome = cli("check", "small", "--for", "x: f16[4, 8]")
    assert outcome.status == 1
    assert "--op" in outcome.err
    assert cli("check", "small", "--for", "x: f16[4, 8]", "--op", "scale").status == 0


def test_expand_prints_a_spec_of_ops(cli, project):
    (project / "short.norm").write_text("norm a { kind: rms }\ngather b { dim: 1 }\n")
    text = cli("expand", "short").out
    assert re.findall(r"^(op|norm|gather) (\w+)", text, re.MULTILINE) == [("op", "a"), ("op", "b")]
    assert list(frontend.check(text)) == ["a", "b"]
    assert list(frontend.check(cli("expand", "short", "--op", "b").out)) == ["b"]


def test_text_that_the_terminal_lacks_is_escaped(project):
    (project / "greek.norm").write_text("# \u03bc\nnorm a { kind: rms }\n", "utf-8")
    done = run_module("expand", "greek", PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, r"# \u03bc")


def test_explain_shows_each_pass(cli):
    outcome = cli("explain", "llama", "--for", "x: bf16[64, 256], weight: f32", "--arch", "sm_80")
    assert outcome.status == 0
    costs, forward, training, backward = re.split(r"\n  (?:forward|training forward|backward)\n", outcome.out)
    assert re.search(r"\n  forward .* us .* us .* 1 +132 kB +132 kB +0 B +0 B\n", costs)
    assert "weight: f32[D]" in forward and "rsqrt" in forward and "saves:" not in forward
    assert "saves:  saved." in training
    assert "d.weight: f32[D]" in backward
    for section in (forward, training, backward):
        assert "schedule for sm_80" in section
        assert re.search(r"blocks? of \d+ threads.* \d+ registers", section)


@pytest.mark.parametrize("command", ["verify", "bench", "tune"])
def test_a_missing_gpu_is_an_error_and_no_traceback(project, command):
    done = run_module(command, "llama", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: no GPU")
    assert "Traceback" not in done.stderr


def test_a_file_of_functions_can_be_checked_and_not_compiled(cli, project):
    (project / "common.norm").write_text("fn halved(v) { return v / 2 }\n")
    assert "no errors" in cli("check", "common.norm").out
    assert "declares no op" in cli("compile", "common.norm").err
