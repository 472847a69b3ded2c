"""Times a training step of ours and of the tuned peers, in one run, and prints a Markdown table.

Each is first checked against the CPU back end's losses. Random networks meet only `torch-compile`
and `jax`. Exits with 1 if any contender failed.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import joblib

from benchmarks.contenders import CHECKED_STEPS, OURS, PEERS, create
from benchmarks.race import Outcome, Rules, race
from benchmarks.workloads import SMALL, Workload, commit_seed, random_workloads

RANDOM_PEERS = ("torch-compile", "jax")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, names = parser.add_argument, [workload.name for workload in SMALL]
    add("--workloads", nargs="*", choices=names, default=names, help="the named ones to time")
    add("--random", type=int, default=0, metavar="N", help="also time N random networks")
    add("--seed", type=int, help="of their draw; if none, from the commit's hash")
    add("--peers", nargs="+", choices=PEERS, default=["torch-graph", *RANDOM_PEERS], help="to time")
    add("--only-ours", action="store_true", help="time no peer")
    add("--json", type=Path, metavar="PATH", help="write every measurement here")
    add("--device", choices=["gpu", "cpu"], default="gpu", help="cpu tries this script anywhere")
    add("--steps", type=int, default=100, help="in a run; at least 2")
    add("--runs", type=int, default=7, help="of which the median is taken")
    add("--jobs", type=int, default=joblib.cpu_count(), help="contenders that compile at once")
    add("--compile-seconds", type=float, default=400, help="the most that one may take")
    add("--limit", type=float, default=800, help="TFLOP/s of a large library product (an H100's)")
    return parser.parse_args()


def main() -> int:
    options = _arguments()
    named = [workload for workload in SMALL if workload.name in options.workloads]
    seed = commit_seed() if options.random and options.seed is None else options.seed
    drawn = random_workloads(options.random, seed)
    workloads = named + drawn
    peers = [] if options.only_ours else sorted(options.peers)
    rules = Rules(
        options.device, options.steps, options.runs, options.jobs, options.compile_seconds
    )

    losses = {workload.name: _reference_losses(workload) for workload in workloads}
    outcomes = race([(workload, OURS) for workload in workloads], rules, losses)
    entries = [(w, peer) for peer in peers for w in workloads if w in named or peer in RANDOM_PEERS]
    outcomes += race(entries, rules, losses)

    if options.json:
        facts = [
            {"name": w.name, "network": w.description, "gflop": w.gflop, "losses": losses[w.name]}
            for w in workloads
        ]
        record = {"seed": seed, "rules": asdict(rules), "workloads": facts}
        record["outcomes"] = [asdict(outcome) for outcome in outcomes]
        options.json.write_text(json.dumps(record, indent=1))
    print("; ".join(dict.fromkeys(outcome.hardware for outcome in outcomes if outcome.hardware)))
    print(f"Microseconds a step: the median of {rules.runs} runs of {rules.steps} steps.")
    if named:
        _print_table(named, peers, outcomes, options.limit)
    if drawn:
        print(f"\nRandom networks, from seed {seed}:")
        _print_table(drawn, [p for p in peers if p in RANDOM_PEERS], outcomes, options.limit)
    failures = [outcome for outcome in outcomes if outcome.error]
    for failure in failures:
        print(f"- {failure.contender} failed on {failure.workload}: {failure.error}")
    return 1 if failures else 0


def _reference_losses(workload: Workload) -> list[float]:
    with ExitStack() as stack:
        return create(OURS, workload, "cpu", CHECKED_STEPS, stack).warm_up()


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
