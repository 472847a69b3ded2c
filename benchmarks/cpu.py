"""Times the CPU back end against PyTorch (fp32, channels-last) on the same number of threads.

Their runs alternate, so that both meet the same noise.
"""

import argparse
import statistics
import time
from contextlib import ExitStack

import torch

from benchmarks.contenders import check_losses
from benchmarks.contenders.ours import Ours
from benchmarks.contenders.pytorch import PyTorch
from benchmarks.race import step_microseconds
from benchmarks.workloads import SMALL, WIDE, Workload
from convforge_engine.cpu.device import Cpu

PAUSE_SECONDS = 0.05  # PyTorch's idle threads spin for a while before they sleep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    small, wide = ([workload.name for workload in group] for group in (SMALL, WIDE))
    parser.add_argument("--workloads", nargs="+", choices=small + wide, default=small)
    parser.add_argument("--threads", nargs="+", type=int, default=[None], help="default: all cores")
    parser.add_argument("--steps", type=int, default=5, help="in a run; at least 2")
    parser.add_argument("--runs", type=int, default=7, help="of which the median is taken")
    options = parser.parse_args()
    for threads in options.threads:
        cpu = Cpu(threads)
        torch.set_num_threads(cpu.threads)
        print(f"\n{cpu.name}; PyTorch {torch.__version__}. Milliseconds a step.\n")
        print("| Workload | convforge | PyTorch | Ratio |\n|---|---|---|---|")
        for workload in SMALL + WIDE:
            if workload.name in options.workloads:
                ours, theirs = _milliseconds(workload, cpu, options.steps, options.runs)
                row = f"| {workload.name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |"
                print(row, flush=True)


def _milliseconds(workload: Workload, cpu: Cpu, steps: int, runs: int) -> tuple[float, float]:
    def timed(contender: Ours | PyTorch) -> float:
        time.sleep(PAUSE_SECONDS)
        return step_microseconds(contender, steps) / 1e3

    with ExitStack() as stack:
        ours = Ours(workload, cpu, steps, stack)
        theirs = PyTorch(workload, "cpu", steps, compile_mode=None)
        check_losses(theirs.warm_up(), ours.warm_up())
        our_times, their_times = zip(
            *((timed(ours), timed(theirs)) for _ in range(runs)), strict=True
        )
    return statistics.median(our_times), statistics.median(their_times)


if __name__ == "__main__":
    main()
