"""PyTorch, tuned: channels-last and fused SGD; on a GPU all bf16, with cuDNN's benchmark mode and
every step of a run in one CUDA graph.
"""

from collections.abc import Mapping

import torch
from torch.nn import functional

from benchmarks.contenders import CHECKED_STEPS
from benchmarks.workloads import SGD, Workload
from convforge_engine.devices import DeviceType
from convforge_engine.network import Floats, Network


class TorchNetwork:
    """One of our networks with our weights. It takes NHWC images, which is channels-last."""

    def __init__(
        self, network: Network, parameters: Floats, dtype: torch.dtype, device: str = "cpu"
    ) -> None:
        self.layers = network.layers
        self.parameters: list[torch.Tensor] = []  # each layer's weights, then its biases
        for layer in self.layers:
            weights = torch.tensor(layer.weights(parameters), dtype=dtype, device=device)
            biases = torch.tensor(layer.biases(parameters), dtype=dtype, device=device)
            weights = weights.flatten(1) if layer.dense else weights.permute(0, 3, 1, 2)
            self.parameters += [torch.nn.Parameter(weights), torch.nn.Parameter(biases)]
        # Plain values, which `torch.compile` takes as constants.
        self._settings = [(each.dense, each.same, each.pool, each.relu) for each in self.layers]

    def logits(self, values: torch.Tensor, masks: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """`masks` multiply the outputs of layers with dropout."""
        for index, (dense, same, pool, relu) in enumerate(self._settings):
            weights, biases = self.parameters[2 * index], self.parameters[2 * index + 1]
            if dense:
                values = functional.linear(values.flatten(1), weights, biases)
            else:
                if values.dim() == 2:
                    values = values[:, None, None]
                padding = "same" if same else "valid"
                maps = functional.conv2d(values.permute(0, 3, 1, 2), weights, biases, 1, padding)
                values = (functional.max_pool2d(maps, pool) if pool > 1 else maps).permute(
                    0, 2, 3, 1
                )
            if relu:
                values = values.relu()
            if index in masks:
                values = values * masks[index]
        return values


class PyTorch:
    def __init__(
        self, workload: Workload, device_type: DeviceType, steps: int, compile_mode: str | None
    ) -> None:
        self._on_gpu = device_type == "gpu"
        device, dtype = ("cuda", torch.bfloat16) if self._on_gpu else ("cpu", torch.float32)
        self.hardware = f"PyTorch {torch.__version__}"
        if self._on_gpu:
            torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        inputs, classes = workload.arrays()
        images = torch.from_numpy(inputs).to(device, dtype)
        labels = torch.from_numpy(classes).to(device, torch.int64)
        self._batches = [
            torch.from_numpy(b).to(device, torch.int64) for b in workload.batches(steps)
        ]
        network = TorchNetwork(workload.network, workload.parameters(), dtype, device)
        self._optimizer = torch.optim.SGD(
            network.parameters, SGD.learning_rate, SGD.momentum, fused=True
        )

        def loss(batch: torch.Tensor) -> torch.Tensor:
            logits = network.logits(images.index_select(0, batch), {})
            return functional.cross_entropy(logits.float(), labels.index_select(0, batch))

        self._loss = (
            torch.compile(loss, mode=compile_mode, fullgraph=True, dynamic=False)
            if compile_mode
            else loss
        )
        # cuDNN remembers its choices separately for each value of this flag. So compiling here,
        # beside other processes, leaves it to time its algorithms afresh in `warm_up`.
        torch.backends.cudnn.deterministic = True
        self._loss(self._batches[0]).backward()

    def warm_up(self) -> list[float]:
        torch.backends.cudnn.deterministic = False
        torch.backends.cudnn.benchmark = True
        losses = [self._step(batch).item() for batch in self._batches[:CHECKED_STEPS]]
        if self._on_gpu:
            self._graph = torch.cuda.CUDAGraph()
            self._optimizer.zero_grad()
            with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
                self._steps()
        return losses

    def run(self) -> None:
        if self._on_gpu:
            self._graph.replay()
            torch.cuda.synchronize()
        else:
            self._steps()

    def _steps(self) -> None:
        for batch in self._batches:
            self._step(batch)

    def _step(self, batch: torch.Tensor) -> torch.Tensor:
        self._optimizer.zero_grad()
        loss = self._loss(batch)
        loss.backward()
        self._optimizer.step()
        return loss.detach()
