"""Large and damaged specs: they check, or are refused with a `SpecError`."""

import gc
import random
import re
import sys
from contextlib import nullcontext

import pytest

from normgen import frontend
from normgen.diagnostics import MAX_ERRORS
from normgen.errors import SpecError
from normgen.frontend import limits
from normgen.ir.graph import walk
from tests.frontend.support import TOUR, checked, op_text, refusal, value_of
from tests.kernels.harness import cases

DEEP = 2000  # beyond Python's recursion limit
CHAIN = limits.MAX_CHAIN + 1
TERMS = limits.MAX_TERMS + 1


def passing_on(formal, arguments):
    """Each function hands the next one four times the axes that it got."""
    calls = (f"fn g{n + 1}(v, {formal}) {{ return g{n}(v, {arguments}) }}\n" for n in range(30))
    return f"fn g0(v, {formal}) {{ return v }}\n" + "".join(calls) + op_text("y = g30(x, D)")


def test_a_large_file_is_refused_unread(tmp_path):
    path = tmp_path / "large.norm"
    path.write_text("#" * limits.MAX_FILE_SIZE)
    assert frontend.check(frontend.read_spec(path)) == {}
    path.write_text("#" * (limits.MAX_FILE_SIZE + 1))
    with pytest.raises(SpecError, match="limit of 1 MiB"):
        frontend.read_spec(path)
    assert "limit of 1 MiB" in refusal(path.read_text())


@pytest.mark.parametrize(
    "text",
    [
        op_text("y = " + "-" * DEEP + "x"),
        op_text("y = " + "exp(" * DEEP + "x" + ")" * DEEP),
        op_text("y = x" + " ** x" * DEEP),
        op_text("y = x" + "[D = 0]" * (DEEP // 2)),
        op_text("y = x" + " + x" * limits.MAX_TOKENS),
        op_text("y = x * " + "9" * 5000),
        op_text("y = x", "x: [D], " + ", ".join(f"p{n}" for n in range(limits.MAX_SIGNATURE))),
        op_text("y = x", f"x: [D, {', '.join(f'A{n}' for n in range(limits.MAX_AXES))}]"),
        op_text(
            "v0 = x\n" + "".join(f"v{n + 1} = v{n} / sum(v{n}, D)\n" for n in range(CHAIN)) + f"y = v{CHAIN}"
        ),
        op_text(f"v = concat({'x, ' * TERMS}L = {' + '.join(['D'] * TERMS)})\ny = x"),
        op_text("y = x", "x: [D], A: axis = size(D)" + " + 1" * 1000) + "\nbuild f()" * 100,
        passing_on("A", "(A A A A)"),
        passing_on("*A", "A, A, A, A"),
    ],
    ids="signs calls powers gathers tokens digits signature axes chain terms sizes factors passed_on".split(),  # noqa: SIM905
)
def test_each_limit_has_one_refusal(text):
    assert re.findall(r"error\[(E\d+)\].*limit of", refusal(text)) == ["E003"]
    assert refusal(text).count("error[") == 1


def test_specs_within_the_limits_check():
    nested = value_of("exp(" * limits.MAX_NESTING + "x" + ")" * limits.MAX_NESTING)
    assert len(walk([nested])) == limits.MAX_NESTING + 1
    assert len(walk([value_of("x" + " + x" * DEEP)])) == DEEP + 1
    assert value_of("(" * DEEP + "x" + ")" * DEEP) is value_of("x")


def test_a_value_reused_at_every_step_stays_one_node():
    steps = [f"v{n + 1} = v{n} * v{n}" for n in range(1000)]
    op = checked("\n".join(["v0 = x", *steps, "y = v1000"]))
    assert len(walk([op.outputs[0].value])) == 1001


def test_a_flood_of_errors_is_cut_short():
    message = refusal("norm a { kind: ? }\n" * 5000)
    assert message.count("error[") == MAX_ERRORS
    assert message.endswith(f"stopped after {MAX_ERRORS} errors")


def _calls_to_check(*spec, is_right=True):
    """A measure of work that no other load on the machine disturbs."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        with nullcontext() if is_right else pytest.raises(SpecError):
            frontend.check(*spec)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    "spec",
    [
        lambda count: "".join(
            f"gather g{n} {{ dim: 1 }}\nbuild g{n}(x: f16[2, 3])\n" for n in range(count // 5)
        ),
        lambda count: op_text("v0 = x\n" + "".join(f"v{n + 1} = v{n} + w\n" for n in range(count)) + "y = x"),
        lambda count: f"fn g({', '.join(f'p{n}' for n in range(4 * count))}) {{ return 1 }}",
        lambda count: (
            f"fn g({', '.join(f'p{n} = 1' for n in range(count))}) {{ return 1 }}\n"
            + op_text("y = x" + " + g()" * count)
        ),
    ],
    ids=["declarations", "statements", "formals", "defaults"],
)
def test_work_grows_in_step_with_the_file(spec):
    frontend.check(spec(5))
    assert _calls_to_check(spec(400)) < 4.5 * _calls_to_check(spec(100))


@pytest.mark.parametrize("lines", ["norm n{0} {{}}\n", "norm n{0} {{}}\nbuild n{0}()\n"])
def test_a_spec_past_a_limit_is_refused_before_its_short_forms_are_checked(lines):
    text = "".join(map(lines.format, range(50)))
    too_deep = op_text("y = " + "-" * (limits.MAX_NESTING + 1) + "x")
    assert "limit of" in refusal(text + too_deep)
    assert _calls_to_check(text + too_deep, is_right=False) < _calls_to_check(text) / 5


def test_a_build_line_takes_work_in_step_with_the_inputs_that_it_splits():
    def work(count):
        inputs = ", ".join(f"x{n}: [(A{n} K)]" for n in range(count))
        header = f"op f({inputs}, K = 2, B: axis = K{' + 1' * 1000}) -> y {{ y = x0 }}\n"
        line = f"build f({', '.join(f'x{n}: [8]' for n in range(count))})"
        return _calls_to_check(header + line)

    assert work(24) < 4.5 * work(6)


def test_a_large_spec_leaves_garbage_collection_on():
    refusal("#" * (limits.MAX_FILE_SIZE // 2) + "\nop")
    assert gc.isenabled()


def test_a_file_that_is_used_again_costs_nothing_more(tmp_path):
    def work(count):
        (tmp_path / "many.norm").write_text("".join(f"fn g{n}(v) {{ return v }}\n" for n in range(count)))
        return _calls_to_check('use "many.norm"\n' * count, "spec", tmp_path / "spec.norm")

    assert work(400) < 4.5 * work(100)


def damaged(declarations, words, rng):
    pieces = re.findall(r"\w+|\.\.\.|\s+|.", "".join(rng.sample(declarations, 2)))
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(pieces))
        alike = [word for word in words if word[0].isalnum() == pieces[at][0].isalnum()]
        change = rng.choice([[], [rng.choice(alike)], [rng.choice(alike)], [pieces[at], rng.choice(words)]])
        pieces[at : at + 1] = change
    return "".join(pieces)


@cases("seed", [0], range(4))
def test_only_spec_errors_come_out_of_damaged_specs(seed):
    rng = random.Random(seed)
    declarations = [f"{text}\n" for text in TOUR.split("\n\n")[:-1]]
    declarations[0] += "build add_norm(x: bf16[?, 4096], weight: none, eps = 1e-6)\n"
    declarations[1] += "build track(x: f16[2, 8, 3] channels_last, peak: [8], G = 2)\n"
    words = sorted(set(re.findall(r"\w+|\.\.\.|<-|->|\*\*|\S", TOUR)))
    words += ["\n", "\0", "\u2212", "\ud800", "1e999", "0", "index", "or", "bool"]
    accepted = 0
    for _ in range(400):
        text = damaged(declarations, words, rng)
        assert not frontend.analyze(text, "spec", None, {}).refusal
        try:
            frontend.check(frontend.expand(text))
            accepted += 1
        except SpecError as error:
            assert str(error).count("error[") == str(error).count("\nhelp: ") > 0, text
    assert 0 < accepted < 200
