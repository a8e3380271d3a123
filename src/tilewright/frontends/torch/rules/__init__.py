"""The rule for each op that Tilewright runs, by the op's name in torch.ops."""

from tilewright.frontends.torch.rules import arithmetic, layers, shapes

RULES = arithmetic.RULES | layers.RULES | shapes.RULES
