"""Clocks, and the interleaving that makes ratios fair."""

import functools
import statistics
import time

import torch

import pullback as pb

ROUNDS = 3
SECONDS_PER_TURN = 0.04
SECONDS_TO_SETTLE = 0.01
"""Before a turn, so that the other library's threads stop spinning."""


def wall_clock(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@functools.cache
def _larger_than_l2():
    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def cuda_clock(work):
    """Device time from a cold L2. The GPU is held up first, so it never waits for the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(1_500_000)
    _larger_than_l2().zero_()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def queue_clock(work, repeats=20):
    """The time of one among many queued runs, for devices that have no events."""
    pb.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    pb.synchronize()
    return (time.perf_counter() - start) / repeats


def interleaved(clock, contenders, warm_up=True):
    """The median seconds of each function in a dict. They take turns, so drift hits all alike."""
    samples = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, work in contenders.items():
            time.sleep(SECONDS_TO_SETTLE)
            if warm_up:
                work()
            deadline = time.perf_counter() + SECONDS_PER_TURN
            samples[name].append(clock(work))
            while time.perf_counter() < deadline:
                samples[name].append(clock(work))
    return {name: statistics.median(times) for name, times in samples.items()}


@functools.cache
def ceilings(device, dtype, tf32):
    """Bytes per second of a large copy, and operations per second of a large matrix product.

    On a CPU that is the quicker library's, since PyTorch's leaves half of an AMD core idle.
    """
    on_gpu = device != "cpu"
    source = torch.randn(2**28 if on_gpu else 2**25, device=device)
    copy, side = torch.empty_like(source), 8192 if on_gpu else 1536
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    torch.backends.cuda.matmul.allow_tf32 = tf32
    works = {"copy": lambda: copy.copy_(source), "product": lambda: matrix @ matrix}
    if not on_gpu:
        own = pb.from_dlpack(matrix)
        works["ours"] = lambda: own @ own
    seconds = interleaved(cuda_clock if on_gpu else wall_clock, works)
    torch.backends.cuda.matmul.allow_tf32 = False
    return 2 * source.nbytes / seconds.pop("copy"), 2 * side**3 / min(seconds.values())
