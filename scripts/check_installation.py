"""Write a small model to the given path, and check that the installed package, not a checkout, runs it correctly."""

import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw


def main(path: Path) -> None:
    if not Path(tw.__file__).resolve().is_relative_to(Path(sys.prefix).resolve()):
        raise SystemExit(f"Tilewright was imported from {tw.__file__}, which is outside {sys.prefix}.")
    random = np.random.default_rng(0)
    x = random.standard_normal((1, 3, 16, 16), np.float32)
    weights = random.standard_normal((8, 3, 3, 3), np.float32)
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w"], ["sums"]), helper.make_node("Relu", ["sums"], ["y"])],
        "check",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(weights, "w")],
    )
    path.write_bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)]).SerializeToString())
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), (2, 3))
    expected = np.einsum("nchwij,ocij->nohw", windows, weights).clip(min=0)
    np.testing.assert_allclose(tw.load(path)(x), expected, rtol=0, atol=2e-5 * expected.max())
    print(f"Tilewright {tw.__version__} in {sys.prefix} gives the right result.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
