"""Integer operators, and the functions that have PyTorch's of the same name."""

from itertools import product

import numpy as np
import pytest
import torch

from tests.kernels import data
from tests.kernels.harness import check, load, run

INTEGERS = [-(2**63), -(2**40) - 1, -65, -8, -3, -1, 0, 1, 2, 5, 8, 63, 64, 2**33, 2**63 - 1]
OPERATORS = {
    "//": np.floor_divide,
    "%": np.remainder,
    "<<": np.left_shift,
    ">>": np.right_shift,
    "&": np.bitwise_and,
    "|": np.bitwise_or,
    "^": np.bitwise_xor,
}


def test_integer_operators_give_what_numpy_does(device):
    a, b = np.array(list(product(INTEGERS, INTEGERS))).T.copy()
    lines = [f"y{number} = a {operator} b" for number, operator in enumerate(OPERATORS)] + ["y7 = ~a"]
    outputs = ", ".join(f"y{number}: i64" for number in range(len(lines)))
    spec = f"op f(a: int[N], b: int[N]) -> ({outputs}) {{ {'; '.join(lines)} }}"
    with np.errstate(all="ignore"):
        wanted = [*(form(a, b) for form in OPERATORS.values()), ~a]
    np.testing.assert_array_equal(run(device, spec, a, b), wanted)
    np.testing.assert_array_equal(load(spec)(a, b), wanted)


@pytest.mark.parametrize(
    "expression",
    ["a | a >> 1 & 6 ^ 3", "1 + a << 2 + 1", "-a // 4 * 3 % 5", "~a & 7 == 2", "a % -3 - a // -3", "a<<1<-a"],
)
def test_integer_operators_bind_as_in_python(expression):
    a = np.arange(-20, 20)
    found = load(f"op f(a: int[N]) -> y: i64 {{ y = {expression} }}")(a)
    assert found.tolist() == [eval(expression, {"a": each}) for each in a.tolist()]


FUNCTIONS = {
    "sin(x)": torch.sin,
    "cos(x)": torch.cos,
    "log1p(x * x)": lambda x: torch.log1p(x * x),
    "expm1(x)": torch.expm1,
    "sign(x) * x": lambda x: torch.sign(x) * x,
    "leaky_relu(x, 0.2)": lambda x: torch.nn.functional.leaky_relu(x, 0.2),
    "softmax(x, D)": lambda x: x.softmax(1),
    "log_softmax(x, N)": lambda x: x.log_softmax(0),
    "logsumexp(x, N, D) + x": lambda x: x.logsumexp((0, 1)) + x,
}


@pytest.mark.parametrize("expression", FUNCTIONS)
def test_a_function_and_its_gradient(device, expression):
    spec, x, dy = (
        f"op f(x: [N, D]) -> y {{ y = {expression} }}",
        data.normal((6, 40)),
        data.normal((6, 40), "f64"),
    )
    x[0, :3] = 0, 1e-20, -1e-9
    check(device, spec, x)
    y, pullback = load(spec).vjp(x.astype(float))
    source = torch.tensor(x.astype(float), requires_grad=True)
    wanted = FUNCTIONS[expression](source)
    np.testing.assert_allclose(y, wanted.detach(), rtol=1e-12)
    np.testing.assert_allclose(
        pullback(dy).x, *torch.autograd.grad(wanted, source, torch.tensor(dy)), rtol=1e-9
    )


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("width", [3, 40_000])
def test_infinities_among_the_logits(device, name, width):
    x = np.full((5, width), -np.inf, "f")
    x[1, -1], x[2, :2], x[3, 1], x[4, :2] = 2, (1e30, -1e30), np.inf, (0, np.nan)
    spec = f"op f(x: [N, D]) -> y: {'[N]' if name == 'logsumexp' else '[N, D]'} {{ y = {name}(x, D) }}"
    wanted = getattr(torch, name)(torch.tensor(x), 1)
    np.testing.assert_allclose(run(device, spec, x)[0], wanted)
    np.testing.assert_allclose(load(spec)(x), wanted)


def test_sine_and_cosine_of_large_angles(device):
    x = data.normal(2000) * 5e6
    sine, cosine = run(device, "op f(x: [N]) -> (s, c) { s = sin(x); c = cos(x) }", x)
    np.testing.assert_allclose([sine, cosine], [np.sin(x.astype(float)), np.cos(x.astype(float))], rtol=5e-7)


def test_the_sign_of_nan_is_zero(device):
    (y,) = run(device, "op f(x: [N]) -> y { y = sign(x) }", data.array([np.nan, -np.inf, -0.0, 1e-45]))
    assert y.tolist() == [0, -1, 0, 1]


@pytest.mark.parametrize("power", [-2.0, -1.75, -0.75, 0.0, 0.3, 1.0, 2.0, 2.5])
def test_a_power_of_a_statistic(device, power):
    x = np.exp(data.normal((20_000, 2)) * 14)
    x[:4] = [[0], [-3], [np.inf], [np.nan]]
    check(device, "op f(x: [N, D], p) -> y: [N] { y = max(x, D) ** p }", x, p=power, backward=False)
