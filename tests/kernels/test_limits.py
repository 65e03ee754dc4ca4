"""Ops at the limits of the language go through the whole compiler, and give code in step with their size."""

import pytest

import normgen
from normgen import pipeline
from normgen.frontend import limits
from normgen.ir.dtypes import DType
from normgen.runtime.inspection import programs_of, vjp_passes
from normgen.schedule.lowering.bands import bands
from tests.kernels.data import indices, normal, positive
from tests.kernels.harness import cases, check, load, thorough
from tests.runtime.recording import RecordingDevice


def chain(step: str, count: int) -> str:
    """An op of `count` statements. In `step`, `{v}` is the value before and `{n}` a number of its own."""
    lines = [f"v{n + 1} = {step.format(v=f'v{n}', n=n + 2)}" for n in range(count)]
    return "\n".join(["op long(x: [N, D], w: [D], i: int[D]) -> y {", "v0 = x", *lines, f"y = v{count}", "}"])


def planned(spec: str, rows: int = 64, width: int = 256):
    """The launches of `vjp` and its pullback, which are also run on a device that only records them."""
    gpu, op = RecordingDevice(), load(spec)
    made = {"ids": (rows,), "x": (rows, width), "w": (width,), "i": (width,)}
    inputs = [
        gpu.array(*made[tensor.name], dtype=DType.I64 if tensor.dtype == "int" else DType.F32)
        for tensor in programs_of(op).op.inputs
    ]
    y, pullback = op.vjp(*inputs)
    pullback(y)
    launches = [step for found in vjp_passes(op, *inputs) for step in found.plan.steps]
    assert {launch.kernel.name for launch in launches} <= {entry[0] for entry in gpu.log}
    assert all(launch.shared_bytes <= gpu.target.shared_per_block(1) for launch in launches)
    return launches


def code_size(spec: str, **sizes: int) -> int:
    return sum(len(launch.kernel.source) for launch in planned(spec, **sizes))


# Each with about the most steps that the limits on tokens and chains allow.
STEPS = {
    "functions": ("tanh({v}) + w", 1100),
    "a value used twice": ("{v} * {v}", 1600),
    "reductions side by side": ("{v} + x * sum(exp(x * {n}), D)", 500),
    "reductions across rows": ("{v} + exp(w * {n}) / sum(exp(x * {n}), N)", 400),
    "norms": ("({v} - mean({v}, D)) * rsqrt(var({v}, D)) * w", limits.MAX_CHAIN),
    "rows and columns": ("{v} / sum({v}, D) / sum({v}, N)", limits.MAX_CHAIN),
    "gathers": ("{v}[D = i]", limits.MAX_CHAIN),
    "shifts": ("{v}[D = index(D) + {n} else 0] + {v}", limits.MAX_CHAIN),
    "gathers and reductions": ("{v}[D = i] / sum({v}, D)", limits.MAX_CHAIN),
}


@cases("name", ["functions", "reductions across rows", "gathers", "shifts"], STEPS)
def test_code_grows_in_step_with_the_op(name):
    step, _ = STEPS[name]
    assert code_size(chain(step, 48)) < 3.7 * code_size(chain(step, 16))


@thorough
@pytest.mark.parametrize("name", ["functions", "reductions side by side", "norms", "shifts"])
def test_the_longest_op(name):
    step, most = STEPS[name]
    assert code_size(chain(step, most)) < 1.5 * most / 16 * code_size(chain(step, 16))


def test_nested_concats_do_not_double_the_code_at_each_level():
    def nested(levels):
        lines = (f"v{n + 1} = concat(v{n}, exp(v{n}), A{n + 1} = A{n} + A{n})\n" for n in range(levels))
        return f"op f(x: [N, A0]) -> y: [N, A{levels}] {{ v0 = x\n{''.join(lines)} y = v{levels} }}"

    assert code_size(nested(16), width=1) < 3 * code_size(nested(8), width=1)


def longest_kernel(spec: str) -> str:
    return max((launch.kernel.source for launch in planned(spec)), key=len)


@pytest.mark.parametrize(
    ("term", "count"),
    [
        pytest.param("sum(exp(x * {}), D)", 150, marks=thorough),
        ("cumsum(x * {}, D)", 70),
        pytest.param("x[D = argmax(x * {}, D)]", 140, marks=thorough),
    ],
)
def test_no_kernel_grows_with_a_wide_op(term, count):
    """NVRTC's time grows with the square of a kernel."""
    short, long = (
        chain(" + ".join(["x", *(f"detach({term.format(n + 2)})" for n in range(terms))]), 1)
        for terms in (count, 2 * count)
    )
    assert len(longest_kernel(long)) < 1.3 * len(longest_kernel(short))


def test_a_long_sum_reads_its_element_once_and_is_not_unrolled():
    source = planned(chain("x" + " + x" * 2000, 1))[0].kernel.source
    assert source.count("x[j]") == 1 and "#pragma unroll 1" in source


def test_a_weight_that_is_used_at_every_step_needs_few_sums():
    launches = planned(chain("tanh({v} * w)", 100))
    assert max(launch.kernel.source.count("ng::Sum<") for launch in launches) <= 17


@pytest.mark.parametrize(
    ("step", "count"),
    [
        ("tanh({v} * w + x) * 0.5", 20),
        ("{v} * 0.5 + x * w / l2(x, D) + sum(x * {n}, N) * w", 18),
        pytest.param("{v} * 0.5 + x * w", 270, marks=thorough),
        pytest.param("{v} * 0.5 + x * mean(x * w + {n}, D)", 140, marks=thorough),
        pytest.param("{v} * 0.5 + cumsum(x * {n}, D) + x[D = index(D) + {n} else 0]", 50, marks=thorough),
    ],
    ids=["shared sums", "shared sums among reductions", "rolled loops", "reductions", "scans and picks"],
)
def test_a_long_op_is_right(device, step, count):
    check(device, chain(step, count), positive((3, 128)), positive(128), indices(128, 128))


def test_a_window_is_bounded_before_any_memory_is_taken():
    op = load("op f(x: [D], P: axis = 3) -> y { y = mean(x[D = index(D) + index(P) else 0], P) }")
    with pytest.raises(normgen.CallError, match=r"over `D` and `P` .* limit of 2\^48; make `P` smaller"):
        op(normal(8), P=2**45 + 1)


def test_a_chain_of_scatters_through_buckets():
    sizes = {"rows": 16384, "width": 256}
    short, long = (
        chain("tanh({v}[N = ids])", count).replace("i: int[D]", "ids: int[N]") for count in (5, 20)
    )
    assert code_size(long, **sizes) < 5.5 * code_size(short, **sizes)


def test_the_deepest_expression():
    depth = limits.MAX_NESTING - 1
    assert planned(chain("exp(" * depth + "{v} * w" + ")" * depth, 1))


def test_the_longest_signature(device):
    names = [f"x{n}" for n in range(limits.MAX_SIGNATURE - 1)]
    spec = f"""op wide({", ".join(f"{name}: [N, D]" for name in names)}) -> y {{
        h = {" + ".join(f"{name} * {n + 1}" for n, name in enumerate(names))}
        y = h - mean(h, D)
    }}"""
    check(device, spec, *(normal((3, 8)) for _ in names))


def test_too_many_arguments_are_refused_before_any_launch(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_ARGUMENTS", 2)
    with pytest.raises(normgen.CallError, match="over CUDA's limit of 2; pass dense arrays"):
        planned(chain("{v} * w * 77", 1))


@pytest.mark.parametrize(
    "step, count",
    [
        ("x + {v} / (sum(abs({v}), D) + {n}) * w", 13),
        pytest.param(
            "where(x > 1, {v}[D = index(D) + {n} else 0], w) * 0.5 + {v}[D = i] * 0.25", 7, marks=thorough
        ),
        pytest.param("x + {v}[D = i] / max({v}, D) / sum({v} * {v}, N)", 13, marks=thorough),
    ],
    ids=["reductions", "gathers", "both"],
)
def test_an_op_that_is_cut_into_bands_is_right(device, step, count):
    spec = chain(step, count)
    assert any(bands(output.value for output in programs_of(load(spec)).op.outputs).values())
    check(device, spec, positive((5, 16)), positive(16), indices(16, 16))
