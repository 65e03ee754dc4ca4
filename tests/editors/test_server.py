"""`normgen lsp`, as an editor meets it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import normgen
from normgen import frontend
from tests.editors.client import Editor

pytest.importorskip("pygls")
pytestmark = pytest.mark.xdist_group("lsp")

ERRORS = Path(__file__).parents[1] / "frontend" / "errors"
SPEC = """\
fn unit(v, A) { length = l2(v, A); return v / length }

op f(x: [N, (G K)], table: [V, D], ids: int[N], scale: f32[G] = 1, G = 4, eps = 1e-6)
        -> (y, rows: [N, D], flat: bf16) {
    mean = mean(x, K)  # mean
    top = argmax(x, K)
    half = f16(x * eps)
    rows = table[V = ids]
    y = unit(x, K) * scale + mean + top + half
    flat = unit(cast(mean, x), G) * x
}
"""


@pytest.fixture(scope="module")
def editor():
    yield (editor := Editor())
    assert editor.quit() == 0


@pytest.fixture
def uri(editor, tmp_path):
    yield (uri := (tmp_path / "my spéc.norm").as_uri())
    editor.notify("textDocument/didClose", textDocument={"uri": uri})


def place(found):
    start, end = found["range"]["start"], found["range"]["end"]
    return start["line"], start["character"], end["line"], end["character"]


def test_errors_come_and_go_as_you_type(editor, uri):
    assert editor.open(uri, SPEC) == []
    for length in range(0, len(SPEC), 7):
        editor.type(uri, SPEC[:length])
    (error,) = editor.errors(uri, editor.type(uri, SPEC.replace("* scale", "* scal")))
    assert (error["code"], error["severity"], place(error)) == ("E011", 1, (8, 21, 8, 25))
    assert error["message"] == "unknown name `scal`\nhelp: did you mean `scale`?"
    editor.notify("textDocument/didClose", textDocument={"uri": uri})
    assert editor.errors(uri) == []
    assert editor.open(uri, SPEC) == []


def test_each_kind_of_error_is_where_check_puts_it(editor):
    for path in ERRORS.glob("*.norm"):
        with pytest.raises(normgen.SpecError) as raised:
            normgen.load(path)
        wanted = re.findall(r"error\[(\w+)\]: .*\n *--> .*:(\d+):(\d+)\n", str(raised.value))
        found = editor.open(path.as_uri(), path.read_text("utf-8"))
        editor.notify("textDocument/didClose", textDocument={"uri": path.as_uri()})
        assert [(e["code"], str(place(e)[0] + 1), str(place(e)[1] + 1)) for e in found] == wanted


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_ranges_hold_with_any_line_ends(editor, uri, end):
    text = "\ufeff# μ \u2028 \f 😀\nop f(x: [N]) -> y {\n    y = x + oops\n}\n".replace("\n", end)
    assert list(map(place, editor.open(uri, text))) == [(2, 12, 2, 16)]
    assert place(editor.hover(uri, 2, 8)) == (2, 8, 2, 9)


@pytest.mark.parametrize("encoding, width", [("utf-8", 3 + 4), ("utf-16", 1 + 2), ("utf-32", 1 + 1)])
def test_columns_count_in_the_editor_s_units(tmp_path, encoding, width):
    (tmp_path / "😀.norm").write_text("")
    editor, uri = Editor([encoding]), (tmp_path / "a.norm").as_uri()
    text = '\ufeffuse "😀.norm"; op f(x: [N]) -> y { y = x + oops }'
    start = text.index("oops") - 2 + width
    try:
        assert editor.capabilities["positionEncoding"] == encoding
        assert list(map(place, editor.open(uri, text))) == [(0, start, 0, start + 4)]
        assert place(editor.hover(uri, 0, start - 4)) == (0, start - 4, 0, start - 3)
    finally:
        assert editor.quit() == 0


def test_an_error_in_a_used_file_shows_at_the_line_that_leads_there(editor, uri, tmp_path):
    (tmp_path / "middle.norm").write_text('use "inner.norm"\nfn g(v, A) { return h(v, A) }')
    (inner := tmp_path / "inner.norm").write_text("\r\nfn h(v, A) { return oops }")
    (error,) = editor.open(uri, 'use "middle.norm"\nop f(x: [N], w: [D]) -> y { y = g(x, D) }')
    (related,) = error["relatedInformation"]
    assert place(error) == (0, 0, 0, 17) and "inner.norm:2: unknown name `oops`" in error["message"]
    assert (related["location"]["uri"], place(related["location"])) == (inner.as_uri(), (1, 20, 1, 24))

    assert editor.open(inner.as_uri(), "fn h(v, A) { return v - sum(v, A) }") == []  # not saved
    (error,) = editor.errors(uri)
    assert (error["code"], place(error)) == ("E015", (1, 32, 1, 39))
    editor.type(inner.as_uri(), "fn h(v, A) { return v }")
    assert editor.errors(uri) == []
    editor.notify("textDocument/didClose", textDocument={"uri": inner.as_uri()})
    assert editor.errors(uri)[0]["code"] == "E011"


def test_a_missing_file_is_found_once_it_is_saved(editor, uri, tmp_path):
    assert editor.open(uri, 'use "later.norm"')[0]["code"] == "E027"
    (later := tmp_path / "later.norm").write_text("")
    editor.notify("textDocument/didSave", textDocument={"uri": later.as_uri()})
    assert editor.errors(uri) == []


def test_a_buffer_with_no_file_can_use_only_std(editor):
    assert editor.open("untitled:1", "use std\nop f(x: [D]) -> y { y = rms(x, D) }") == []
    (error,) = editor.errors("untitled:1", editor.type("untitled:1", 'use "a.norm"'))
    assert "can only `use std`" in error["message"]


@pytest.mark.parametrize(
    "line, before, shown",
    [
        (2, "op f(", "x: float[N, (G K)]"),
        (2, "op f(x: [", "N: axis"),
        (4, "    ", "mean: f32[N, G]"),
        (5, "    ", "top: i64[N, G]"),
        (6, "    ", "half: f16[N, G, K]"),
        (6, "    half = f16(x * ", "eps: float"),
        (7, "    rows = ", "table: any[V, D]"),
        (7, "    rows = table[V = ", "ids: int[N]"),
        (8, "    y = unit(", "x: float[N, (G K)]"),
        (8, "    y = unit(x, K) * ", "scale: f32[G]"),
        (8, "    ", "y: like(x)[N, G, K]"),
        (9, "    ", "flat: bf16[N, G, K]"),
        (0, "fn unit(v, A) { ", "length: f32[N, G]\nlength: f32[N]"),
        (4, "    mean = ", None),
        (4, "    mean = mean(x, K)  # ", None),
        (99, "", None),
    ],
)
def test_a_hover_gives_the_dtype_and_axes(editor, uri, line, before, shown):
    editor.open(uri, SPEC)
    found = editor.hover(uri, line, len(before))
    assert (found and found["contents"]["value"].split("```")[1].removeprefix("norm").strip()) == shown


def test_a_hover_is_of_the_latest_text_even_if_that_has_errors(editor, uri):
    editor.open(uri, SPEC)
    editor.type(uri, "op f(x: [N, D]) -> y {\n    s = sum(x, N)\n    y = s +* 2\n    z = oops")
    assert "s: f32[D]" in editor.hover(uri, 1, 4)["contents"]["value"]


def test_a_huge_file_is_refused_and_the_server_goes_on(editor, uri):
    (error,) = editor.open(uri, "#" * 2**21)
    assert "over the limit of 1 MiB" in error["message"]
    assert editor.hover(uri, 0, 5) is None
    assert len(editor.errors(uri, editor.type(uri, "op f $\n" * 500))) == 100


def test_no_start_of_a_spec_trips_the_analysis():
    for length in range(len(SPEC)):
        analysis = frontend.analyze(SPEC[:length], "spec", None, {})
        spans = [
            *(each.span for each in analysis.diagnostics.mistakes),
            *(span for span, _ in analysis.names),
        ]
        assert not analysis.refusal and all(0 <= span.start <= span.end <= length for span in spans)


def test_without_pygls_it_names_the_extra():
    code = "import sys; sys.modules['pygls'] = None; from normgen.cli import main; sys.exit(main(['lsp']))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, input="")
    assert (done.returncode, done.stdout) == (1, "")
    assert "the extra `lsp`" in done.stderr and "Traceback" not in done.stderr
