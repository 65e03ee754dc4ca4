"""Small models from four libraries. `python -m tests.offload.zoo` counts the norms that `patch` swaps."""

from collections import Counter

from normgen.torch import patch
from tests.offload.zoo_diffusers import DIFFUSERS
from tests.offload.zoo_norms import norms_of
from tests.offload.zoo_transformers import TRANSFORMERS
from tests.offload.zoo_vision import VISION

ZOO = VISION | TRANSFORMERS | DIFFUSERS


def main():
    all_norms = all_swapped = 0
    for title, architecture in ZOO.items():
        model, _ = architecture.build()
        norms, report = norms_of(model), patch(model)
        reasons = Counter(
            report.left.get(name, f"{type(norm).__name__}: NOT REPORTED")
            for name, norm in norms.items()
            if name not in report.swapped
        )
        swapped = len(norms) - reasons.total()
        left = "".join(f"; left {count} x {reason}" for reason, count in reasons.items())
        print(f"{title:32} {len(norms):3} norms, {swapped:3} swapped{left}", flush=True)
        all_norms, all_swapped = all_norms + len(norms), all_swapped + swapped
    share = all_swapped / max(all_norms, 1)
    print(f"{len(ZOO)} architectures: {all_swapped} of {all_norms} norms swapped ({share:.1%})")


if __name__ == "__main__":
    main()
