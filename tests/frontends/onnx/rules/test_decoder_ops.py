"""The ops of decoders, and the last of the numeric ops, against ONNX Runtime or against another form of the same."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import tilewright as tw
from tests.models import check, load, node, run, steps
from tests.reference import assert_close, random

ANGLES = random(40, 8) * 3
TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
CACHES = "y keys values"


def microsoft(kind, inputs, outputs="y", **attributes):
    return [node(f"com.microsoft.{kind}", inputs, outputs, **attributes)]


def step(lengths, tokens, places, depth=16):
    """The inputs of a GroupQueryAttention with 4 heads that share 2, after which the items have these lengths."""
    batch = len(lengths)
    shapes = {"q": (batch, tokens, 4 * depth), **dict.fromkeys("kv", (batch, tokens, 2 * depth))}
    shapes |= dict.fromkeys(("pk", "pv"), (batch, 2, places, depth))
    feeds = {name: random(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    return feeds | {"last": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32)}


def grouped(inputs="q k v pk pv last total", outputs=CACHES, **attributes):
    return microsoft("GroupQueryAttention", inputs, outputs, num_heads=4, kv_num_heads=2, **attributes)


@pytest.mark.parametrize(
    "sizes",
    [([20, 20], 20, 0), ([9, 4], 1, 8), ([9, 4], 1, 30), ([12], 3, 9)],
    ids=["prompt", "growing", "static", "chunk"],
)
def test_grouped_attention_is_one_step_after_one_copy_of_each_cache(sizes):
    feeds = step(*sizes)
    names = steps(check(grouped(), feeds, outputs=CACHES), *feeds.values())
    assert names.count("AppendToCache") == 2 and "Reshape" not in names
    assert sum(name.count("MatMul") == 2 for name in names) == 1


def test_new_tokens_land_anywhere_in_a_long_cache(target):
    for sizes in [([66], 5, 61), ([64, 65, 129, 1], 1, 130)]:
        check(grouped(), step(*sizes, depth=24), outputs=CACHES, threads=3)


def test_grouped_attention_needs_no_past():
    check(grouped("q k v _ _ last total"), step([5, 5], 5, 0), outputs=CACHES)


@pytest.mark.parametrize(
    ("shape", "attributes", "words"),
    [((1, 3, 48), {"num_heads": 5}, "5 heads"), ((1, 2, 3, 32), {}, "by 8 angles"), ((1, 2, 4, 16), {}, "do not")],
)
def test_a_rotary_embedding_that_does_not_fit_is_refused(shape, attributes, words):
    feeds = {"x": random(*shape), "places": np.array([[0, 1, 2]])}
    with pytest.raises(tw.InvalidArgumentError, match=words):
        run([node("RotaryEmbedding", "x cos sin places", **attributes)], feeds, TABLES, opset=23)


def test_grouped_attention_is_one_step_where_the_data_sets_its_length():
    feeds = step([9, 4], 1, 8)
    del feeds["total"]
    nodes = [node("ReduceMax", "last", "most", keepdims=0), node("Add", "most one", "total"), *grouped()]
    names = steps(check(nodes, feeds, {"one": np.int32(1)}, CACHES), *feeds.values())
    assert sum(name.count("MatMul") == 2 for name in names) == 1


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ("q k v pk pv last total cos sin", {"do_rotary": 1, "scale": 0.2, "softcap": 2.0, "local_window_size": 4}),
        ("packed _ _ pk pv last total cos sin", {"do_rotary": 1, "rotary_interleaved": 1}),
        ("q k v pk pv last total cos sin places bias", {"do_rotary": 1, "softcap": 2.0}),
        ("q k v pk pv last total _ _ _ _ sinks", {}),
        ("q k v pk pv last total", {"smooth_softmax": 1}),
        ("q k v pk pv last total", {"causal": 0, "softcap": -2.0}),
    ],
)
def test_the_options_of_grouped_attention(inputs, attributes):
    feeds = step([12], 3, 9, depth=32)
    feeds |= {"packed": np.concatenate([feeds[name] for name in "qkv"], -1), "places": np.array([[30, 2, 7]])}
    check(grouped(inputs, **attributes), feeds | {"bias": random(1, 4, 3, 12)}, TABLES | {"sinks": random(4)}, CACHES)


@pytest.mark.parametrize("inputs", ["", "places", "_ _ sinks"])
def test_a_padded_prompt_has_the_positions_of_onnx_runtime(inputs):
    feeds = step([6, 2], 6, 0) | {"places": np.array([[20, 3, 9, 1, 1, 0], [5, 6, 7, 8, 9, 10]])}
    nodes = grouped(f"q k v pk pv last total cos sin {inputs}", do_rotary=1)
    check(nodes, feeds, TABLES | {"sinks": random(4)}, CACHES)


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_layer_that_shares_a_cache_brings_no_keys(tokens):
    feeds = step([9], tokens, 9) | dict.fromkeys("kv", random(1, 0, 32))
    check(grouped("q k v pk pv last total cos sin", do_rotary=1), feeds, TABLES, CACHES)


@pytest.mark.parametrize("which", [1, 2])
def test_grouped_attention_gives_its_scores_or_weights(which):
    check(grouped(outputs=f"{CACHES} qk", qk_output=which), step([12], 3, 9), outputs="y qk")


def test_grouped_attention_normalises_its_queries_and_keys():
    feeds = step([12], 3, 9)
    gains = {"gq": random(16), "gk": random(16, seed=1)}
    y = load(grouped("q k v pk pv last total" + " _" * 7 + " gq gk", k_norm_epsilon=0.5), feeds, gains).run(feeds)["y"]
    for name, epsilon in (("q", 1e-6), ("k", 0.5)):
        heads = feeds[name].reshape(1, 3, -1, 16)
        normalised = heads / np.sqrt(np.square(heads).mean(-1, keepdims=True) + epsilon) * gains[f"g{name}"]
        feeds[name] = normalised.reshape(1, 3, -1)
    assert_close(y, run(grouped(), feeds))


@pytest.mark.parametrize("tokens", [1, 20])
def test_padding_and_unused_places_reach_no_result(tokens):
    feeds = step([25, 3], tokens, 30) | {"counts": np.int32([tokens, 1])}
    model = load(grouped("q k v pk pv last total" + " _" * 9 + " counts"), feeds)
    alone = {name: x[1:, :1] if name in "qkv" else x[1:] for name, x in feeds.items() if name != "total"}
    expected = model.run(alone | {"total": np.array(3, np.int32)})["y"]
    feeds["pk"][1, :, 2:] = np.nan
    feeds["pv"][1, :, 2:] = np.nan
    assert_close(model.run(feeds)["y"][1:, :1], expected)


@pytest.mark.parametrize(("places", "last"), [(4, 8), (30, 9), (30, -1)], ids=["cache", "total", "negative"])
def test_a_length_outside_the_cache_or_the_total_is_an_error(places, last):
    feeds = step([9], 1, places) | {"last": np.int32([last])}
    with pytest.raises(tw.InvalidArgumentError, match="GroupQueryAttention|out of range"):
        load(grouped(), feeds).run(feeds)


@pytest.mark.parametrize(
    ("shape", "places", "attributes"),
    [
        ((2, 3, 48), [5], {}),
        ((2, 3, 48), 5, {}),
        ((2, 4, 3, 16), [[1, 9, 4], [0, 1, 39]], {"interleaved": 1}),
        ((2, 1, 48), [[7], [3]], {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(shape, places, attributes):
    feeds = {"x": random(*shape), "places": np.array(places)}
    check(microsoft("RotaryEmbedding", "x places cos sin", **attributes), feeds, TABLES)


@pytest.mark.parametrize("places", [[5, 6, 7], [[5]]])
def test_positions_that_are_neither_an_offset_nor_one_for_each_token_are_refused(places):
    with pytest.raises(tw.InvalidArgumentError, match="position_ids has shape"):
        run(
            microsoft("RotaryEmbedding", "x places cos sin"),
            {"x": random(1, 3, 16), "places": np.array(places)},
            TABLES,
        )


@pytest.mark.parametrize("wrong", [{"state": random(1, 3, 1)}, {"w": random(1, 1, 3)}])
def test_a_causal_convolution_broadcasts_neither_its_state_nor_its_weights(wrong):
    feeds = {"x": random(1, 3, 4), "w": random(3, 1, 3), "state": random(1, 3, 2)} | wrong
    with pytest.raises(tw.InvalidArgumentError, match="cannot take the shape"):
        run([node("CausalConvWithState", "x w _ state", "y next")], feeds, opset=29)


def test_packed_inputs_of_multi_head_attention():
    packed = random(2, 5, 3, 3, 4)
    feeds = {name: packed[..., part, :].reshape(2, 5, 12) for part, name in enumerate("qkv")}
    feeds |= {"qkv": packed, "kv": packed[..., 1:, :]}
    results = [
        run(microsoft("MultiHeadAttention", x, num_heads=3), feeds, {"b": random(36)})
        for x in ("q k v b", "qkv _ _ b", "q kv _ b")
    ]
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])


@pytest.mark.parametrize("beams", ["", "beams"])
def test_a_static_cache_gives_what_a_growing_one_does(beams):
    feeds = {name: random(4, 1, 16, seed=seed) for seed, name in enumerate("qkv")}
    feeds |= {"pk": random(4, 2, 6, 8), "pv": random(4, 2, 6, 8, seed=1), "used": np.int32([3])}
    feeds["beams"] = np.random.default_rng(0).integers(0, 2, (2, 2, 6), np.int32)
    y, keys, _ = run(
        microsoft("MultiHeadAttention", f"q k v _ _ _ pk pv used {beams}", CACHES, num_heads=2), feeds, outputs=CACHES
    )
    expected_keys = feeds["pk"].copy()
    expected_keys[:, :, 3] = feeds["k"].reshape(4, 2, 8)
    np.testing.assert_array_equal(keys, expected_keys)
    rows = feeds["beams"].reshape(4, 6) + [[0], [0], [2], [2]] if beams else np.indices((4, 6))[0]
    grown = {name: np.take_along_axis(feeds[name], rows[:, None, :, None], 0)[:, :, :3] for name in ("pk", "pv")}
    assert_close(y, run(microsoft("MultiHeadAttention", "q k v _ _ _ pk pv", num_heads=2), feeds | grown))


def test_attention_with_rotation_a_static_cache_and_a_square_mask():
    feeds = {"x": random(2, 3, 16), "past": random(2, 2, 2, 9, 8), "used": np.int32([4])}
    feeds["mask"] = np.tile(np.tri(9, dtype=np.int32), (2, 1, 1, 1))
    constants = {"w": random(16, 48) / 4, "b": random(48)}
    attributes = {"num_heads": 2, "do_rotary": 1, "rotary_embedding_dim": 4, "past_present_share_buffer": 1}
    y = run(microsoft("Attention", "x w b mask past _ used", **attributes), feeds, constants)

    q, k, v = (
        (feeds["x"].astype(float) @ constants["w"] + constants["b"]).reshape(2, 3, 3, 2, 8).transpose(2, 0, 3, 1, 4)
    )
    for x in (q, k):
        turned = (x[..., :2] + 1j * x[..., 2:4]) * np.exp(1j * np.arange(4, 7)[:, None] / [1, 100])
        x[..., :4] = np.concatenate([turned.real, turned.imag], -1)
    k, v = (np.concatenate([past[:, :, :4], new], 2) for past, new in zip(feeds["past"], (k, v)))
    weights = np.exp(q @ k.swapaxes(2, 3) / 8**0.5) * np.tri(7)[4:]
    assert_close(y, (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(2, 3, 16))


def test_a_mask_of_lengths_and_offsets():
    feeds = {"x": random(2, 3, 16), "mask": np.int32([3, 2, 0, 3, 6, 0, 3, 6])}
    check(microsoft("MultiHeadAttention", "x x x _ mask", num_heads=2), feeds)


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes"),
    [
        ("Affine", "x", {"alpha": 2.0, "beta": -1.0}),
        ("Crop", "x", {"border": [1, 0, 0, 2]}),
        ("Crop", "x", {"border": [1, 2, 0, 0], "scale": [2, 3]}),
        ("DynamicSlice", "x one three axis", {}),
        ("ImageScaler", "x", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("ParametricSoftplus", "x", {"alpha": 2.0, "beta": -3.0}),
        ("Scale", "x", {"scale": 3.0}),
        ("ScaledTanh", "x", {"alpha": 2.0, "beta": 0.5}),
    ],
)
def test_retired_ops(kind, inputs, attributes):
    check(
        [node(kind, inputs, **attributes)], {"x": random(2, 3, 4, 5)}, {"one": [1], "three": [3], "axis": [2]}, opset=8
    )


@pytest.mark.parametrize("attributes", [{"border": [0, 0, 0, 5]}, {"border": [1, 1, 0, 0], "scale": [4, 2]}])
def test_a_crop_must_lie_inside_the_image(attributes):
    with pytest.raises(tw.InvalidArgumentError, match="do not fit"):
        run([node("Crop", "x", **attributes)], {"x": random(2, 3, 4, 5)}, opset=8)


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]
)
def test_weights_that_are_tiny_floats_are_widened(name):
    weights = (random(6, 3) * 2).astype(getattr(ml_dtypes, name))
    constants = {"w": weights, "s": random(3, 3), "z": np.zeros((3, 3), weights.dtype)}
    nodes = [node("DequantizeLinear", "w s z", "d", axis=0, block_size=2), node("MatMul", "x d")]
    x = random(2, 6)
    assert_close(run(nodes, {"x": x}, constants, opset=23), x @ (np.float32(weights) * constants["s"].repeat(2, 0)))
    for rounding in (node("CastLike", "x w"), node("QuantizeLinear", "x s z")):
        with pytest.raises(tw.UnsupportedError, match="element type FLOAT"):
            load([rounding], {"x": x}, constants, opset=23)


@pytest.mark.parametrize("seed", [{}, {"seed": 3.0}])
def test_multinomial_draws_each_class_as_often_as_its_probability(seed):
    probabilities = np.float32([[0, 0.1, 0.6, 0.3, 0], [0.5, 0, 0, 0, 0.5]])
    with np.errstate(divide="ignore"):
        feeds = {"x": np.log(probabilities) + 50}
    samples = run([node("Multinomial", "x", sample_size=20_000, **seed)], feeds)
    shares = np.array([np.bincount(row, minlength=5) / 20_000 for row in samples])
    assert samples.dtype == np.int32 and not shares[probabilities == 0].any()
    np.testing.assert_allclose(shares, probabilities, atol=0.025)


def test_bit_casts_of_16_bit_floats():
    x = np.float16(random(7))
    nodes = [node("BitCast", "x", "bits", to=TensorProto.INT16), node("BitCast", "bits", to=TensorProto.FLOAT16)]
    bits, y = run(nodes, {"x": x}, outputs="bits y", opset=26)
    np.testing.assert_array_equal(bits, x.view(np.int16))
    np.testing.assert_array_equal(y, x)
