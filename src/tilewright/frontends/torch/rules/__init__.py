"""The rule for each op that Tilewright runs, by the op's name in torch.ops."""

from tilewright.frontends.torch.rules import arithmetic, attention, gradients, layers, shapes

RULES = arithmetic.RULES | attention.RULES | gradients.RULES | layers.RULES | shapes.RULES
