"""Time whole training steps under torch.compile against eager mode and Inductor."""

import copy
from collections.abc import Callable
from typing import Annotated

import torch
import typer

from benchmarks.report import Report, refuse_unknown, run
from tilewright.cli.measuring.comparison import time_in_turns
from zoo.tables import Table
from zoo.torch_models import TRAINED_MODELS, seeded

LOSS_TOLERANCE = 1e-4
# A rounding error that turns one ReLU on or off changes a gradient by far more than itself. So the gradients are held
# to a multiple of eager mode's own distance from float64, or to this share of their norm.
GRADIENT_TOLERANCE = 0.02
TIMES_EAGER_ERROR = 4


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(TRAINED_MODELS)}.")] = None,
    threads: Annotated[list[int] | None, typer.Option(min=1, help="By default, 1 and then 2.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long each engine is timed.")] = 2.0,
    inductor: Annotated[bool, typer.Option(help="Time Inductor too. It takes minutes to compile.")] = True,
) -> Report:
    """Print the median times of a forward pass, a backward pass and a step of SGD, and the faster rival's over ours."""
    refuse_unknown(names, TRAINED_MODELS)
    rows = []
    for name in names or TRAINED_MODELS:
        make, shape = TRAINED_MODELS[name]
        model = seeded(make()).train()
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        true = Trainer("eager", copy.deepcopy(model).double(), x.double())
        true.step()
        for count in threads or [1, 2]:
            torch.compiler.reset()
            torch.set_num_threads(count)
            backends = ("eager", "inductor", "tilewright") if inductor else ("eager", "tilewright")
            trainers = [Trainer(backend, model, x) for backend in backends]
            for trainer in trainers:
                trainer.step()
            check(trainers[-1], trainers[0], true)
            *rivals, ours = time_in_turns([trainer.step for trainer in trainers], seconds)
            times = [f"{each * 1e3:.0f}" for each in rivals] + [""] * (not inductor)
            size = "×".join(map(str, shape))
            rows.append([name, size, str(count), *times, f"{ours * 1e3:.0f}", f"{min(rivals) / ours:.2f}"])
    header = ["Model", "Batch", "Threads", "Eager (ms)", "Inductor (ms)", "Tilewright (ms)", "Ratio"]
    yield Table(header, rows, "training")


class Trainer:
    """A copy of the model with its optimiser. The rivals get channels-last, and Tilewright gets all as it is."""

    def __init__(self, backend: str, model: torch.nn.Module, x: torch.Tensor) -> None:
        self.model = copy.deepcopy(model)
        if backend != "tilewright":
            self.model, x = (each.to(memory_format=torch.channels_last) for each in (self.model, x))
        self._forward: Callable[[torch.Tensor], torch.Tensor] = self.model
        if backend != "eager":
            self._forward = torch.compile(self.model, backend=backend)
        self._x = x
        self._optimiser = torch.optim.SGD(self.model.parameters(), 1e-4)
        self.loss = 0.0

    def step(self) -> None:
        self._optimiser.zero_grad()
        scores = self._forward(self._x)
        labels = torch.arange(scores[:, 0].numel()).view_as(scores[:, 0]) % scores.shape[1]
        loss = torch.nn.functional.cross_entropy(scores, labels)
        loss.backward()
        self._optimiser.step()
        self.loss = loss.item()

    def gradient(self) -> torch.Tensor:
        return torch.cat([x.grad.flatten().double() for x in self.model.parameters() if x.grad is not None])


def check(ours: Trainer, eager: Trainer, true: Trainer) -> None:
    """Hold the first step's loss and gradients to those of float64."""
    error, eager_error = ((each.gradient() - true.gradient()).norm() / true.gradient().norm() for each in (ours, eager))
    if not abs(ours.loss - true.loss) <= LOSS_TOLERANCE * true.loss:
        raise SystemExit(f"The loss is {ours.loss}, and {true.loss} in float64.")
    if not error <= max(GRADIENT_TOLERANCE, TIMES_EAGER_ERROR * eager_error):
        raise SystemExit(f"The gradients differ from float64 by {error:.1e}, and eager mode's by {eager_error:.1e}.")


if __name__ == "__main__":
    run(main)
