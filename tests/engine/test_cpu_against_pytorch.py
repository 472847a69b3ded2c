"""Whole training steps of the CPU back end against PyTorch in float64."""

from functools import partial

import numpy as np
import pytest

from convforge_engine.backend import (
    ADAM_EPSILON,
    MUON_COEFFICIENTS,
    MUON_ROUNDS,
    State,
    class_weights,
)
from convforge_engine.cpu import partition
from convforge_engine.cpu.device import Cpu
from convforge_engine.randomness import augmentation, dropout_keeps, shuffled
from tests.engine.random_networks import random_case

torch = pytest.importorskip("torch", reason="PyTorch, the reference here, is not installed")

from benchmarks.contenders.pytorch import TorchNetwork  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

CPUS = {dtype: Cpu(2, dtype) for dtype in (np.float32, np.float64)}
STEPS = 10


class Muon(torch.optim.Optimizer):
    """Works on the singular values, where the back end multiplies matrices."""

    def __init__(self, filters, rule):
        super().__init__(filters, {"share": 1})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        [group], (a, b, c) = self.param_groups, MUON_COEFFICIENTS
        for weights in group["params"]:
            velocity = self.rule.momentum * self.state[weights].get("velocity", 0) + weights.grad
            self.state[weights]["velocity"] = velocity
            ahead = weights.grad + self.rule.momentum * velocity if self.rule.nesterov else velocity
            left, values, right = torch.linalg.svd(ahead.flatten(1), full_matrices=False)
            values = values / (values.norm() + 1e-12)
            for _ in range(MUON_ROUNDS):
                values = a * values + b * values**3 + c * values**5
            weights *= len(weights) ** 0.5 / weights.norm()
            weights -= group["lr"] * (left * values @ right).reshape(weights.shape)


def optimizers(network, rule):
    def usual(kind, groups, **options):
        groups = [{"params": list(each), "share": share} for each, share in groups]
        return kind(groups, weight_decay=rule.weight_decay, **options)

    everything = [(network.parameters(), 1)]
    adamw = partial(usual, torch.optim.AdamW, betas=(rule.momentum, rule.beta2), eps=ADAM_EPSILON)
    if rule.name == "sgd":
        nesterov = rule.nesterov and rule.momentum > 0
        return [usual(torch.optim.SGD, everything, momentum=rule.momentum, nesterov=nesterov)]
    if rule.name == "adamw":
        return [adamw(everything)]
    layers = network.layers
    weights = (layer.norm.weight if layer.norm else layer.weights for layer in layers)
    biases = (layer.norm.bias if layer.norm else layer.biases for layer in layers)
    return [
        Muon([layer.weights for layer in layers if layer.norm], rule),
        adamw([(weights, rule.adamw_share), (biases, rule.bias_share)]),
    ]


class Reference:
    def __init__(self, case):
        self.case = case
        self.network = TorchNetwork(case.network, case.state().parameters, torch.float64)
        self.optimizers = optimizers(self.network, case.spec.optimizer)
        self.norms = [layer.norm for layer in self.network.layers if layer.norm]
        for norm in self.norms:
            norm.register_forward_pre_hook(self.note_excess)

    def note_excess(self, norm, inputs):
        """PyTorch tracks the unbiased variance, and we the biased one."""
        if norm.training:
            maps = inputs[0].detach()
            excess = maps.var((0, 2, 3)) - maps.var((0, 2, 3), correction=0)
            self.excesses.append(norm.momentum * excess)

    def inputs(self, image, down, across, mirrored, gain=1, lift=0, row=0, column=0, side=0):
        (height, width, _), edge = image.shape, max(abs(down), abs(across))
        padded = np.pad(image, [(edge, edge), (edge, edge), (0, 0)], "edge")
        moved = padded[edge + down :, edge + across :][:height, :width]
        mean, deviation = self.case.dataset.normalisation
        pixels = moved[:, ::-1] if mirrored else moved
        values = (pixels - mean) / deviation * gain + lift
        top, left = int(row * height) - side // 2, int(column * width) - side // 2
        values[max(top, 0) : top + side, max(left, 0) : left + side] = 0
        return torch.tensor(values).double()

    @torch.no_grad()
    def logits(self, images, views):
        self.network.eval()
        each = (
            torch.stack([self.inputs(image, offset, offset, mirrored) for image in images])
            for offset, mirrored in views.changes
        )
        return torch.stack([self.network(inputs, {}) for inputs in each]).mean(0)

    def step(self, step):
        spec, data, key = self.case.spec, self.case.dataset.splits["train"], step["noise_key"]
        slots = np.arange(spec.batch_size)
        picked = shuffled(step["order_key"], (step["position"] + slots) % len(data), len(data))
        changes = augmentation(spec.augment, step, slots, picked)
        masks = {
            index: torch.tensor(dropout_keeps(key, index, slots, layer.filters, layer.dropout))
            / torch.tensor(1 - layer.dropout, dtype=torch.float64)
            for index, layer in enumerate(self.case.network.layers)
            if layer.dropout
        }
        self.excesses = []
        for norm in self.norms:
            norm.momentum = float(step["norm_rate"])
        losses = torch.nn.functional.cross_entropy(
            self.network(torch.stack([*map(self.inputs, data.images[picked], *changes)]), masks),
            torch.tensor(data.labels[picked]).long(),
            label_smoothing=spec.label_smoothing,
            reduction="none",
        )
        weights = class_weights(spec, self.case.dataset)[data.labels[picked]]
        loss = (losses * torch.tensor(weights)).mean()
        self.network.zero_grad()
        loss.backward()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = float(step["learning_rate"]) * group["share"]
            optimizer.step()
        for norm, excess in zip(self.norms, self.excesses, strict=True):
            norm.running_var -= excess
        return loss.item()

    def parameters(self):
        parts = []
        for layer in self.network.layers:
            norm = layer.norm
            parts.append(layer.weights if layer.flattens else layer.weights.permute(0, 2, 3, 1))
            parts += [norm.bias, norm.weight, *norm.buffers()] if norm else [layer.biases]
        return torch.cat([values.flatten() for values in parts]).detach().numpy()


def trained(case, dtype):
    with CPUS[dtype].open(case.network, case.spec, case.dataset) as backend:
        backend.set_state(State.starting_at(case.state().parameters.astype(dtype)))
        losses = [backend.start_steps(step)().loss for step in np.split(case.steps(STEPS), STEPS)]
        return losses, backend.get_state().parameters, backend.evaluate("test", True)


@pytest.mark.parametrize("rich", [False, True])
@pytest.mark.parametrize("seed", range(24))
def test_loss_curve_weights_and_evaluation_match(seed, rich, monkeypatch):
    if seed % 2:  # cut the work up as for a large network
        for name, value in ("CHUNK_FLOP", 1), ("ROUND_CHUNKS", 3), ("DENSE_CHUNK_IMAGES", 2):
            monkeypatch.setattr(partition, name, value)
        monkeypatch.setattr(partition, "GRADIENT_PIECE", 500)
        monkeypatch.setattr(partition, "PIECE_FILTERS", 3)
    case = random_case(seed, rich=rich).with_spec(class_weights="none" if seed % 3 else "balanced")
    reference, test = Reference(case), case.dataset.splits["test"]
    expected = [reference.step(step) for step in case.steps(STEPS)]

    # In float32, rounding now and then flips a ReLU or a pool, and the weights drift apart.
    assert trained(case, np.float32)[0][:6] == pytest.approx(expected[:6], rel=5e-3, abs=1e-5)
    losses, parameters, evaluation = trained(case, np.float64)

    assert losses == pytest.approx(expected, rel=1e-6)
    moved = np.linalg.norm(reference.parameters() - case.state().parameters)
    assert np.linalg.norm(parameters - reference.parameters()) < 1e-5 * moved
    logits = reference.logits(test.images, case.spec.test_augment)
    logarithms = logits.log_softmax(1).numpy()[np.arange(len(test)), test.labels]
    assert evaluation.losses == pytest.approx(-logarithms, rel=1e-5)
    assert evaluation.predictions.tolist() == logits.argmax(1).tolist()
