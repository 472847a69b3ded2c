"""Measures the paper's claim: a convolution and its pool in one kernel, against two kernels.

Both sides use the engine's forward kernel, each with the tiling that the rules give it, and both
save the maxima's places. Their results are compared before they are timed.
"""

import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.workloads import SMALL
from convforge_engine.cuda.geometry import VECTOR_BYTES, Convolution, divide_up
from convforge_engine.cuda.kernel import Block, Kernel
from convforge_engine.cuda.layout import convolutions_of
from convforge_engine.cuda.operations import Operations
from convforge_engine.cuda.runtime import Call, Runtime
from convforge_engine.cuda.tiler import Tiler
from convforge_engine.network import Layer

REPEATS = 50  # in one graph
RUNS = 7
SCRATCH_BYTES = 2**24


def _pool_kernel(operations: Operations, fused: Convolution) -> Kernel:
    pooled = {"side": fused.output_pool, "width": fused.output.width}
    structs = {"Pooled": pooled | {"vectors": fused.output.vectors}}
    block = Block(256, divide_up(fused.output.vectors, 256))
    kernel = Kernel.specialise("pool", operations.target, block, structs)
    code = Path(__file__).with_name("pool.cu").read_text()
    return replace(kernel, source=kernel.source.replace("#include <pool.cu>", code))


def both_ways(
    job: Runtime, operations: Operations, layer: Layer, fused: Convolution
) -> tuple[list[Call], list[Call]]:
    """The fused call, and the two calls that give the same result."""
    generator = np.random.default_rng(0)
    unpooled_map = replace(fused.output, height=fused.height, width=fused.width)
    plain = replace(fused, output=unpooled_map, output_pool=1)

    def random(count: int, deviation: float, dtype: type) -> int:
        return job.resident(generator.normal(0, deviation, count).astype(dtype))

    inputs = (
        random(8 * fused.input.vectors, 1, np.float16),
        random(fused.weight_count, layer.fan_in**-0.5, np.float16),
        random(8 * fused.output.groups, 0.1, np.float32),
    )
    scratch = job.allocate(SCRATCH_BYTES), job.allocate(SCRATCH_BYTES)
    unpooled = job.allocate(VECTOR_BYTES * unpooled_map.vectors)
    outputs = (
        job.allocate(VECTOR_BYTES * fused.output.vectors),
        job.allocate(8 * fused.output.vectors),
    )
    one = [Call(operations.forward(fused, layer, 1, True), (0, *inputs, *outputs, 0, *scratch))]
    convolve = operations.forward(plain, replace(layer, pool=1), 1, True)
    two = [
        Call(convolve, (0, *inputs, unpooled, 0, 0, *scratch)),
        Call(_pool_kernel(operations, fused), (unpooled, *outputs)),
    ]

    results = np.empty((2, 8 * fused.output.vectors), np.float16)
    for calls, result in zip((one, two), results, strict=True):
        job.upload(outputs[0], np.full_like(result, np.nan))
        job.record(calls)()
        job.download(outputs[0], result)
    np.testing.assert_allclose(results[0], results[1], rtol=2**-10, atol=1e-4, equal_nan=False)
    return one, two


def microseconds(job: Runtime, calls: list[Call]) -> float:
    graph = job.record(calls * REPEATS)
    readings = [job.stopwatch(graph) for _ in range(1 + RUNS)]
    return statistics.median(read() for read in readings[1:]) * 1e6 / REPEATS


def main() -> None:
    from convforge_engine.cuda.device import Gpu

    gpu = Gpu()
    operations = Operations(Tiler(gpu.target, gpu.cache))
    print(f"{gpu.name}. Microseconds: the median of {RUNS} runs of {REPEATS}.\n")
    print("| Workload | Layer | Two kernels | Fused | Speed-up |\n|---|---|---|---|---|")
    for workload in (each for each in SMALL if each.name.startswith("paper")):
        convolutions = convolutions_of(workload.network, workload.batch_size)
        for layer, convolution in zip(workload.network.layers, convolutions, strict=True):
            if layer.pool > 1:
                with gpu.job() as job:
                    ways = both_ways(job, operations, layer, convolution)
                    one, two = (microseconds(job, calls) for calls in ways)
                print(
                    f"| {workload.name} | {layer.name} | {two:.1f} | {one:.1f} | {two / one:.2f}x |"
                )


if __name__ == "__main__":
    main()
