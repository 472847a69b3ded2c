"""A trained model as a file to take elsewhere."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from convforge_engine.checkpoint import TrainedModel
from convforge_engine.cpu.activations import GELU_CUBIC, GELU_LINEAR
from convforge_engine.data.dataset import Shape
from convforge_engine.network import NORM_EPSILON, Floats, Layer

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, TensorProto

Format = Literal["onnx", "safetensors"]

OPSET = 13  # old enough for every maintained runtime


def export(model: TrainedModel, file_format: Format) -> bytes:
    """Leaves out the digests of the training images, which would show who was among them."""
    if file_format == "safetensors":
        return replace(model, trained_on=None).to_safetensors()
    content: bytes = _onnx(model).SerializeToString()
    return content


class _Graph:
    """ONNX nodes in order. Each result has its node's name."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, operator: str, *operands: str | np.ndarray, **attributes: Any) -> str:
        from onnx import helper, numpy_helper

        name, inputs = f"{operator}{len(self.nodes)}", []
        for place, operand in enumerate(operands):
            inputs.append(operand if isinstance(operand, str) else f"{name}.constant{place}")
            if not isinstance(operand, str):
                self.constants.append(numpy_helper.from_array(operand, inputs[-1]))
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name


def _logits(graph: _Graph, model: TrainedModel) -> str:
    """Views go through the network together, as one larger batch."""
    from onnx import TensorProto

    values = graph.add("Cast", "images", to=TensorProto.FLOAT)
    values = graph.add("Sub", values, model.normalisation.mean)
    values = graph.add("Div", values, model.normalisation.deviation)
    values = graph.add("Transpose", values, perm=[0, 3, 1, 2])
    shape, changes = model.network.image, model.views.changes
    if len(changes) > 1:
        views = [_view(graph, values, shape, *change) for change in changes]
        values = graph.add("Concat", *views, axis=0)
    outputs: list[str] = []
    for layer in model.network.layers:
        values = _activated(graph, layer, _linear(graph, layer, model.parameters, values, shape))
        if layer.residual is not None:
            values = graph.add("Add", values, outputs[layer.residual])
        outputs.append(values)
        if layer.global_pool:
            values = graph.add(f"Global{layer.global_pool.title()}Pool", values)
        shape = layer.passed_on
    if len(changes) == 1:
        return values
    values = graph.add("Reshape", values, np.array([len(changes), -1, len(model.classes)]))
    return graph.add("ReduceMean", values, axes=[0], keepdims=0)


def _view(graph: _Graph, maps: str, image: Shape, offset: int, mirrored: bool) -> str:
    rows, columns = ((np.arange(side) + offset).clip(0, side - 1) for side in image[:2])
    maps = graph.add("Gather", maps, rows, axis=2)
    return graph.add("Gather", maps, columns[::-1] if mirrored else columns, axis=3)


def _linear(graph: _Graph, layer: Layer, parameters: Floats, values: str, shape: Shape) -> str:
    """A layer up to its activation. `shape` is its input's, before any flattening."""
    weights, biases = layer.weights(parameters), layer.biases(parameters)
    if not layer.name.startswith("conv"):
        # Our maps are flattened by row, column, then channel; these by channel first.
        matrix = weights.reshape(-1, *shape).transpose(0, 3, 1, 2).reshape(layer.filters, -1)
        return graph.add("Gemm", graph.add("Flatten", values), matrix, biases, transB=1)
    after = (layer.kernel - 1) * layer.same - layer.padding
    values = graph.add(
        "Conv",
        values,
        weights.transpose(0, 3, 1, 2),
        *([] if layer.has_norm else [biases]),
        kernel_shape=[layer.kernel] * 2,
        pads=[layer.padding, layer.padding, after, after],
    )
    if layer.pool > 1:
        window = [layer.pool] * 2
        values = graph.add("MaxPool", values, kernel_shape=window, strides=window)
    if layer.has_norm:
        scales, *running = layer.norm(parameters)
        return graph.add(
            "BatchNormalization", values, scales, biases, *running, epsilon=NORM_EPSILON
        )
    return values


def _activated(graph: _Graph, layer: Layer, values: str) -> str:
    if layer.activation != "gelu":
        return graph.add("Relu", values) if layer.activation else values
    # This opset has no GELU. (1 + tanh(x)) / 2 is the sigmoid of 2x.
    cubic, linear = (np.array(2 * factor, np.float32) for factor in (GELU_CUBIC, GELU_LINEAR))
    slope = graph.add("Add", graph.add("Mul", graph.add("Mul", values, values), cubic), linear)
    return graph.add("Mul", values, graph.add("Sigmoid", graph.add("Mul", values, slope)))


def _onnx(model: TrainedModel) -> "ModelProto":
    from onnx import TensorProto, helper

    graph, output = _Graph(), "probabilities"
    logits = _logits(graph, model)
    nodes = [*graph.nodes, helper.make_node("Softmax", [logits], [output], output, axis=1)]
    images = helper.make_tensor_value_info(
        "images", TensorProto.UINT8, ["batch", *model.network.image], model.rule.description
    )
    result = helper.make_tensor_value_info(output, TensorProto.FLOAT, ["batch", len(model.classes)])
    exported = helper.make_model_gen_version(
        helper.make_graph(nodes, "classifier", [images], [result], graph.constants),
        producer_name="convforge",
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    described = {
        "format_version": "1",
        "classes": json.dumps(model.classes, ensure_ascii=False),
        "resize": model.rule.description,
    }
    helper.set_model_props(exported, described)
    return exported
