"""Fetch one of timm's ResNets from the Hugging Face hub and write it as ONNX, with no need for PyTorch."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from onnx import NodeProto, TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


class DownloadError(Exception):
    """The hub cannot be reached, and the file is not in its local cache."""


def download(repository: str, filename: str) -> Path:
    try:
        return Path(hf_hub_download(repository, filename))
    # Besides its own errors, the client passes on those of whichever HTTP library its version uses.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise DownloadError(f"Cannot fetch {filename} of {repository} from the Hugging Face hub: {reason}") from error


def fetch_resnet(repository: str) -> bytes:
    """The ONNX model of a repository such as `timm/resnet18.a1_in1k`. Its batch and image size are symbolic."""
    return resnet_to_onnx(load_file(download(repository, "model.safetensors")))


def fetch_labels() -> Path:
    """A JSON file with the names of ImageNet's classes, which timm's repositories leave out."""
    return download("microsoft/resnet-50", "config.json")


def resnet_to_onnx(weights: dict[str, np.ndarray]) -> bytes:
    """Build the network that the weights' names spell out: `layer2.0.conv1.weight` is stage 2, block 0."""
    nodes: list[NodeProto] = []

    def node(kind: str, name: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [name], name=name, **attributes))
        return name

    def conv_norm(x: str, conv: str, norm: str, stride: int) -> str:
        size = weights[f"{conv}.weight"].shape[-1]
        x = node("Conv", conv, x, f"{conv}.weight", kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)
        statistics = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return node("BatchNormalization", norm, x, *statistics)

    def block(x: str, name: str, stride: int) -> str:
        # The block's first 3x3 convolution has the stride: the first of two, or the middle one of a bottleneck.
        strides = [1, stride, 1] if f"{name}.conv3.weight" in weights else [stride, 1]
        y = x
        for number, step in enumerate(strides, 1):
            y = conv_norm(y, f"{name}.conv{number}", f"{name}.bn{number}", step)
            if number < len(strides):
                y = node("Relu", f"{name}.act{number}", y)
        if f"{name}.downsample.0.weight" in weights:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return node("Relu", name, node("Add", f"{name}.add", y, x))

    x = node("Relu", "act1", conv_norm("image", "conv1", "bn1", 2))
    x = node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(1, 5):
        for index in itertools.count():
            if f"layer{stage}.{index}.conv1.weight" not in weights:
                break
            x = block(x, f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1)
    x = node("Flatten", "flatten", node("GlobalAveragePool", "global_pool", x))
    node("Gemm", "logits", x, "fc.weight", "fc.bias", transB=1)

    used = {name for each in nodes for name in each.input}
    graph = helper.make_graph(
        nodes,
        "resnet",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, "height", "width"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", len(weights["fc.bias"])])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in used],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
