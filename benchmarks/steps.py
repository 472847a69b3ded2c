"""Times a training step of ours and of the tuned peers, in one run, and prints a Markdown table.

Each is first checked against the CPU back end's losses. Random networks meet only `torch-compile`
and `jax`. Exits with 1 if any contender failed.

To spend less time on a GPU's machine, first run the same command elsewhere with `--losses PATH
--only-losses`, and bring that file.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache, partial
from itertools import chain
from pathlib import Path

import joblib

from benchmarks.contenders import CHECKED_STEPS, OURS, PEERS
from benchmarks.contenders.ours import Ours
from benchmarks.race import Outcome, Rules, race
from benchmarks.workloads import (
    SMALL,
    WIDE,
    Workload,
    commit_seed,
    random_wide_workloads,
    random_workloads,
)
from convforge_engine.cpu.device import Cpu

RANDOM_PEERS = ("torch-compile", "jax")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    small, wide = ([workload.name for workload in group] for group in (SMALL, WIDE))
    add("--workloads", nargs="*", choices=small + wide, default=small, help="named ones to time")
    add("--random", type=int, default=0, metavar="N", help="also time N small random networks")
    add("--random-wide", type=int, default=0, metavar="N", help="and N with norm, on photos")
    add("--seed", type=int, help="of their draw; if none, from the commit's hash")
    add("--peers", nargs="+", choices=PEERS, default=["torch-graph", *RANDOM_PEERS], help="to time")
    add("--only-ours", action="store_true", help="time no peer")
    add("--json", type=Path, metavar="PATH", help="write each measurement here as it is made")
    add("--losses", type=Path, metavar="PATH", help="keep the CPU back end's losses here")
    add("--only-losses", action="store_true", help="compute those, and time nothing")
    add("--device", choices=["gpu", "cpu"], default="gpu", help="cpu tries this script anywhere")
    add("--steps", type=int, default=100, help="in a run; at least 2")
    add("--runs", type=int, default=7, help="of which the median is taken")
    add("--jobs", type=int, default=joblib.cpu_count(), help="contenders that compile at once")
    add("--compile-seconds", type=float, default=400, help="the most that one may take")
    add("--limit", type=float, default=800, help="TFLOP/s of a large library product (an H100's)")
    return parser.parse_args()


def main() -> int:
    options = _arguments()
    named = [workload for workload in SMALL + WIDE if workload.name in options.workloads]
    draws = options.random or options.random_wide
    seed = commit_seed() if draws and options.seed is None else options.seed
    groups = (
        random_workloads(options.random, seed),
        random_wide_workloads(options.random_wide, seed),
    )
    workloads = named + groups[0] + groups[1]
    peers = [] if options.only_ours else sorted(options.peers)
    rules = Rules(
        options.device, options.steps, options.runs, options.jobs, options.compile_seconds
    )

    reference = cache(partial(_reference_losses, workloads, options.losses))
    if options.only_losses:
        print(json.dumps(reference(), indent=1))
        return 0

    ours = [(workload, OURS) for workload in workloads]
    theirs = [(w, peer) for w in workloads for peer in peers if w in named or peer in RANDOM_PEERS]
    outcomes = []
    for outcome in chain(race(ours, rules, reference), race(theirs, rules, reference)):
        outcomes.append(outcome)
        if options.json:
            facts = [
                {"name": w.name, "network": w.description, "gflop": w.gflop, "losses": losses}
                for w, losses in zip(workloads, reference().values(), strict=True)
            ]
            record = {"seed": seed, "rules": asdict(rules), "workloads": facts}
            record["outcomes"] = [asdict(outcome) for outcome in outcomes]
            options.json.write_text(json.dumps(record, indent=1))
    print("; ".join(dict.fromkeys(outcome.hardware for outcome in outcomes if outcome.hardware)))
    print(f"Microseconds a step: the median of {rules.runs} runs of {rules.steps} steps.")
    if named:
        _print_table(named, peers, outcomes, options.limit)
    for drawn in filter(None, groups):
        print(f"\nRandom networks, from seed {seed}:")
        _print_table(drawn, [p for p in peers if p in RANDOM_PEERS], outcomes, options.limit)
    failures = [outcome for outcome in outcomes if outcome.error]
    for failure in failures:
        print(f"- {failure.contender} failed on {failure.workload}: {failure.error}")
    return 1 if failures else 0


def _reference_losses(workloads: Sequence[Workload], path: Path | None) -> dict[str, list[float]]:
    """By workload name. Computes those that the file lacks, and adds them to it."""
    known = json.loads(path.read_text()) if path and path.exists() else {}
    cpu, losses = Cpu(), {}
    for workload in workloads:
        key = f"{workload.description}, batch {workload.batch_size}"
        if key not in known:
            with ExitStack() as stack:
                known[key] = Ours(workload, cpu, CHECKED_STEPS, stack).warm_up()
            if path:
                path.write_text(json.dumps(known, indent=1))
        losses[workload.name] = known[key]
    return losses


def _print_table(
    workloads: Sequence[Workload], peers: Sequence[str], outcomes: Sequence[Outcome], limit: float
) -> None:
    times = {(outcome.workload, outcome.contender): outcome.microseconds for outcome in outcomes}
    heads = ["Workload", "Network", "GFLOP", *peers, OURS, "Speed-up", f"Of {limit:g} TFLOP/s"]
    rows, speed_ups = [heads, ["---"] * len(heads)], []
    for workload in workloads:
        *theirs, ours = found = [times[workload.name, name] for name in (*peers, OURS)]
        row = [workload.name, workload.description, f"{workload.gflop:.2f}"]
        row += [f"{time:.1f}" if time else "failed" for time in found]
        best = min(filter(None, theirs), default=None)
        if ours and best:
            speed_ups.append(best / ours)
        row.append(f"{best / ours:.2f}x" if ours and best else "")
        row.append(f"{workload.gflop / ours * 1e3 / limit:.1%}" if ours else "")
        rows.append(row)
    print("", *(f"| {' | '.join(row)} |" for row in rows), "", sep="\n")
    if speed_ups:
        print(
            f"Against the best peer, over {len(speed_ups)} workloads: geometric mean "
            f"{statistics.geometric_mean(speed_ups):.2f}x, least {min(speed_ups):.2f}x."
        )


if __name__ == "__main__":
    sys.exit(main())
