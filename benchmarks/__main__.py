"""Checks and times normgen, a copy and the peers. Exits with 1 if normgen failed anywhere."""

import argparse
import importlib.util
import os
import sys
import time
from pathlib import Path

from benchmarks import report
from benchmarks.contest import PEER_PATIENCE, Contest
from benchmarks.peers import PEERS
from benchmarks.rows import select


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", default=[""], metavar="PREFIX", help="only rows whose names start so")
    add("--peers", nargs="+", default=list(PEERS), choices=[*PEERS, "none"], help="default: all")
    add("--candidates", action="store_true", help="also time normgen's other schedules for each cell")
    add("-o", "--output", type=Path, default="benchmark.jsonl", help="JSON lines (default: %(default)s)")
    add("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="default: %(default)s")
    add(
        "--timeout",
        type=float,
        default=40,
        help=f"seconds until a step has hung (default: %(default)s); peers get {PEER_PATIENCE} times that",
    )
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if unknown := [prefix for prefix in options.rows if not select([prefix])]:
        parser.error(f"no row starts with {unknown[0]!r}; benchmarks/rows.py lists them")
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    peers = []
    for name in filter(options.peers.__contains__, PEERS):
        if importlib.util.find_spec(PEERS[name].module):
            peers.append(name)
        else:
            print(f"skipped: {name}, because `{PEERS[name].module}` is not installed", file=sys.stderr)

    start = time.monotonic()
    with options.output.open("w") as output:
        contest = Contest(options.workers, options.timeout, output)
        contest.run(select(options.rows), peers, options.candidates)
    failed = [record["who"] for record in contest.records if "error" in record]
    print(*map(report.as_text, report.tables(contest.records)), sep="\n\n")
    print(f"\n{time.monotonic() - start:.0f} s; {len(failed)} failures; every record is in {options.output}")
    return int("normgen" in failed)


if __name__ == "__main__":
    sys.exit(main())
