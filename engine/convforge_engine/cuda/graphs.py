"""Binds a plan to memory and to one split, and replays its steps as CUDA graphs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from convforge_engine.cuda.kernel import Launch
from convforge_engine.cuda.plan import GRAPH_STEPS, LABEL_BYTES, Plan
from convforge_engine.cuda.runtime import Call, Runtime
from convforge_engine.data.dataset import Split
from convforge_engine.schedule import STEP, Steps


class Graphs:
    """`graph_sizes` count steps, largest first. `scores` is how many losses the plan writes."""

    def __init__(
        self,
        runtime: Runtime,
        plan: Plan,
        split: Split,
        shared: Mapping[str, int],
        scores: int,
        graph_sizes: Sequence[int],
    ) -> None:
        self.runtime = runtime
        self.plan = plan
        self.losses = np.zeros(scores, np.float64)
        tables = plan.tables | {"split_size": np.array(len(split), np.uint32)}
        sizes = plan.buffers | {name: table.nbytes for name, table in tables.items()}
        sizes |= {
            "steps": STEP.itemsize * GRAPH_STEPS,
            "losses": self.losses.nbytes,
            "predictions": 4 * scores,
        }
        self.addresses = {name: runtime.allocate(size) for name, size in sizes.items()} | {
            "images": runtime.resident(split.images),
            "image_labels": runtime.resident(split.labels),
            **shared,
        }
        for name, table in tables.items():
            runtime.upload(self.addresses[name], table)
        self._graphs = {size: runtime.record(self.calls(size)) for size in graph_sizes}

    def run(self, steps: Steps) -> None:
        for size, graph in self._graphs.items():
            while len(steps) >= size:
                self.runtime.upload(self.addresses["steps"], steps[:size])
                graph()
                steps = steps[size:]

    def calls(self, count: int) -> list[Call]:
        plan = self.plan
        calls = [self._gather(0, count)]
        for slot in range(count):
            addresses = self.addresses | self._bindings(slot)
            for launch in plan.step:
                if launch is not plan.gather:
                    calls.append(_call(launch, addresses))
                elif (slot + 1) % plan.gathered == 0 and slot + 1 < count:
                    calls.append(self._gather(slot + 1, count))
        return calls

    def _gather(self, slot: int, count: int) -> Call:
        call = _call(self.plan.gather, self.addresses | self._bindings(slot))
        images = self.plan.images * min(self.plan.gathered, count - slot)
        block = replace(call.kernel.block, count_x=images)
        return Call(replace(call.kernel, block=block), call.addresses)

    def _bindings(self, slot: int) -> dict[str, int]:
        plan = self.plan
        parity, place = slot // plan.gathered % 2, slot % plan.gathered
        return {
            "step": self.addresses["steps"] + STEP.itemsize * slot,
            "batch": self.addresses[f"batch{parity}"] + place * plan.batch_bytes,
            "labels": self.addresses[f"labels{parity}"] + place * LABEL_BYTES * plan.images,
        }


def _call(launch: Launch, addresses: Mapping[str, int]) -> Call:
    bound = (addresses[each.buffer] + each.offset if each else 0 for each in launch.arguments)
    return Call(launch.kernel, tuple(bound))
