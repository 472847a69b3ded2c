"""The table that sets a CPU job beside the same job on a GPU."""

from convforge_client.cli.terminal import duration, print_table, say
from convforge_client.cli.views import time_spent
from convforge_client.job import Job


def speed_up(cpu: Job, gpu: Job) -> float:
    return cpu.wait().train_seconds / gpu.wait().train_seconds


def print_comparison(cpu: Job, gpu: Job) -> None:
    cpu_result, gpu_result = cpu.wait(), gpu.wait()
    rows = [
        _row(str(slow.epoch), slow.seconds, fast.seconds, slow.accuracy, fast.accuracy)
        for slow, fast in zip(cpu.history, gpu.history, strict=False)  # either may stop early
    ]
    times = cpu_result.train_seconds, gpu_result.train_seconds
    rows.append(_row("total", *times, cpu_result.accuracy, gpu_result.accuracy))
    headers = [">epoch", ">CPU time", ">GPU time", ">speed-up", ">CPU accuracy", ">GPU accuracy"]
    print_table(headers, rows)
    say(f"CPU: {time_spent(cpu_result)}")
    say(f"GPU: {time_spent(gpu_result)}")


def _row(label: str, cpu_seconds: float, gpu_seconds: float, *accuracies: float) -> list[str]:
    times = duration(cpu_seconds), duration(gpu_seconds), f"{cpu_seconds / gpu_seconds:,.1f}x"
    return [label, *times, *(f"{accuracy:.2%}" for accuracy in accuracies)]
