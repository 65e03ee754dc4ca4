"""Times whole training steps with and without normgen: `python -m benchmarks.training`."""

import argparse
import sys

from benchmarks.harness import workers

EAGER_PATIENCE, COMPILED_PATIENCE = 90, 240


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--models", nargs="+", help="only these models' rows")
    parser.add_argument("--batches", nargs="+", type=int, help="only the rows of these batch sizes")
    parser.add_argument("--compiled", action="store_true", help="time the rows of torch.compile instead")
    parser.add_argument("--everywhere", action="store_true", help="offload what the backend would leave")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels of every row")
    parser.add_argument("--seconds", type=float, default=2, help="of timing for a row (default: %(default)s)")
    parser.add_argument(
        "--patience",
        type=float,
        help=f"seconds that a row may warm up (default: {EAGER_PATIENCE}; compiled, {COMPILED_PATIENCE})",
    )
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    workers.start_server()  # before the imports below, which take seconds
    import torch

    from benchmarks.models import table
    from benchmarks.models.architectures import COMPILED, EAGER
    from benchmarks.models.row import Row

    tasks = COMPILED if options.compiled else EAGER
    models = dict.fromkeys(options.models or tasks)
    if unknown := [model for model in models if model not in tasks]:
        parser.error(f"no model is called {unknown[0]!r}; choose from {', '.join(tasks)}")
    rows = [
        Row(model, batch, options.compiled, options.everywhere)
        for model in models
        for batch in tasks[model].batches
        if not options.batches or batch in options.batches
    ]
    if not rows:
        batches = sorted({batch for model in models for batch in tasks[model].batches})
        parser.error(f"no row has such a batch size; choose from {', '.join(map(str, batches))}")
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs a CUDA GPU\n")
    patience = options.patience or (COMPILED_PATIENCE if options.compiled else EAGER_PATIENCE)
    return 0 if table.run(rows, options.seconds, patience, options.profile) else 1


if __name__ == "__main__":
    sys.exit(main())
