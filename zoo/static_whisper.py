"""whisper-tiny's decoder with a static cache, in the form in which sherpa-onnx exports it.

All layers share one tensor of keys and one of values, [layer, beam, place, channel]. A step writes its token at
`offset`, by assignments to slices, and the logits are the embedding table times the transposed result.
"""

import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

LAYERS = 4
HEADS = 6
WIDTH = 384
PLACES = 448
FRAMES = 1500


class StaticDecoder(nn.Module):
    def __init__(self, checkpoint: Path) -> None:
        super().__init__()
        prefix = "model.decoder."
        for name, tensor in load_file(checkpoint).items():
            if name.startswith(prefix):
                self.register_buffer(name.removeprefix(prefix).replace(".", "_"), tensor)
        self.register_buffer("mask", torch.full((PLACES, PLACES), -torch.inf).triu(1))

    def forward(
        self,
        tokens: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        cross_keys: torch.Tensor,
        cross_values: torch.Tensor,
        offset: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        count = tokens.shape[-1]
        stop = offset[0] + count
        x = functional.embedding(tokens, self.embed_tokens_weight) + self.embed_positions_weight[offset[0] : stop]
        for number in range(LAYERS):
            layer = f"layers_{number}"
            normed = self.norm(x, f"{layer}_self_attn_layer_norm")
            own_keys = keys[number, :, :stop, :]
            own_values = values[number, :, :stop, :]
            own_keys[:, -count:, :] = self.linear(normed, f"{layer}_self_attn_k_proj")
            own_values[:, -count:, :] = self.linear(normed, f"{layer}_self_attn_v_proj")
            x = x + self.attend(normed, own_keys, own_values, f"{layer}_self_attn", self.mask[:count, :count])
            keys[number, :, :stop, :] = own_keys
            values[number, :, :stop, :] = own_values
            normed = self.norm(x, f"{layer}_encoder_attn_layer_norm")
            x = x + self.attend(normed, cross_keys[number], cross_values[number], f"{layer}_encoder_attn")
            hidden = functional.gelu(self.linear(self.norm(x, f"{layer}_final_layer_norm"), f"{layer}_fc1"))
            x = x + self.linear(hidden, f"{layer}_fc2")
        logits = torch.matmul(self.embed_tokens_weight, self.norm(x, "layer_norm").permute(0, 2, 1)).permute(0, 2, 1)
        return logits, keys, values

    def attend(
        self, x: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, name: str, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        queries, keys, values = (
            y.view(*y.shape[:2], HEADS, -1) for y in (self.linear(x, f"{name}_q_proj"), keys, values)
        )
        scale = (WIDTH // HEADS) ** -0.25
        scores = (queries.permute(0, 2, 1, 3) * scale) @ (keys.permute(0, 2, 3, 1) * scale)
        weights = (scores if mask is None else scores + mask).softmax(-1)
        mixed = weights @ values.permute(0, 2, 1, 3)
        return self.linear(mixed.permute(0, 2, 1, 3).flatten(2), f"{name}_out_proj")

    def linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, getattr(self, f"{name}_weight"), getattr(self, f"{name}_bias", None))

    def norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.layer_norm(x, (WIDTH,), getattr(self, f"{name}_weight"), getattr(self, f"{name}_bias"))


def export(checkpoint: Path, path: Path) -> None:
    """Write the decoder of a `model.safetensors` from transformers as ONNX."""
    beams = {1: "beams"}
    inputs = {
        "tokens": (torch.zeros((2, 1), dtype=torch.int64), {0: "beams", 1: "tokens"}),
        "keys": (torch.zeros(LAYERS, 2, PLACES, WIDTH), beams),
        "values": (torch.zeros(LAYERS, 2, PLACES, WIDTH), beams),
        "cross_keys": (torch.zeros(LAYERS, 2, FRAMES, WIDTH), beams | {2: "frames"}),
        "cross_values": (torch.zeros(LAYERS, 2, FRAMES, WIDTH), beams | {2: "frames"}),
        "offset": (torch.tensor([3]), {}),
    }
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            StaticDecoder(checkpoint),
            tuple(example for example, _ in inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["logits", "new_keys", "new_values"],
            dynamic_axes={name: axes for name, (_, axes) in inputs.items()},
            opset_version=13,
            dynamo=False,
        )
