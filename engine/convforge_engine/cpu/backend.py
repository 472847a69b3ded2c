"""Training steps and evaluation, shared out among threads."""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from convforge_engine.backend import Evaluation, State, StepsDone, class_weights
from convforge_engine.cpu import partition, passes
from convforge_engine.cpu.inputs import augmented, normalised
from convforge_engine.cpu.operations import weight_gradient
from convforge_engine.cpu.optimizers import update
from convforge_engine.cpu.team import Team
from convforge_engine.data.dataset import Dataset, SplitName
from convforge_engine.network import Floats, Layer, Network
from convforge_engine.randomness import Bits, dropout_keeps, shuffled
from convforge_engine.schedule import Steps
from convforge_engine.spec import TrainingSpec


class _Share(NamedTuple):
    """One chunk's part of a layer's gradient."""

    biases: Floats
    # A conv layer's weight gradient. For a dense layer, the two matrices whose product it is: they
    # are far smaller, and are multiplied faster for many chunks at once.
    weights: tuple[Floats, ...]


class CpuBackend:
    def __init__(self, network: Network, spec: TrainingSpec, dataset: Dataset, team: Team) -> None:
        self._network = network
        self._spec = spec
        self._dataset = dataset
        self._normalisation = dataset.normalisation
        self._class_weights = class_weights(spec, dataset)
        self._team = team
        self._rounds = partition.rounds(network, spec.batch_size)

    def get_state(self) -> State:
        return deepcopy(self._state)

    def set_state(self, state: State) -> None:
        self._state: State = deepcopy(state)
        self._gradient = np.empty_like(state.parameters)  # summed over the batch

    def start_steps(self, steps: Steps) -> Callable[[], StepsDone]:
        def run() -> StepsDone:
            began = time.perf_counter()
            with np.errstate(all="ignore"):  # divergence shows in the loss
                losses = [self._step(step) for step in steps]
            return StepsDone(sum(losses) / len(losses), time.perf_counter() - began)

        return run

    def evaluate(self, split: SplitName) -> Evaluation:
        data = self._dataset.splits[split]

        def logits(chunk: slice) -> Floats:
            inputs = normalised(data.images[chunk], self._normalisation)
            return passes.logits(self._network, self._state.parameters, inputs)

        chunks = partition.chunks(self._network, len(data))
        scores = np.concatenate(self._team.map(logits, chunks))
        with np.errstate(all="ignore"):
            losses, _ = passes.cross_entropy(scores, data.labels)
        return Evaluation(scores.argmax(axis=1).astype(np.int32), losses)

    def _step(self, step: np.void) -> float:
        order = _order(int(step["order_key"]), len(self._dataset.splits["train"]))
        loss = 0.0
        self._gradient.fill(0)
        for chunks in self._rounds:
            results = self._team.map(partial(self._train_chunk, step, order), chunks)
            loss += sum(chunk_loss for chunk_loss, _ in results)
            for index, layer in enumerate(self._network.layers):
                self._add_gradient(layer, [shares[index] for _, shares in results])
        self._team.map(partial(self._update, step), partition.parameter_pieces(self._network))
        return loss / self._spec.batch_size

    def _train_chunk(self, step: np.void, order: Bits, chunk: slice) -> tuple[float, list[_Share]]:
        network, parameters, key = self._network, self._state.parameters, step["noise_key"]
        data, slots = self._dataset.splits["train"], np.arange(chunk.start, chunk.stop)
        picked = order.take(step["position"] + slots, mode="wrap")
        images = augmented(data.images[picked], self._spec.augment, key, slots)
        keeps = {
            index: dropout_keeps(key, index, slots, layer.filters, layer.dropout)
            for index, layer in enumerate(network.layers)
            if layer.dropout
        }
        inputs = normalised(images, self._normalisation)
        activations = passes.forward(network, parameters, inputs, keeps)
        losses, gradient = passes.cross_entropy(
            activations[-1].outputs[:, 0, 0], data.labels[picked], self._spec.label_smoothing
        )
        weights = self._class_weights[data.labels[picked]]
        gradient *= weights[:, None]
        shares = [_share(at) for at in passes.backward(network, parameters, activations, gradient)]
        return float((losses * weights).sum()), shares[::-1]

    def _add_gradient(self, layer: Layer, shares: Sequence[_Share]) -> None:
        weights, biases = layer.weights(self._gradient), layer.biases(self._gradient)
        biases += np.sum([share.biases for share in shares], axis=0)
        if not layer.dense:
            for share in shares:
                weights += share.weights[0]
            return
        outputs, inputs = map(np.concatenate, zip(*(s.weights for s in shares), strict=True))

        def add(units: slice) -> None:
            weights[units, 0, 0] += outputs[:, units].T @ inputs

        self._team.map(add, partition.filter_pieces(layer))

    def _update(self, step: np.void, piece: slice) -> None:
        state = State(*(values[piece] for values in vars(self._state).values()))
        gradient = self._gradient[piece]
        gradient /= self._spec.batch_size
        update(self._spec.optimizer, step, state, gradient)


def _share(gradient: passes.Gradient) -> _Share:
    layer, patches, unpooled, biases = gradient
    if layer.dense:
        [(_, inputs)] = patches
        return _Share(biases, (unpooled[0, :, 0, 0], inputs))
    return _Share(biases, (weight_gradient(layer, patches, unpooled),))


@lru_cache(maxsize=4)
def _order(key: int, count: int) -> Bits:
    return shuffled(key, np.arange(count), count)
