"""A trained model as a file to take elsewhere."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from convforge_engine.checkpoint import TrainedModel

if TYPE_CHECKING:
    from onnx import ModelProto

Format = Literal["onnx", "safetensors"]

OPSET = 13  # old enough for every maintained runtime


def export(model: TrainedModel, file_format: Format) -> bytes:
    """Leaves out the digests of the training images, which would show who was among them."""
    if file_format == "safetensors":
        return replace(model, trained_on=None).to_safetensors()
    content: bytes = _onnx(model).SerializeToString()
    return content


def _onnx(model: TrainedModel) -> "ModelProto":
    from onnx import TensorProto, helper, numpy_helper

    nodes = []
    constants: list[TensorProto] = []
    latest = "images"

    def then(operator: str, output: str, *operands: np.ndarray, **attributes: object) -> None:
        """Applies an operator to the latest result, and to constant operands."""
        nonlocal latest
        names = [f"{output}.constant{index}" for index in range(len(operands))]
        constants.extend(map(numpy_helper.from_array, operands, names))
        nodes.append(helper.make_node(operator, [latest, *names], [output], output, **attributes))  # type: ignore[arg-type]
        latest = output

    then("Cast", "floats", to=TensorProto.FLOAT)
    then("Sub", "centred", model.normalisation.mean)
    then("Div", "normalised", model.normalisation.deviation)
    then("Transpose", "channels_first", perm=[0, 3, 1, 2])
    shape = model.network.image
    for layer in model.network.layers:
        weights, biases = layer.weights(model.parameters), layer.biases(model.parameters)
        if layer.name.startswith("conv"):
            after = (layer.kernel - 1) * layer.same - layer.padding
            pads = [layer.padding, layer.padding, after, after]
            filters = weights.transpose(0, 3, 1, 2)
            then("Conv", layer.name, filters, biases, kernel_shape=[layer.kernel] * 2, pads=pads)
            if layer.pool > 1:
                window = [layer.pool] * 2
                then("MaxPool", f"{layer.name}.pool", kernel_shape=window, strides=window)
        else:
            # Our maps are flattened by row, column, then channel; these by channel first.
            matrix = weights.reshape(-1, *shape).transpose(0, 3, 1, 2).reshape(layer.filters, -1)
            then("Flatten", f"{layer.name}.flat")
            then("Gemm", layer.name, matrix, biases, transB=1)
        if layer.activation:
            then("Relu", f"{layer.name}.relu")
        shape = layer.output
    then("Softmax", "probabilities", axis=1)

    images = helper.make_tensor_value_info(
        "images", TensorProto.UINT8, ["batch", *model.network.image], model.rule.description
    )
    result = helper.make_tensor_value_info(latest, TensorProto.FLOAT, ["batch", len(model.classes)])
    graph = helper.make_graph(nodes, "classifier", [images], [result], constants)
    exported = helper.make_model_gen_version(
        graph, producer_name="convforge", opset_imports=[helper.make_opsetid("", OPSET)]
    )
    described = {
        "format_version": "1",
        "classes": json.dumps(model.classes, ensure_ascii=False),
        "resize": model.rule.description,
    }
    helper.set_model_props(exported, described)
    return exported
