"""Train a small network to tell faces from other pictures, in eager mode and with Tilewright, from the same start.

The 200 pictures of 25×25 pixels are the subset of Labeled Faces in the Wild that scikit-image ships.

    python -m examples.training
"""

import copy
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from skimage import data
from torch import nn

BATCH = 32
TRAINING_PICTURES = 160


class Outcome(NamedTuple):
    losses: list[float]
    """The mean loss of each epoch."""
    step_seconds: float
    accuracy: float


def load_pictures() -> tuple[torch.Tensor, torch.Tensor]:
    """The pictures and their labels, shuffled. The first half of the data set shows faces."""
    pictures = torch.from_numpy(data.lfw_subset()).float().unsqueeze(1)
    order = torch.randperm(len(pictures), generator=torch.Generator().manual_seed(0))
    return pictures[order], (order < len(pictures) // 2).long()


def make_network() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    torch.manual_seed(0)
    body = [block(1, 32), block(32, 32), nn.MaxPool2d(2), block(32, 64), block(64, 64)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2))


def train(network: nn.Module, forward: Callable[[torch.Tensor], torch.Tensor], epochs: int) -> Outcome:
    pictures, labels = load_pictures()
    batches = list(zip(pictures[:TRAINING_PICTURES].split(BATCH), labels[:TRAINING_PICTURES].split(BATCH)))
    optimiser = torch.optim.SGD(network.parameters(), lr=0.02, momentum=0.9)
    losses = []
    times = []
    for _ in range(epochs):
        total = 0.0
        for x, y in batches:
            started = time.perf_counter()
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(forward(x), y)
            loss.backward()
            optimiser.step()
            times.append(time.perf_counter() - started)
            total += loss.item()
        losses.append(total / len(batches))
    with torch.no_grad():
        guesses = network.eval()(pictures[TRAINING_PICTURES:]).argmax(1)
    return Outcome(losses, statistics.median(times), (guesses == labels[TRAINING_PICTURES:]).float().mean().item())


def main(epochs: int = 8) -> tuple[Outcome, Outcome]:
    network = make_network()
    twin = copy.deepcopy(network)
    eager = train(network, network, epochs)
    ours = train(twin, torch.compile(twin, backend="tilewright"), epochs)
    print(f"{'':18}{'Eager':>10}{'Tilewright':>12}")
    for epoch, losses in enumerate(zip(eager.losses, ours.losses), 1):
        print(f"{f'Loss in epoch {epoch}':18}{losses[0]:10.4f}{losses[1]:12.4f}")
    print(f"{'Held-out accuracy':18}{eager.accuracy:10.1%}{ours.accuracy:12.1%}")
    print(f"{'A step, in ms':18}{eager.step_seconds * 1e3:10.1f}{ours.step_seconds * 1e3:12.1f}")
    return eager, ours


if __name__ == "__main__":
    main()
