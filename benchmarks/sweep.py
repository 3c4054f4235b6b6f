"""Times every public function against PyTorch on drawn shapes, and prints the worst first.

    python -m benchmarks.sweep --only 'sort|topk' --size large --seed 3

A ratio is PyTorch's time over ours. Results are compared before they are timed.
"""

import argparse
import contextlib
import functools
import inspect
import itertools
import multiprocessing
import operator
import random
import re
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from typing import NamedTuple

import torch

import pullback as pb
from benchmarks.calls import CALLS, Draw
from benchmarks.kernels import PyTorch, to_pullback
from benchmarks.running import keep_freed_memory, report
from benchmarks.timing import SECONDS_TO_SETTLE
from pullback.autodiff.trees import leaves, map_leaves

ELEMENTS = {"small": 1 << 9, "large": 1 << 20}
GPU_FACTOR = 16
CHOICES = {"size": tuple(ELEMENTS), "layout": ("first", "last"), "through": ("eager", "bridge")}
ROUNDS, SECONDS_PER_TURN = 3, 0.002
RANDOM = re.compile("rand|dropout|multinomial")
UNTRACEABLE = re.compile("nonzero|masked_select|allclose|equal")
FAILED = "failed"
COLUMNS = ("Rank", "Case", "Shape", "PyTorch, µs", "Ours, µs", "Forward", "Ratio")
SUMMARY_COLUMNS = ("Calls", "Cases", "Under 0.8×", "Worst", "Geometric mean")


class Case(NamedTuple):
    name: str
    size: str
    layout: str
    through: str

    def __str__(self):
        return ", ".join(self)


class Timed(NamedTuple):
    case: Case
    shape: tuple
    theirs: float
    ours: float
    """Seconds for the forward pass and every gradient."""
    forward_ratio: float

    @property
    def ratio(self):
        return self.theirs / self.ours


def read_options():
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the functions")
    parser.add_argument("--seed", type=int, default=0)
    for name, choices in CHOICES.items():
        parser.add_argument(f"--{name}", choices=choices, help="by default, both")
    parser.add_argument("--sample", type=int, default=300, help="the most cases to time; 0 for all")
    parser.add_argument("--worst", type=int, default=12, help="how many cases to print")
    parser.add_argument("--workers", type=int, default=1, help="processes that compile at once")
    parser.add_argument(
        "--process-time", action="store_true", help="on one thread, for a machine that is busy"
    )
    return parser.parse_args()


def chosen_cases(options):
    ways = [[x] if (x := getattr(options, name)) else all_ for name, all_ in CHOICES.items()]
    names = [name for name in CALLS if re.search(options.only, name)]
    cases = [Case(*parts) for parts in itertools.product(names, *ways)]
    return random.Random(options.seed).sample(cases, min(options.sample or len(cases), len(cases)))


def with_tensors(function, tree):
    return map_leaves(lambda x: function(x) if isinstance(x, torch.Tensor) else x, tree)


def seed_for(m, y):
    """It lies in memory as `y` does, and varies, or else that of a softmax would cancel."""
    ramp = (m.arange(y.numel(), device=y.device) % 7).reshape(y.shape)
    return y.detach() * 0 + (ramp - 2)


def step(m, function, args, keywords):
    """Work that is only the forward pass, and work that also takes every gradient."""
    moving = [x for x in leaves(args) if getattr(x, "requires_grad", False)]
    forward = functools.partial(function, *args, **keywords)

    def roots():
        results = forward()
        results = results if isinstance(results, tuple) else (results,)
        return results, [y for y in results if getattr(y, "requires_grad", False)]

    seeds = [seed_for(m, y) for y in roots()[1]]

    def both():
        results, moved = roots()
        return *results, *m.autograd.grad(moved, moving, seeds)

    return forward, both if seeds else forward


def contenders(case, options):
    """PyTorch's `step` and ours, and the shape of the first input. None if either cannot run."""
    name, device = case.name.split()[0], options.device
    elements = ELEMENTS[case.size] * (GPU_FACTOR if device != "cpu" and case.size == "large" else 1)
    draw = Draw(f"{options.seed} {case.name} {case.size}", elements, case.layout == "last")
    with torch.device(device):
        args = [*CALLS[case.name](draw)]
    keywords = args.pop() if isinstance(args[-1], dict) else {}
    if not (tensors := [x for x in leaves(args) if isinstance(x, torch.Tensor)]):
        keywords |= {"device": device}
    theirs, ours = (operator.attrgetter(name)(m) for m in (PyTorch(), pb))
    try:
        reference = step(torch, theirs, args, keywords)
        reference[1]()
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        print(f"{case} is left out, as PyTorch fails: {error}"[:200], flush=True)
        return None
    if case.through == "bridge":
        if not tensors or UNTRACEABLE.match(name):
            return None
        ours = step(torch, getattr(pb.torch, name, None) or pb.torch.wrap(ours), args, keywords)
    else:
        own = with_tensors(
            lambda x: to_pullback(x, device).clone().requires_grad_(x.requires_grad), args
        )
        ours = step(pb, ours, own, keywords)
    return reference, ours, tuple(tensors[0].shape if tensors else ())


def check(case, theirs, ours):
    """By the norm of the error, since ties and corners may send single gradients elsewhere."""
    pairs = zip(*(x if isinstance(x, tuple) else (x,) for x in (theirs, ours)), strict=True)
    for expected, found in pairs:
        found = torch.from_dlpack(found.detach()) if isinstance(found, pb.Tensor) else found
        expected, found = (torch.as_tensor(x).detach().double() for x in (expected, found))
        assert found.shape == expected.shape, f"{case}: a result has the wrong shape"
        error = (found - expected).norm() / expected.norm().clamp(min=1e-3)
        assert RANDOM.match(case.name) or error < 0.02, f"{case}: the results differ by {error}"


def seconds(works, options):
    """The least for one call of each, which take turns. On a GPU the calls queue up."""
    clock = time.process_time if options.process_time else time.perf_counter
    finish = torch.cuda.synchronize if options.device == "cuda" else lambda: None

    def turn(work, repeats):
        finish()
        start = clock()
        for _ in range(repeats):
            work()
        finish()
        return (clock() - start) / repeats

    def warm_turn(work, repeats):
        if options.device == "cpu" and not options.process_time:
            time.sleep(SECONDS_TO_SETTLE)
        turn(work, 1)
        return turn(work, repeats)

    repeats = [max(int(SECONDS_PER_TURN / turn(work, 1)), 1) for work in works]
    rounds = [[*map(warm_turn, works, repeats)] for _ in range(ROUNDS)]
    return [*map(min, zip(*rounds, strict=True))]


def run(case, options, is_timed=True):
    if (found := contenders(case, options)) is None:
        return None
    theirs, ours, shape = found
    # On CUDA, PyTorch's padded `avg_pool` is wrong with channels last.
    is_last_on_cuda = options.device == "cuda" and case.layout == "last"
    is_suspect = is_last_on_cuda and case.name.startswith("avg_pool")
    reference = contenders(case._replace(layout="first"), options)[0] if is_suspect else theirs
    check(case, reference[1](), ours[1]())
    if not is_timed:
        return None
    forward = seconds([theirs[0], ours[0]], options)
    both = forward if ours[0] is ours[1] else seconds([theirs[1], ours[1]], options)
    return Timed(case, shape, *both, forward[0] / forward[1])


def attempt(case, options):
    """One case's failure must not lose the others' figures."""
    try:
        return run(case, options)
    except Exception as error:
        print(f"{case} failed: {error!r}"[:300], flush=True)
        return FAILED


def cells(x):
    times = (f"{1e6 * t:,.1f}" for t in (x.theirs, x.ours))
    return (
        str(x.case),
        "×".join(map(str, x.shape)),
        *times,
        f"{x.forward_ratio:.2f}×",
        f"{x.ratio:.2f}×",
    )


def summary(results):
    for through, size in itertools.product(CHOICES["through"], ELEMENTS):
        if ratios := [x.ratio for x in results if (x.case.through, x.case.size) == (through, size)]:
            counts = len(ratios), sum(ratio < 0.8 for ratio in ratios)
            means = min(ratios), statistics.geometric_mean(ratios)
            yield f"{size}, {through}", *map(str, counts), *(f"{x:.2f}×" for x in means)


def untimed():
    """Those that PyTorch lacks have benchmarks of their own, and the rest compute nothing."""
    covered = {name.split()[0] for name in CALLS}
    return [x for x in pb.__all__ if inspect.isfunction(getattr(pb, x)) and x not in covered]


def set_up(options):
    if options.process_time:
        pb.set_num_threads(1)
    torch.set_num_threads(pb.get_num_threads())
    torch.backends.cudnn.benchmark = True
    warnings.filterwarnings("ignore", "torch.searchsorted")  # That it copies is part of its time.


def warm_up(cases, options):
    """cuDNN's choices under this load go unused, since it keeps its deterministic ones apart."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for case in cases:
            with contextlib.suppress(Exception):  # It is reported when its turn comes.
                run(case, options, is_timed=False)
            free_memory()


def attempt_all(cases, options):
    outcomes = [attempt(case, options) for case in cases]
    free_memory()
    return outcomes


def free_memory():
    """The workers share one GPU."""
    pb.empty_cache()
    torch.cuda.empty_cache()


def in_workers(cases, options):
    """All compile their shares at once. Then each times its own, while the others wait."""
    context, count = multiprocessing.get_context("spawn"), options.workers
    shares = {
        ProcessPoolExecutor(1, context, set_up, (options,)): cases[i::count] for i in range(count)
    }
    wait([pool.submit(warm_up, share, options) for pool, share in shares.items()])
    found = [pool.submit(attempt_all, share, options).result() for pool, share in shares.items()]
    return [*itertools.chain(*found)]


def main():
    options = read_options()
    keep_freed_memory()
    set_up(options)
    outcomes = (in_workers if options.workers > 1 else attempt_all)(chosen_cases(options), options)
    results = sorted((x for x in outcomes if isinstance(x, Timed)), key=lambda x: x.ratio)
    name = f"sweep {options.device}"
    worst = ((str(rank), *cells(x)) for rank, x in enumerate(results[: options.worst], 1))
    report(f"{name} worst", "The worst cases", COLUMNS, worst)
    report(name, f"All cases, from seed {options.seed}", SUMMARY_COLUMNS, summary(results))
    if not options.only:
        print(f"\nNot timed here: {', '.join(untimed())}")
    raise SystemExit(FAILED in outcomes)


if __name__ == "__main__":
    main()
