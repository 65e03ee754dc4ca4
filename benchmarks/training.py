"""Times whole training steps with and without `patch`: `python -m benchmarks.training`."""

import argparse
import sys

from benchmarks.harness import workers

PATIENCE = 90


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--models", nargs="+", help="only these models' rows")
    parser.add_argument("--batches", nargs="+", type=int, help="only the rows of these batch sizes")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels of every row")
    parser.add_argument("--seconds", type=float, default=2, help="of timing for a row (default: %(default)s)")
    parser.add_argument(
        "--patience",
        type=float,
        default=PATIENCE,
        help="seconds that a row may warm up (default: %(default)s)",
    )
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    workers.start_server()  # before the imports below, which take seconds
    import torch

    from benchmarks.models import table
    from benchmarks.models.architectures import EAGER
    from benchmarks.models.row import Row

    models = dict.fromkeys(options.models or EAGER)
    if unknown := [model for model in models if model not in EAGER]:
        parser.error(f"no model is called {unknown[0]!r}; choose from {', '.join(EAGER)}")
    rows = [
        Row(model, batch)
        for model in models
        for batch in EAGER[model].batches
        if not options.batches or batch in options.batches
    ]
    if not rows:
        batches = sorted({batch for model in models for batch in EAGER[model].batches})
        parser.error(f"no row has such a batch size; choose from {', '.join(map(str, batches))}")
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs a CUDA GPU\n")
    return 0 if table.run(rows, options.seconds, options.patience, options.profile) else 1


if __name__ == "__main__":
    sys.exit(main())
