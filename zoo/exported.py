"""Architectures from transformers, exported to ONNX with seeded weights. Nothing is downloaded."""

import io
import warnings
from collections.abc import Collection, Sequence

import torch
import transformers
from torch import nn

from zoo.torch_models import seeded

Shape = tuple[int, ...]


class _Outputs(nn.Module):
    """A model of transformers that returns the named fields of its result."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(x)
        return tuple(result[name] for name in self.names)


def export(model: nn.Module, shape: Shape, *outputs: str, damped: Collection[nn.Module] = ()) -> bytes:
    """The model with seeded weights, for an input "x" of this shape. The `damped` layers give results of size 0.1."""
    wrapped = seeded(_Outputs(model, outputs))
    file = io.BytesIO()
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        _scale_to_unit_size(wrapped, x, damped)
        torch.onnx.export(wrapped, (x,), file, input_names=["x"], output_names=outputs, opset_version=17, dynamo=False)
    return file.getvalue()


def _scale_to_unit_size(model: nn.Module, x: torch.Tensor, damped: Collection[nn.Module]) -> None:
    """Scale each convolution and linear layer so that its result on `x` has a root mean square of 1.

    No fixed scale does that behind SiLU and gates: the signal fades, until the outputs no longer depend on the input.
    """

    def scale(layer: nn.Module, _: object, y: torch.Tensor) -> torch.Tensor:
        size = y.square().mean().sqrt() * (10 if layer in damped else 1)
        for parameter in layer.parameters():
            parameter /= size
        return y / size

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear)]
    hooks = [layer.register_forward_hook(scale) for layer in layers]
    model(x)
    for hook in hooks:
        hook.remove()


def efficientnet_b0(shape: Shape) -> bytes:
    config = transformers.EfficientNetConfig(
        image_size=224, width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, num_labels=1000
    )
    model = transformers.EfficientNetForImageClassification(config)
    # A global mean, as in timm. The pool of transformers has a window larger than the map, which OpenVINO refuses.
    model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    return export(model, shape, "logits")


def regnet_y(shape: Shape) -> bytes:
    """RegNetY-800MF."""
    config = transformers.RegNetConfig(
        hidden_sizes=[64, 128, 320, 768], depths=[1, 3, 8, 2], groups_width=16, layer_type="y", num_labels=1000
    )
    return export(transformers.RegNetForImageClassification(config), shape, "logits")


def convnext_t(shape: Shape) -> bytes:
    config = transformers.ConvNextConfig(num_labels=1000)
    return export(transformers.ConvNextForImageClassification(config), shape, "logits")


def mobilevit_s(shape: Shape) -> bytes:
    config = transformers.MobileViTConfig(num_labels=1000)
    return export(transformers.MobileViTForImageClassification(config), shape, "logits")


def segformer_b0(shape: Shape) -> bytes:
    """SegFormer-B0, with the 150 classes of ADE20K."""
    config = transformers.SegformerConfig(num_labels=150)
    return export(transformers.SegformerForSemanticSegmentation(config), shape, "logits")


def rt_detr(shape: Shape) -> bytes:
    """RT-DETR-R18."""
    widths = [64, 128, 256, 512]
    backbone = transformers.RTDetrResNetConfig(
        hidden_sizes=widths, depths=[2] * 4, layer_type="basic", out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone, encoder_in_channels=widths[1:], hidden_expansion=0.5, decoder_layers=3, num_labels=80
    )
    model = transformers.RTDetrForObjectDetection(config)
    # Boxes say where the next layer samples maps of noise, so large moves of them would magnify rounding errors.
    box_heads = [model.model.enc_bbox_head, *model.model.decoder.bbox_embed]
    return export(model, shape, "logits", "pred_boxes", damped=[head.layers[-1] for head in box_heads])


def dinov2_small(shape: Shape) -> bytes:
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    return export(transformers.Dinov2Model(config), shape, "last_hidden_state")


def whisper_tiny_encoder(shape: Shape) -> bytes:
    return export(transformers.WhisperModel(transformers.WhisperConfig()).encoder, shape, "last_hidden_state")
