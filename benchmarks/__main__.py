"""Checks and times normgen, a copy and the peers. Exits with 1 if normgen failed anywhere."""

import argparse
import importlib.util
import sys
import time
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from benchmarks import report
from benchmarks.harness import workers
from benchmarks.reporting import results
from benchmarks.rows.library import LIBRARY_ROWS
from benchmarks.rows.row import select
from benchmarks.rows.second import SECOND_ROWS
from benchmarks.rows.sequences import SEQUENCE_ROWS
from benchmarks.rows.serving import SERVING_ROWS
from benchmarks.rows.table import ROWS, SWEEP
from benchmarks.rows.users import FURTHER_ROWS, USER_ROWS
from normgen.forks import usable_cores


def _parser(peers: Iterable[str], patience: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--sweep", action="store_true", help="the sweep of widths and image shapes, in place of the table")
    add("--users", action="store_true", help="the formulas that users bring, in place of the table")
    add("--library", action="store_true", help="the serving, training and graph ops, in place of the table")
    add("--second", action="store_true", help="the double backward passes, in place of the table")
    add(
        "--rows",
        nargs="+",
        default=[""],
        metavar="PREFIX",
        help="only rows whose names start so; a prefix that the table lacks is looked up in the others",
    )
    add("--peers", nargs="+", choices=[*peers, "none"], help="default: all, or none with --sweep")
    add("--candidates", action="store_true", help="also time normgen's other schedules for each cell")
    add("-o", "--output", type=Path, default="benchmark.jsonl", help="JSON lines (default: %(default)s)")
    add("--workers", type=int, default=min(usable_cores(), 16), help="default: %(default)s")
    add(
        "--timeout",
        type=float,
        default=40,
        help=f"seconds until a step has hung (default: %(default)s); peers get {patience} times that",
    )
    return parser


def main() -> int:
    start = time.monotonic()
    workers.start_server()  # before the imports below, which take seconds
    from benchmarks.harness.contest import PEER_PATIENCE, Contest
    from benchmarks.peers.libraries import PEERS

    parser = _parser(PEERS, PEER_PATIENCE)
    options = parser.parse_args()
    others = {
        "sweep": SWEEP,
        "users": USER_ROWS + FURTHER_ROWS,
        "library": LIBRARY_ROWS + SEQUENCE_ROWS + SERVING_ROWS,
        "second": SECOND_ROWS,
    }
    rows, chosen = [], [row for flag in others if getattr(options, flag) for row in others[flag]] or ROWS
    for prefix in options.rows:
        found = select([prefix], chosen) or select([prefix], [*chain(*others.values())])
        if not found:
            parser.error(f"no row starts with {prefix!r}; the files of benchmarks/rows list them")
        rows += [row for row in found if row not in rows]
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    wanted = options.peers or ([] if options.sweep else PEERS)
    peers = []
    for name in filter(wanted.__contains__, PEERS):
        if importlib.util.find_spec(PEERS[name].module):
            peers.append(name)
        else:
            print(f"skipped: {name}, because `{PEERS[name].module}` is not installed", file=sys.stderr)

    with options.output.open("w") as output:
        contest = Contest(options.workers, options.timeout, output)
        contest.run(rows, peers, options.candidates)
    failed = [record["who"] for record in contest.records if "error" in record]
    print(*map(report.as_text, report.summary(results.collect([contest.records]))), sep="\n\n")
    phases = ", ".join(f"{seconds:.0f} {phase}" for phase, seconds in contest.seconds.items())
    print(f"\n{time.monotonic() - start:.0f} s ({phases}); {len(failed)} failures; see {options.output}")
    return int("normgen" in failed)


if __name__ == "__main__":
    sys.exit(main())
