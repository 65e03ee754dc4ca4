from benchmarks import report
from benchmarks.reporting.results import BEST_PEER, collect
from benchmarks.rows.table import ROWS, SWEEP

ROW = ROWS[0].name


def run(row: str = ROW, **times: float | None) -> list[dict]:
    return [{"row": row, "pass": "fwd", "who": who, "us": time} for who, time in times.items()]


def test_runs_meet_only_as_ratios_to_normgen():
    slow_gpu, fast_gpu = run(normgen=100, copy=80, quack=125), run(normgen=10, copy=5, eager=20)
    cells = collect([slow_gpu, fast_gpu])
    assert cells[ROW, "fwd"].ratio(BEST_PEER, "copy") == 2.5
    assert report.page(cells)["Forward"][1] == [ROW, "5.0", "10.0", "125.0† quack", "2.00", "0.80"]


def test_losses_are_listed_worst_first_and_a_failure_is_one():
    first, second, third, fourth = (row.name for row in ROWS[:4])
    earlier = run(first, normgen=11, eager=10) + run(second, normgen=9, eager=10)
    earlier += run(third, normgen=20, eager=10) + run(fourth, normgen=1, eager=10)
    table = report.losses_table(collect([earlier, run(fourth, normgen=None)]))
    assert [line[0] for line in table[1:]] == [f"{name} fwd" for name in (fourth, third, first)]


def test_the_sweep_lists_large_cells_worst_first():
    records = run("ln 1x8 bf16", normgen=9, copy=1)
    records += run("ln 1048576x17 bf16", normgen=3, copy=2) + run("ln 1048576x32 bf16", normgen=5, copy=2)
    assert [line[:2] for line in report.sweep_table(collect([records]))[1:]] == [
        ["ln 1048576x32 bf16 fwd", "2.50"],
        ["ln 1048576x17 bf16 fwd", "1.50"],
    ]


def test_no_two_rows_share_a_name():
    assert len({row.name for row in ROWS + SWEEP}) == len(ROWS + SWEEP)


def test_estimates_and_warnings_are_scored_against_the_clock():
    cells = {  # the clock, the estimate and the warnings, at a floor of 100
        "close": (110, 140, []),
        "far": (200, 130, []),
        "slow and warned": (300, 290, ["why"]),
        "slow and quiet": (260, 190, []),
        "fast and warned": (120, 210, ["why"]),
    }
    records = [
        run(name, normgen=clock)[0] | {"estimated_us": estimate, "floor_us": 100, "warnings": warnings}
        for name, (clock, estimate, warnings) in cells.items()
    ]
    *_, misses, scores = report.summary(collect([records]))
    assert [line[1:] for line in scores[1:]] == [["3", "5"], ["1", "2"], ["1", "2"]]
    assert [(line[0], line[-1]) for line in misses[1:]] == [
        ("far fwd", "estimate"),
        ("slow and quiet fwd", "no warning"),
        ("fast and warned fwd", "estimate, false warning"),
    ]
