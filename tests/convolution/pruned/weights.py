"""Seeded weights with zeros."""

import numpy as np

from tests.reference import random


def pruned(*shape, zeros=0.9, block=1, seed=0, dtype=np.float32):
    """Each run of `block` positions on the first axis is zero together, with the chance `zeros`."""
    kept = np.random.default_rng([seed, *shape, 1]).random((-(-shape[0] // block), *shape[1:])) >= zeros
    return random(*shape, seed=seed, dtype=dtype) * kept.repeat(block, 0)[: shape[0]]
