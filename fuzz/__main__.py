"""Runs one fuzzer in checked mode, under caps on memory and time, and saves an input for each place that fails."""

import argparse
import importlib
import os
import random
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

import atheris

MEMORY, SECONDS_FOR_ONE = 3 << 30, 4
# Tracing kernels is most of the Python that runs, and no input steers it.
UNTRACED = ["tilewright.jit", "tilewright.kernels", "tilewright.runtime", "tilewright.routines"]


class Campaign:
    """It goes on after a finding. A crash of the process is left to libFuzzer, which saves that input too."""

    def __init__(self, target, folder, seconds):
        self.target, self.folder, self.seeds = target, folder, target.seeds(folder)
        self.places, self.end = set(), time.monotonic() + seconds
        self.runs = self.accepted = self.long = 0

    def mutate(self, data, most, seed):
        # Seeds enter here, and not as a corpus, which would have to be compiled in full before any mutation.
        rng = random.Random(seed)
        if len(data) < 16 or rng.random() < 0.6:
            data = rng.choice(self.seeds)
        return (atheris.Mutate(data, most) if rng.random() < 0.25 else self.target.mutate(data, rng))[:most]

    def test(self, data):
        self.runs += 1
        try:
            self.accepted += self.is_accepted(data)
        except TimeoutError as error:
            # It imports Tilewright, which atheris has to instrument first.
            from fuzz.timeouts import asks_for_long_work

            if asks_for_long_work(error, lambda: self.is_accepted(data)):
                self.long += 1
            else:
                self.report(data, error)
        except Exception as error:
            self.report(data, error)
        if time.monotonic() > self.end:
            counts = f"{self.runs} inputs, {self.accepted} accepted, {self.long} valid but long"
            print(f"{counts}, {len(self.places)} findings", flush=True)
            os._exit(bool(self.places))

    def is_accepted(self, data):
        from tilewright import Error

        signal.setitimer(signal.ITIMER_PROF, SECONDS_FOR_ONE)
        try:
            self.target.consume(data, self.folder)
        except Error:
            return False
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        return True

    def report(self, data, error):
        frames = traceback.extract_tb(error.__traceback__)
        last = [frames[0], *(frame for frame in frames if f"tilewright{os.sep}" in frame.filename)][-1]
        place = f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
        if place not in self.places:
            self.places.add(place)
            (self.folder / place).write_bytes(data)
            print(f"{self.folder / place}: {str(error)[:160]!r} at: {last.line}", flush=True)


def too_slow(*_):
    raise TimeoutError(f"over {SECONDS_FOR_ONE} s")


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("target", choices=["onnx_models", "graph_json", "sparse_files"])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"), help="for the seeds and the findings")
    options = parser.parse_args()
    folder = options.folder / options.target
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(TILEWRIGHT_CHECK="1", TILEWRIGHT_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with atheris.instrument_imports(include=["tilewright"], exclude=UNTRACED):
        target = importlib.import_module(f"fuzz.{options.target}")
    campaign = Campaign(target, folder, options.seconds)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    signal.signal(signal.SIGPROF, too_slow)
    flags = ["-max_len=32768", "-len_control=0", "-timeout=120", "-rss_limit_mb=0", "-verbosity=0", "-print_funcs=0"]
    atheris.Setup([sys.argv[0], *flags, f"-artifact_prefix={folder}/"], campaign.test, custom_mutator=campaign.mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
