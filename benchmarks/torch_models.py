"""A training step of unchanged PyTorch models: `python -m benchmarks.torch_models --device cuda`.

Each model runs eagerly, under Inductor, under our patch and with our back end. Without `--device
cuda` the models are small. Dropout is off, so that losses and gradients can first be compared.

On a GPU each model has a process for each side, with empty caches. They take their first steps side
by side, as far as its memory allows, and are then timed one at a time. On a CPU all run in turn,
with the usual caches. The patch takes turns with eager mode.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch._inductor.exc import InductorError

import pullback.torch as pbt
from benchmarks import torch_zoo
from benchmarks.results import LATEST, case_of, read_results
from benchmarks.running import keep_freed_memory, report
from benchmarks.timing import ROUNDS
from pullback.torch.backend.compiling import compile_graph

SIDES = ("Eager", "Inductor", "Patch", "Back end")
COLUMNS = (
    "Model", *SIDES, "Ratio", "Back end, first s", "Inductor, first s", "Back end, GB", "Eager, GB",
    "Inductor, GB", "Back end, error", "Eager, error", "Inductor, error",
)  # fmt: skip
SHARE_FOR_STEPS = 0.7
"""Of a GPU's memory. The rest is for the weights and contexts of all the processes."""
STEP_GIGABYTES = {
    "registration": 8, "planes": 2, "Deformable DETR": 14, "RAFT": 14, "RAFT at 1080p": 59,
    "RAFT at 1080p, with our CorrBlock": 45, "Mask2Former": 22, "RT-DETR": 17, "DeepLabV3": 14,
    "ConvNeXt": 9,
}  # fmt: skip
"""For the reference in strict float32 too, whose convolutions may take large workspaces."""
SECONDS_PER_TURN = 0.15


class Turns:
    """What the processes share."""

    def __init__(self, manager, processes, gigabytes):
        self.timing, self.ready = manager.Lock(), manager.Barrier(processes)
        self._free, self._changed = manager.Value(float, gigabytes), manager.Condition()
        self._most = gigabytes

    @contextlib.contextmanager
    def memory(self, gigabytes):
        gigabytes = min(gigabytes, self._most)
        with self._changed:
            self._changed.wait_for(lambda: self._free.value >= gigabytes)
            self._free.value -= gigabytes
        try:
            yield
        finally:
            torch.cuda.empty_cache()
            with self._changed:
                self._free.value += gigabytes
                self._changed.notify_all()


class Trainer:
    """The step is the forward pass, the backward pass and SGD."""

    def __init__(self, job, side, device):
        self.job, self.device = job, device
        self.run = self.model = job.model.train()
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
        loss = self.step()
        grads = [x.detach() * 0 if x.grad is None else x.grad for x in self.model.parameters()]
        found = loss.cpu(), torch.cat([x.flatten() for x in grads]).cpu()
        self.optimizer.zero_grad()
        return found

    def seconds(self, steps=1):
        wait = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        wait()
        return (time.perf_counter() - start) / steps

    def peak_gigabytes(self):
        """With the weights and the batch."""
        self.optimizer.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return torch.cuda.max_memory_allocated() / 1e9


def make_job(name, device):
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device(device):
        job = torch_zoo.JOBS[name](small=device == "cpu")
    with torch.no_grad():  # Attention begins on the centres of pixels, where a sample has a kink.
        for key, x in job.model.named_parameters():
            x += 0.01 * torch.randn_like(x) if "sampling_offsets" in key else 0
    torch_zoo.without_noise(job.model.to(device))
    return job


def first_step(trainer, side, take_memory):
    """Its outcome and its seconds. It takes memory once a graph is compiled, which is not timed."""
    if side == "Patch":
        take_memory()
        with trainer.context():
            return trainer.outcome(), math.nan
    backend = torch._dynamo.lookup_backend("inductor") if side == "Inductor" else compile_graph
    waits = []

    def compile_and_wait(*arguments):
        compiled = backend(*arguments)
        if not waits:
            start = time.perf_counter()
            take_memory()
            waits.append(time.perf_counter() - start)
        return compiled

    trainer.run, start = torch.compile(trainer.model, backend=compile_and_wait), time.perf_counter()
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        return trainer.outcome(), time.perf_counter() - start - waits[0]


def error_of(found, expected):
    pairs = zip(found, expected, strict=True)
    return max(((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in pairs)


def exact_outcome(job, device):
    """Eager mode's, with neither TF32 nor autocast."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return Trainer(job._replace(half=None), "Eager", device).outcome()


def check(name, side, error, eager_error):
    """Inductor's error is only shown."""
    if side != "Inductor" and not error <= 2 * eager_error + 1e-3:
        raise ValueError(f"{name}: {side} is off by {error:.2g}, and eager by {eager_error:.2g}")


def prepare(name, side, device, turns):
    """The trainers that one process times, after a comparison with eager mode; and some cells."""
    job = make_job(name, device)
    trainer, eager = Trainer(job, side, device), Trainer(job, "Eager", device)
    with contextlib.ExitStack() as held:
        memory = turns.memory(STEP_GIGABYTES[name])
        found, first = first_step(trainer, side, lambda: held.enter_context(memory))
        exact = exact_outcome(job, device)
        error, eager_error = error_of(found, exact), error_of(eager.outcome(), exact)
    check(name, side, error, eager_error)
    cells = {f"{side}, first s": f"{first:.1f}", f"{side}, error": f"{error:.2%}"}
    cells["Eager, error"] = f"{eager_error:.2%}"
    return {side: trainer} | ({"Eager": eager} if side == "Patch" else {}), cells


def timed(trainers, warm_steps):
    """They take turns, so drift hits all alike."""
    steps, samples = {}, {side: [] for side in trainers}
    for side, trainer in trainers.items():
        with trainer.context():
            quickest = min(trainer.seconds() for _ in range(warm_steps))
        steps[side] = math.ceil(SECONDS_PER_TURN / quickest)
    for _ in range(ROUNDS):
        for side, trainer in trainers.items():
            with trainer.context():
                samples[side].append(trainer.seconds(steps[side]))
    cells = {side: f"{statistics.median(x) * 1e3:,.1f}" for side, x in samples.items()}
    on_gpu = {side: x for side, x in trainers.items() if x.device == "cuda" and side != "Patch"}
    return cells | {f"{side}, GB": f"{x.peak_gigabytes():.2f}" for side, x in on_gpu.items()}


def measure(name, side, device, turns):
    """The cells of one model and side."""
    try:
        trainers, cells = prepare(name, side, device, turns)
    except (InductorError, torch.OutOfMemoryError):
        if side != "Inductor":
            raise
        return {side: "fails"}
    finally:
        torch.cuda.empty_cache()
        turns.ready.wait()
    with turns.timing, turns.memory(0):
        # The back end makes its CUDA graphs once their addresses have come a few times.
        return cells | timed(trainers, 5 if side == "Back end" else 2)


def measure_afresh(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(PULLBACK_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
        return measure(*arguments)


def measure_all(tasks, device):
    """The cells of each model and side."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        if device == "cpu":
            return [measure(*task, device, Turns(manager, 1, 0)) for task in tasks]
        gigabytes = SHARE_FOR_STEPS * torch.cuda.get_device_properties().total_memory / 1e9
        turns = Turns(manager, len(tasks), gigabytes)
        with ProcessPoolExecutor(len(tasks), context) as pool:
            started = [pool.submit(measure_afresh, *task, device, turns) for task in tasks]
            return [future.result() for future in started]


def row_of(cells):
    known = (side for side in SIDES if cells.get(side, "")[:1].isdigit())
    times = {side: float(cells[side].replace(",", "")) for side in known}
    ours = times.pop("Back end", None)
    ratio = {"Ratio": f"{min(times.values()) / ours:.2f}×"} if ours and times else {}
    return [(cells | ratio).get(column, "") for column in COLUMNS]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.torch_models", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the models' names")
    parser.add_argument(
        "--sides",
        nargs="+",
        choices=SIDES[1:],
        default=SIDES[1:],
        help="the others keep their latest figures",
    )
    options = parser.parse_args()
    keep_freed_memory()
    device, table = options.device, f"torch models {options.device}"
    names = [name for name in torch_zoo.JOBS if re.search(options.only, name)]
    names = [name for name in names if device == "cuda" or "1080p" not in name]
    latest = {case_of(row): row for row in read_results(LATEST).get(table, {}).get("rows", ())}
    rows = {name: latest.get(name, {"Model": name}) for name in names}
    tasks = [(name, side) for name in names for side in options.sides]
    batches = [[x for x in tasks if x[1] == side] for side in options.sides]
    for batch in batches if device == "cuda" else [tasks]:
        for (name, _), cells in zip(batch, measure_all(batch, device), strict=True):
            rows[name] |= cells
    report(table, "A training step, in ms", COLUMNS, map(row_of, rows.values()))


if __name__ == "__main__":
    main()
