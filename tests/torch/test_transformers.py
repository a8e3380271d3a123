"""Tiny models of ten families from transformers equal eager mode at three sizes.

Dynamo compiles the first size as fixed, compiles again for the second with open sizes, and reuses that for the third.
"""

import pytest

from tests.torch.checks import assert_same, compiled, steps, torch

transformers = pytest.importorskip("transformers")

VOCABULARY = 50
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYERS | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def tokens(size):
    return {"input_ids": torch.randint(3, VOCABULARY, (2, size))}


def padded_tokens(size):
    return tokens(size) | {"attention_mask": (torch.arange(size) < torch.tensor([[size], [size - 2]])).long()}


def translation(size):
    return padded_tokens(size) | {"decoder_input_ids": tokens(size - 2)["input_ids"]}


def images(size):
    return {"pixel_values": torch.randn(1, 3, 4 * size, 4 * size + 8)}


def batch_of_images(size):
    return {"pixel_values": torch.randn(size, 3, 16, 16)}


def sound(size):
    return {"input_values": torch.randn(1, 40 * size)}


MODELS = {
    "gpt2": (tokens, TEXT),
    "llama": (padded_tokens, TEXT | {"num_key_value_heads": 1}),
    "bert": (padded_tokens, TEXT),
    "bloom": (padded_tokens, TEXT),
    "t5": (translation, {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1}),
    "vit": (batch_of_images, LAYERS | {"image_size": 16, "patch_size": 4}),
    "swin": (batch_of_images, {"image_size": 16, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 2}),
    "convnextv2": (images, {"num_stages": 1, "hidden_sizes": [16], "depths": [1]}),
    "segformer": (images, {"num_encoder_blocks": 1, "hidden_sizes": [16], "depths": [1], "sr_ratios": [2]}),
    "wav2vec2": (sound, LAYERS | {"conv_dim": [16, 16], "conv_kernel": [10, 3], "conv_stride": [5, 2]}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_equals_eager_mode_at_three_sizes(name):
    make_inputs, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **settings)
    model = transformers.AutoModel.from_config(config).eval()
    # The initial weights are so small, and so many are 0, that a wrong layer would hardly show.
    for parameter in model.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    fast = compiled(model)
    for size in (5, 9, 12):
        inputs = make_inputs(size)
        assert_same(fast(**inputs).last_hidden_state, model(**inputs).last_hidden_state)
    assert any("MatMul" in step.ops for step in steps(fast, **inputs))
