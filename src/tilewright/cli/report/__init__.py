"""The page that `tilewright explain --html` writes."""

from pathlib import Path

from tilewright.cli.report.page import render
from tilewright.cli.report.profile import Profile
from tilewright.profiling import Explanation, measure_bandwidth
from tilewright.runtime.planner import Settings
from tilewright.support.atomic import open_atomically


def write_report(path: Path, explanation: Explanation, model: str, inputs: str) -> None:
    profile = Profile.of(explanation, measure_bandwidth(Settings(explanation.threads)))
    subtitle = f"{inputs}, target: {explanation.target}, threads: {explanation.threads}"
    with open_atomically(path) as file:
        file.write(render(profile, model, subtitle).encode())
