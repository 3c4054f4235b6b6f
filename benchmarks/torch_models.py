"""A training step of unchanged PyTorch models: `python -m benchmarks.torch_models --device cuda`.

Each model runs eagerly, under Inductor, under our patch and with our back end. Without `--device
cuda` the models are small. Losses and gradients are first compared with dropout off. A first step
counts what is compiled in it, so start with empty caches and give each model its own process.
"""

import argparse
import contextlib
import copy
import re
import time

import torch

import pullback.torch as pbt
from benchmarks import torch_zoo
from benchmarks.running import keep_freed_memory, report
from benchmarks.timing import interleaved
from pullback.torch.backend.compiling import compile_graph

SIDES = ("Eager", "Inductor", "Patch", "Back end")
COLUMNS = ("Model", *SIDES, "Ratio", "First step, s", "Inductor's", "GB", "Eager's")
BACKENDS = {"Inductor": "inductor", "Back end": compile_graph}


class Trainer:
    """The step is the forward pass, the backward pass and SGD."""

    def __init__(self, job, side, device):
        self.job, self.device, self.model = job, device, copy.deepcopy(job.model).train()
        is_compiled = side in BACKENDS
        self.run = torch.compile(self.model, backend=BACKENDS[side]) if is_compiled else self.model
        self.context = pbt.patch if side == "Patch" else contextlib.nullcontext
        # The rate is 0, so that every step and every side has the same weights.
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.0)

    def step(self):
        half = self.job.half if self.device == "cuda" else None
        self.optimizer.zero_grad()
        with torch.autocast(self.device, half, enabled=half is not None):
            loss = self.job.loss(self.run(*self.job.inputs))
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def outcome(self):
        loss, grads = self.step(), (x.grad for x in self.model.parameters())
        return loss, torch.cat([x.flatten() for x in grads if x is not None])

    def seconds(self, steps=1):
        wait = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        wait()
        return (time.perf_counter() - start) / steps

    def peak_gigabytes(self):
        """What a step adds to the weights and the batch."""
        self.optimizer.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step()
        return (torch.cuda.max_memory_allocated() - before) / 1e9


def make_job(name, device):
    torch.manual_seed(0)
    with torch.device(device):
        job = torch_zoo.JOBS[name](small=device == "cpu")
    with torch.no_grad():  # Attention begins on the centres of pixels, where a sample has a kink.
        for key, x in job.model.named_parameters():
            x += 0.01 * torch.randn_like(x) if "sampling_offsets" in key else 0
    torch_zoo.without_noise(job.model.to(device))
    return job


def check(name, job, found, expected, device):
    """TF32 and half types round much more than float32."""
    allowed = 1e-3 if device == "cpu" else 0.3 if job.half else 0.05
    for label, ours, theirs in zip(("loss", "gradient"), found, expected, strict=True):
        if not (gap := ((ours - theirs).norm() / theirs.norm()).item()) <= allowed:
            raise SystemExit(f"{name}: the {label} differs by {gap:.2g} of its size")


def measure(name, device, sides):
    torch.compiler.reset()
    job, on_gpu = make_job(name, device), device == "cuda"
    trainers, firsts, seconds = {side: Trainer(job, side, device) for side in sides}, {}, {}
    expected = trainers["Eager"].outcome()
    # A patch makes compiled code compile again, so it has its turn before the others begin.
    for turn in (["Eager", "Patch"], ["Eager", "Inductor", "Back end"]):
        chosen = {side: trainers[side] for side in turn if side in sides}
        for side, trainer in chosen.items():
            with trainer.context():
                firsts[side] = trainer.seconds()
                check(f"{name}, {side}", job, trainer.outcome(), expected, device)
        seconds |= interleaved(clock, chosen, warm_up=False)
    best = min(taken for side, taken in seconds.items() if side != "Back end")
    times = [f"{seconds[side] * 1e3:,.1f}" if side in sides else "" for side in SIDES]
    starts = [f"{firsts[side]:.0f}" if side in sides else "" for side in ("Back end", "Inductor")]
    peaks = [f"{trainers[x].peak_gigabytes():.1f}" if on_gpu else "" for x in ("Back end", "Eager")]
    return name, *times, f"{best / seconds['Back end']:.2f}×", *starts, *peaks


def clock(trainer):
    with trainer.context():
        trainer.step()
        return trainer.seconds(2)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.torch_models", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the models' names")
    parser.add_argument("--without", nargs="*", default=[], choices=("Inductor", "Patch"))
    options = parser.parse_args()
    keep_freed_memory()
    names = [name for name in torch_zoo.JOBS if re.search(options.only, name)]
    names = [name for name in names if options.device == "cuda" or "1080p" not in name]
    sides = [side for side in SIDES if side not in options.without]
    lines = (measure(name, options.device, sides) for name in names)
    report(f"torch models {options.device}", "A training step, in ms", COLUMNS, lines)


if __name__ == "__main__":
    main()
