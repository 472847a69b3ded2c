"""PyTorch, tuned: channels-last and fused SGD; on a GPU all bf16, with cuDNN's benchmark mode and
every step of a run in one CUDA graph.
"""

from collections.abc import Mapping

import torch
from torch.nn import functional

from benchmarks.contenders import CHECKED_STEPS
from benchmarks.workloads import SGD, Workload
from convforge_engine.devices import DeviceType
from convforge_engine.network import NORM_EPSILON, Floats, Layer, Network


class TorchLayer(torch.nn.Module):  # type: ignore[misc]
    """One of our layers with our weights. Maps are NCHW views of channels-last memory."""

    def __init__(self, layer: Layer, parameters: Floats, dtype: torch.dtype) -> None:
        super().__init__()
        # Plain values, which `torch.compile` takes as constants.
        self.flattens = layer.dense and not layer.name.startswith("conv")
        self.padding, self.pool = "same" if layer.same else "valid", layer.pool
        self.activation, self.residual = layer.activation, layer.residual
        self.global_pool = layer.global_pool
        weights = torch.tensor(layer.weights(parameters), dtype=dtype)
        weights = weights.flatten(1) if self.flattens else weights.permute(0, 3, 1, 2)
        self.weights = torch.nn.Parameter(weights)
        biases = torch.tensor(layer.biases(parameters), dtype=dtype)
        self.biases, self.norm = None, None
        if layer.has_norm:
            self.norm = norm = torch.nn.BatchNorm2d(layer.filters, NORM_EPSILON, dtype=dtype)
            norm.num_batches_tracked = None  # counting them would cost a kernel
            names = "bias", "weight", "running_mean", "running_var"
            values = map(torch.tensor, (layer.biases(parameters), *layer.norm(parameters)))
            norm.load_state_dict(dict(zip(names, values, strict=True)), strict=False)
        else:
            self.biases = torch.nn.Parameter(biases)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if self.flattens:
            flat = values.permute(0, 2, 3, 1).flatten(1) if values.dim() == 4 else values
            values = functional.linear(flat, self.weights, self.biases)
        else:
            values = functional.conv2d(values, self.weights, self.biases, 1, self.padding)
        if self.pool > 1:
            values = functional.max_pool2d(values, self.pool)
        if self.norm is not None:
            values = self.norm(values)
        if self.activation == "gelu":
            return functional.gelu(values, approximate="tanh")
        return values.relu() if self.activation else values


class TorchNetwork(torch.nn.Module):  # type: ignore[misc]
    """One of our networks with our weights. It takes NHWC images, which is channels-last."""

    def __init__(self, network: Network, parameters: Floats, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers = [TorchLayer(layer, parameters, dtype) for layer in network.layers]
        self._registered = torch.nn.ModuleList(self.layers)

    def forward(self, images: torch.Tensor, masks: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """The logits. `masks` multiply the outputs of layers with dropout."""
        values = images.permute(0, 3, 1, 2)
        outputs: list[torch.Tensor] = []
        for index, layer in enumerate(self.layers):
            values = layer(values)
            if index in masks:
                values = values * masks[index]
            if layer.residual is not None:
                values = values + outputs[layer.residual]
            outputs.append(values)
            if layer.global_pool == "max":
                values = values.flatten(2).max(2).values
            elif layer.global_pool:
                values = values.mean((2, 3))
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
        network = TorchNetwork(workload.network, workload.parameters(), dtype).to(device)
        self._optimizer = torch.optim.SGD(
            network.parameters(), SGD.learning_rate, SGD.momentum, fused=True
        )

        def loss(batch: torch.Tensor) -> torch.Tensor:
            logits = network(images.index_select(0, batch), {})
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
