"""oneDNN's ops in float64, from its documentation, for the formats and attributes that its sample graphs use."""

from functools import partial

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

NUMPY_TYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "s8": np.int8, "u8": np.uint8, "boolean": np.bool_}


def padded(x, begin, end, value=0.0):
    """A negative pad crops."""
    pads = [pad for pair in reversed(list(zip(begin, end))) for pad in pair]
    return functional.pad(torch.from_numpy(x), pads, value=value)


def convolution(a, x, weights, bias=None):
    assert (a["data_format"], a["weights_format"]) == ("NCX", "OIX")
    function = getattr(functional, f"conv{x.ndim - 2}d")
    x, bias = padded(x, a["pads_begin"], a["pads_end"]), None if bias is None else torch.from_numpy(bias)
    return function(x, torch.from_numpy(weights), bias, a["strides"], 0, a["dilations"], a["groups"]).numpy()


def conv_transpose(a, x, weights):
    assert (a["data_format"], a["weights_format"], any(a["output_padding"])) == ("NCX", "IOX", False)
    x, weights = torch.from_numpy(x), torch.from_numpy(weights)
    whole = functional.conv_transpose2d(x, weights, None, a["strides"], 0, 0, a["groups"], a["dilations"]).numpy()
    return padded(whole, [-pad for pad in a["pads_begin"]], [-pad for pad in a["pads_end"]]).numpy()


def windows(a, x, value):
    """One array for each tap."""
    assert a["data_format"] == "NCX" and set(a.get("dilations", [1])) == {1} and a["rounding_type"] == "floor"
    x = padded(x, a["pads_begin"], a["pads_end"], value).numpy()
    for tap in np.ndindex(*a["kernel"]):
        axes = zip(tap, x.shape[2:], a["kernel"], a["strides"])
        yield x[..., *(slice(at, size - width + at + 1, stride) for at, size, width, stride in axes)]


def max_pool(a, x):
    return np.max(list(windows(a, x, -np.inf)), 0)


def avg_pool(a, x):
    return sum(windows(a, x, 0.0)) / sum(windows(a, np.ones_like(x[:1, :1]), float(not a["exclude_pad"])))


def interpolate(a, x):
    assert (a["data_format"], a["coordinate_transformation_mode"]) == ("NCX", "half_pixel")
    sizes = a.get("sizes") or [int(size * scale) for size, scale in zip(x.shape[2:], a["scales"])]
    mode = "nearest-exact" if a["mode"] == "nearest" else ["linear", "bilinear", "trilinear"][x.ndim - 3]
    return functional.interpolate(torch.from_numpy(x), sizes, mode=mode).numpy()


def per_channel(vector, x):
    return np.reshape(vector, (-1,) + (1,) * (x.ndim - 2))


def batch_norm(a, x, *vectors):
    gamma, beta, mean, variance = (per_channel(vector, x) for vector in vectors)
    return (x - mean) / np.sqrt(variance + a["epsilon"]) * gamma + beta


def layer_norm(a, x, gamma=1, beta=0):
    assert a["begin_norm_axis"] == -1
    mean, variance = x.mean(-1), x.var(-1)
    return (x - mean[..., None]) / np.sqrt(variance[..., None] + a["epsilon"]) * gamma + beta, mean, variance


def group_norm(a, x, gamma, beta):
    return functional.group_norm(*map(torch.from_numpy, [x]), a["groups"], eps=a["epsilon"]).numpy() * per_channel(
        gamma, x
    ) + per_channel(beta, x)


def log_sum_exp(a, x):
    return torch.logsumexp(torch.from_numpy(x), a["axis"], keepdim=True).numpy()


def matmul(a, x, y, bias=0):
    assert not a["transpose_a"] and not a["transpose_b"]
    return x @ y + bias


def reduction(function):
    return lambda a, x: function(x, axis=tuple(a["axes"]), keepdims=bool(a["keep_dims"]))


def plain(function):
    return lambda a, *inputs: function(*inputs)


def gradients(function, inputs, dy):
    """The gradients of a function of torch's tensors, by autograd."""
    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    return tuple(x.numpy() for x in torch.autograd.grad(function(*leaves), leaves, torch.from_numpy(dy)))


def activation_backward(function):
    def backward(a, x, dy):
        assert not a.get("use_dst")
        return gradients(lambda x: function(a, x), [x], dy)

    return backward


def pool_backward(function, a, x, dy, value):
    pads = [pad for pair in reversed(list(zip(a["pads_begin"], a["pads_end"]))) for pad in pair]
    assert a["data_format"] == "NCX" and not a.get("exclude_pad")
    return gradients(lambda x: function(functional.pad(x, pads, value=value), a["kernel"], a["strides"]), [x], dy)


def batch_norm_training(a, x, old_mean, old_variance, gamma, beta):
    mean, variance = x.mean((0, 2, 3)), x.var((0, 2, 3))
    running = (old_mean + mean) / 2, (old_variance + variance) / 2
    return batch_norm(a, x, gamma, beta, mean, variance), *running, mean, variance


def batch_norm_backward(a, x, dy, mean, variance, gamma):
    deviation = np.sqrt(variance + a["epsilon"])
    normal = (x - per_channel(mean, x)) / per_channel(deviation, x)
    dgamma, dbeta = (dy * normal).sum((0, 2, 3)), dy.sum((0, 2, 3))
    centred = dy - (per_channel(dbeta, x) + normal * per_channel(dgamma, x)) / (x.size / len(gamma))
    return centred * per_channel(gamma / deviation, x), dgamma, dbeta


def convolution_backward(a, x, weights, dy):
    assert (a["data_format"], a["weights_format"], any(a["pads_begin"] + a["pads_end"])) == ("NCX", "OIX", False)
    geometry = {"stride": a["strides"], "dilation": a["dilations"], "groups": a["groups"]}
    return gradients(partial(functional.conv2d, **geometry), [x, weights], dy)


def conv_transpose_backward_data(a, dy, weights):
    """The convolution that a transposed one is the transpose of."""
    return convolution(a | {"weights_format": {"IOX": "OIX"}[a["weights_format"]]}, dy, weights)


TRAINING_KINDS = {
    "AbsBackward": activation_backward(lambda a, x: x.abs()),
    "AvgPoolBackward": lambda a, dy: pool_backward(functional.avg_pool2d, a, np.zeros(a["src_shape"]), dy, 0.0),
    "BatchNormForwardTraining": batch_norm_training,
    "BatchNormTrainingBackward": batch_norm_backward,
    "ClampBackward": activation_backward(lambda a, x: x.clamp(a["min"], a["max"])),
    "ConvTransposeBackwardData": conv_transpose_backward_data,
    "ConvolutionBackwardData": lambda a, dy, weights: convolution_backward(a, np.zeros(a["dst_shape"]), weights, dy)[0],
    "ConvolutionBackwardWeights": lambda a, x, dy: convolution_backward(a, x, np.zeros(a["weights_shape"]), dy)[1],
    "EluBackward": activation_backward(lambda a, x: functional.elu(x, a["alpha"])),
    "HardSigmoidBackward": activation_backward(lambda a, x: (x * a["alpha"] + a["beta"]).clamp(0, 1)),
    "MaxPoolBackward": lambda a, x, dy: pool_backward(functional.max_pool2d, a, x, dy, -np.inf),
    "PReLUBackward": lambda a, x, slope, dy: gradients(lambda x, w: torch.where(x > 0, x, x * w), [x, slope], dy),
    "ReLUBackward": activation_backward(lambda a, x: x.relu()),
    "SoftMaxBackward": lambda a, dy, y: y * (dy - (dy * y).sum(a["axis"], keepdims=True)),
    "SoftPlusBackward": activation_backward(lambda a, x: functional.softplus(x, a["beta"])),
}

KINDS = {
    **TRAINING_KINDS,
    "Abs": plain(np.abs),
    "Add": plain(np.add),
    "AvgPool": avg_pool,
    "BatchNormInference": batch_norm,
    "BiasAdd": lambda a, x, bias: x + per_channel(bias, x),
    "Clamp": lambda a, x: np.clip(x, a["min"], a["max"]),
    "Concat": lambda a, *inputs: np.concatenate(inputs, a["axis"]),
    "ConvTranspose": conv_transpose,
    "Convolution": convolution,
    "Dequantize": lambda a, x: (x - per_channel(a["zps"], x)) * per_channel(a["scales"], x),
    "Divide": plain(np.divide),
    "DynamicDequantize": lambda a, x, scales: x * per_channel(scales, x),
    "DynamicQuantize": lambda a, x, scales: x / per_channel(scales, x),
    "Elu": lambda a, x: np.where(x > 0, x, a["alpha"] * np.expm1(x)),
    "Exp": plain(np.exp),
    "GELU": lambda a, x: functional.gelu(torch.from_numpy(x)).numpy(),
    "GreaterEqual": plain(np.greater_equal),
    "GroupNorm": group_norm,
    "HardSwish": lambda a, x: x * np.clip(x + 3, 0, 6) / 6,
    "Interpolate": interpolate,
    "LayerNorm": layer_norm,
    "Log": plain(np.log),
    "LogSoftmax": lambda a, x: x - log_sum_exp(a, x),
    "MatMul": matmul,
    "MaxPool": max_pool,
    "Maximum": plain(np.maximum),
    "Minimum": plain(np.minimum),
    "Multiply": plain(np.multiply),
    "Quantize": lambda a, x: x / per_channel(a["scales"], x) + per_channel(a["zps"], x),
    "RMSNorm": lambda a, x, gamma: x / np.sqrt(np.mean(x * x, -1, keepdims=True) + a["epsilon"]) * gamma,
    "ReLU": lambda a, x: np.maximum(x, 0),
    "Reciprocal": plain(np.reciprocal),
    "ReduceL1": reduction(lambda x, **axes: np.abs(x).sum(**axes)),
    "ReduceL2": reduction(lambda x, **axes: np.sqrt(np.square(x).sum(**axes))),
    "ReduceMax": reduction(np.max),
    "ReduceMean": reduction(np.mean),
    "ReduceMin": reduction(np.min),
    "ReduceProd": reduction(np.prod),
    "ReduceSum": reduction(np.sum),
    "Round": plain(np.rint),
    "Select": plain(np.where),
    "Sigmoid": lambda a, x: (1 + np.tanh(x / 2)) / 2,
    "SoftMax": lambda a, x: (np.exp(x - log_sum_exp(a, x)), log_sum_exp(a, x)),
    "Square": plain(np.square),
    "StaticReshape": lambda a, x: x.reshape(a["shape"]),
    "StaticTranspose": lambda a, x: x.transpose(a["order"]),
    "Subtract": plain(np.subtract),
    "Tanh": plain(np.tanh),
    "TypeCast": lambda a, x: x,
}


def run(records, values):
    """Add the outputs of the ops, as a file's JSON has them, to `values`."""
    for record in records:
        attributes = {name: attribute["value"] for name, attribute in record["attrs"].items()}
        results = KINDS[record["kind"]](attributes, *(values[x["id"]].astype(np.float64) for x in record["inputs"]))
        for x, result in zip(record["outputs"], results if isinstance(results, tuple) else [results]):
            dtype = NUMPY_TYPES[x["dtype"]]
            if x["dtype"] in ("s8", "u8"):
                result = np.clip(np.rint(result), np.iinfo(dtype).min, np.iinfo(dtype).max)
            values[x["id"]] = result if x["dtype"] == "f32" else result.astype(dtype)
    return values
