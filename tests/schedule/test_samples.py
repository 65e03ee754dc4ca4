"""The kernels in generated/samples are today's. `python -m tests.schedule.test_samples` renews them."""

from pathlib import Path

from normgen import std
from tests.schedule.planning import planned, tensor

FOLDER = Path(__file__).parents[2] / "generated" / "samples"


def samples():
    layer_norm = planned(std.layer_norm, x=tensor(8192, 4096), weight=tensor(4096), bias=tensor(4096))
    group_norm = planned(std.group_norm, x=tensor(16, 320, 64, 64), weight=tensor(320), bias=tensor(320))
    kernels = [kernel for direction in (*layer_norm, group_norm[0]) for kernel in direction.plan.kernels]
    return {f"{kernel.name}.cu": kernel.source for kernel in kernels}


def test_the_samples_are_fresh():
    assert {path.name: path.read_text() for path in FOLDER.iterdir()} == samples(), __doc__


if __name__ == "__main__":
    for stale in FOLDER.iterdir():
        stale.unlink()
    for name, source in samples().items():
        (FOLDER / name).write_text(source)
