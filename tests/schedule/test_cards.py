"""Plans for cards other than the H100."""

import pytest

from benchmarks.rows.plans import jobs_of
from benchmarks.rows.table import ROWS
from normgen import pipeline
from normgen.explain.floor import least_bytes
from normgen.schedule.int_expr import evaluate, gpu_symbols
from normgen.schedule.pattern import classify
from normgen.schedule.profiles.cards import CARDS
from normgen.schedule.target import Target
from tests.kernels.harness import cases

ROW_OF = {row.name: row for row in ROWS}
UNTIMED = ["T4", "A10", "L4", "A100", "RTX 4090", "DGX Spark"]


@cases(
    "card, name",
    [
        ("T4", "bn 64x256x56x56 bf16"),
        ("A10", "rms 1024x65536 bf16"),
        ("L4", "inorm 2x32x96x96x96 f16"),
        ("A100", "bn 128x512x14x14 f16 nhwc"),
        ("RTX 4090", "embed_ln 64x512 of 30522x768 bf16"),
        ("DGX Spark", "gn_silu 16x320x64x64 bf16 nhwc"),
    ],
    UNTIMED,
    list(ROW_OF),
)
def test_no_plan_that_the_tuner_knows_moves_much_less(card, name):
    target = Target.of(*CARDS[card])
    for job in jobs_of(ROW_OF[name]).values():
        pattern = classify(job.program, job.geometry)

        def moved(knobs, job=job, pattern=pattern):
            plan = pipeline.build(job.program, pattern, target, knobs)
            return evaluate(plan.cost.moved_bytes, pattern.measure(job.geometry) | gpu_symbols(target.sms))

        if (usual := moved({})) > 1.15 * least_bytes(job):
            assert usual <= 1.15 * min(map(moved, pipeline.candidates(job.program, pattern, target)))


@pytest.mark.parametrize(
    "arch, card, shared_kb, threads",
    [
        (88, "Jetson Orin", 100, 1536),
        (89, "RTX 4090", 100, 1536),
        (107, "B200", 228, 1024),
        (110, "Jetson Thor", 228, 1536),
        (121, "DGX Spark", 100, 1536),
        (130, "DGX Spark", 64, 1024),
    ],
)
def test_an_architecture_has_its_limits_and_the_nearest_cards_speed(arch, card, shared_kb, threads):
    target = Target.of(arch)
    assert (target.profile, target.limits[:2]) == (CARDS[card].profile, (shared_kb, threads))
