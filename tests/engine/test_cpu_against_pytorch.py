"""Whole training steps of the CPU back end against PyTorch in float64."""

import numpy as np
import pytest

from convforge_engine.backend import ADAM_EPSILON, State, class_weights
from convforge_engine.cpu import partition
from convforge_engine.cpu.device import Cpu
from convforge_engine.randomness import augmentation, dropout_keeps, shuffled
from tests.engine.random_networks import random_case

torch = pytest.importorskip("torch", reason="PyTorch, the reference here, is not installed")

from benchmarks.contenders.pytorch import TorchNetwork  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

CPUS = {dtype: Cpu(2, dtype) for dtype in (np.float32, np.float64)}
STEPS = 10


class Reference:
    def __init__(self, case):
        self.case = case
        self.network = TorchNetwork(case.network, case.state().parameters, torch.float64)
        rule = case.spec.optimizer
        if rule.name == "sgd":
            options = {"momentum": rule.momentum, "nesterov": rule.nesterov and rule.momentum > 0}
        else:
            options = {"betas": (rule.momentum, rule.beta2), "eps": ADAM_EPSILON}
        kind = torch.optim.SGD if rule.name == "sgd" else torch.optim.AdamW
        self.optimizer = kind(self.network.parameters, weight_decay=rule.weight_decay, **options)

    def logits(self, images, masks):
        mean, deviation = self.case.dataset.normalisation
        return self.network.logits(torch.tensor((images - mean) / deviation).double(), masks)

    def step(self, step):
        spec, data, key = self.case.spec, self.case.dataset.splits["train"], step["noise_key"]
        slots = np.arange(spec.batch_size)
        picked = shuffled(step["order_key"], (step["position"] + slots) % len(data), len(data))
        changes = zip(
            data.images[picked], *augmentation(key, slots, spec.augment.shift), strict=True
        )
        masks = {
            index: torch.tensor(dropout_keeps(key, index, slots, layer.filters, layer.dropout))
            / (1 - layer.dropout)
            for index, layer in enumerate(self.case.network.layers)
            if layer.dropout
        }
        losses = torch.nn.functional.cross_entropy(
            self.logits(np.stack([self.augmented(*change) for change in changes]), masks),
            torch.tensor(data.labels[picked]).long(),
            label_smoothing=spec.label_smoothing,
            reduction="none",
        )
        weights = class_weights(spec, self.case.dataset)[data.labels[picked]]
        loss = (losses * torch.tensor(weights)).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.param_groups[0]["lr"] = float(step["learning_rate"])
        self.optimizer.step()
        return loss.item()

    def augmented(self, image, down, across, mirrored):
        (height, width, _), edge = image.shape, self.case.spec.augment.shift
        padded = np.pad(image, [(edge, edge), (edge, edge), (0, 0)], "edge")
        moved = padded[edge + down :, edge + across :][:height, :width]
        return moved[:, ::-1] if mirrored and self.case.spec.augment.flip else moved

    def parameters(self):
        each = (p.permute(0, 2, 3, 1) if p.dim() == 4 else p for p in self.network.parameters)
        return torch.cat([values.flatten() for values in each]).detach().numpy()


def trained(case, dtype):
    with CPUS[dtype].open(case.network, case.spec, case.dataset) as backend:
        backend.set_state(State.starting_at(case.state().parameters.astype(dtype)))
        losses = [backend.start_steps(step)().loss for step in np.split(case.steps(STEPS), STEPS)]
        return losses, backend.get_state().parameters, backend.evaluate("test")


@pytest.mark.parametrize("seed", range(40))
def test_loss_curve_weights_and_evaluation_match(seed, monkeypatch):
    if seed % 2:  # cut the work up as for a large network
        for name, value in ("CHUNK_FLOP", 1), ("ROUND_CHUNKS", 3), ("DENSE_CHUNK_IMAGES", 2):
            monkeypatch.setattr(partition, name, value)
        monkeypatch.setattr(partition, "GRADIENT_PIECE", 500)
        monkeypatch.setattr(partition, "PIECE_FILTERS", 3)
    case = random_case(seed).with_spec(class_weights="none" if seed % 3 else "balanced")
    reference, test = Reference(case), case.dataset.splits["test"]
    expected = [reference.step(step) for step in case.steps(STEPS)]

    # In float32, rounding now and then flips a ReLU or a pool, and the weights drift apart.
    assert trained(case, np.float32)[0] == pytest.approx(expected, rel=5e-3, abs=1e-5)
    losses, parameters, evaluation = trained(case, np.float64)

    assert losses == pytest.approx(expected, rel=1e-6)
    moved = np.linalg.norm(reference.parameters() - case.state().parameters)
    assert np.linalg.norm(parameters - reference.parameters()) < 1e-5 * moved
    logits = reference.logits(test.images, {}).detach()
    logarithms = logits.log_softmax(1).numpy()[np.arange(len(test)), test.labels]
    assert evaluation.losses == pytest.approx(-logarithms, rel=1e-5)
    assert evaluation.predictions.tolist() == logits.argmax(1).tolist()
