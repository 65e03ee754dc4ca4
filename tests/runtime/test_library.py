"""Loading specs, and what importing costs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import normgen
from tests.runtime.specs import TEXT, numbers, ops


def test_a_file_gives_its_ops_in_order(tmp_path):
    (tmp_path / "ops.norm").write_text(TEXT)
    loaded = normgen.load(tmp_path / "ops.norm")
    assert list(loaded)[:2] == ["scale", "add_norm"]
    assert loaded["scale"] is loaded.scale
    assert_array_equal(loaded.scale(numbers(4)), numbers(4) * 2)


def test_names_that_python_reserves():
    op = normgen.loads("op class(self: [N], lambda = 3) -> y { y = self * lambda }")["class"]
    y, pullback = op.vjp(self=numbers(4), **{"lambda": 2})
    assert_array_equal(pullback(y).self, numbers(4) * 4)


def test_a_misspelt_op():
    with pytest.raises(AttributeError, match="did you mean `scale`"):
        _ = ops.scal
    with pytest.raises(AttributeError, match="no op 'rms'"):
        _ = normgen.std.rms


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (normgen.load, "missing.norm", "missing.norm"),
        (normgen.load, TEXT, "use `loads`"),
        (normgen.load, None, "takes a path"),
        (normgen.loads, b"op", "not bytes"),
        (normgen.loads, "op f(", "error"),
    ],
    ids=["missing", "text", "none", "bytes", "syntax"],
)
def test_what_is_no_spec(function, argument, message):
    with pytest.raises(normgen.SpecError, match=message):
        function(argument)


def test_std_lists_exactly_the_ops_of_its_files():
    declared = [
        name for path in Path(normgen.std.__file__).parent.glob("*.norm") for name in normgen.load(path)
    ]
    assert dir(normgen.std) == sorted(declared)
    assert normgen.std.rms_norm is normgen.std.rms_norm


def test_nothing_heavy_is_imported_before_it_is_needed():
    script = """
import sys, normgen
assert not {"numpy", "lark"} & set(sys.modules)
import numpy
normgen.std.rms_norm(numpy.ones(4))
normgen.synchronize()
assert not {"cupy", "torch", "jax"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_examples_of_the_manual_run():
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert_array_equal(names["dw"], names["grads"].weight)
    assert names["dw"].all()
