"""Timing each kernel that a thread launches, eager or compiled."""

from __future__ import annotations

import collections
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pullback.autodiff import dispatch
from pullback.autodiff.mode import Executor, executed_by, is_staging
from pullback.backends import Array, Device
from pullback.backends.device import Timing
from pullback.compiler.runner import Runner
from pullback.errors import AutodiffError
from pullback.files import save_file
from pullback.graph import Op


class KernelRun(NamedTuple):
    """One launch of a kernel."""

    name: str
    device: str
    start: float
    """When the host launched it, in seconds since the profile began."""
    seconds: float
    nbytes: int
    """The size of the tensors that it was given."""


class Profiler(Executor):
    """Runs ops on plans of its own, which report each launch to `watch`."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self.launched: list[tuple[str, Device, float, Timing, int]] = []
        self._runners: dict[object, Runner] = {}

    def run(self, op: Op, arrays: list[Array], device: Device) -> list[Array]:
        layouts = tuple(array.layout for array in arrays)
        if (key := (op, device, layouts)) not in self._runners:
            self._runners[key] = dispatch.new_runner(op, device, layouts, self.watch)
        return self._runners[key](arrays)

    def watch(self, device: Device, name: str, nbytes: int, work: Callable[[], None]) -> None:
        start = time.perf_counter() - self._began
        self.launched.append((name, device, start, device.timed(work), nbytes))


class Profile:
    """What `profile` gives. Its text is a table of the kernels, the slowest first."""

    def __init__(self, profiler: Profiler) -> None:
        self._launched = profiler.launched

    @property
    def kernels(self) -> list[KernelRun]:
        """Each launch so far, in order."""
        return [
            KernelRun(name, device.name, start, timing(), nbytes)
            for name, device, start, timing, nbytes in self._launched
        ]

    def __str__(self) -> str:
        groups = collections.defaultdict(list)
        for run in (runs := self.kernels):
            groups[run.name].append(run)
        totals = {name: sum(run.seconds for run in group) for name, group in groups.items()}
        whole = sum(totals.values())
        width = max(map(len, [*groups, "kernel"]))

        def line(name: str, runs: list[KernelRun]) -> str:
            seconds, nbytes = sum(x.seconds for x in runs), sum(x.nbytes for x in runs)
            rate, share = (nbytes / seconds, seconds / whole) if seconds else (0, 0)
            return (
                f"{name:{width}} {len(runs):7} {seconds * 1e6:12,.1f} {nbytes / 1e6:10,.2f} "
                f"{rate / 1e9:8,.1f} {share:7.1%}"
            )

        header = f"{'kernel':{width}} {'calls':>7} {'time, us':>12} {'MB':>10} {'GB/s':>8}   share"
        lines = [line(name, groups[name]) for name in sorted(groups, key=lambda x: -totals[x])]
        return "\n".join([header, *lines, line("total", runs)])

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for Perfetto or chrome://tracing, with a row for each device."""
        events, free_at, rows = [], collections.defaultdict[str, float](float), dict[str, int]()
        for run in self.kernels:
            start = max(run.start, free_at[run.device])  # A GPU takes it when the last one ends.
            free_at[run.device] = start + run.seconds
            row = rows.setdefault(run.device, len(rows))
            times = {"ts": start * 1e6, "dur": run.seconds * 1e6}
            place = {"name": run.name, "ph": "X", "pid": 0, "tid": row}
            events.append(place | times | {"args": {"bytes": run.nbytes}})
        for name, row in rows.items():
            place = {"name": "thread_name", "ph": "M", "pid": 0, "tid": row}
            events.append(place | {"args": {"name": name}})
        save_file(path, [json.dumps({"traceEvents": events}).encode()], "write a profile")


@contextmanager
def profile(
    path: str | os.PathLike[str] | None = None, *, quiet: bool = False
) -> Iterator[Profile]:
    """Times the kernels that this thread launches in a `with` block, and then prints a table.

    With a `path` it also writes a Chrome trace. Jitted functions launch one kernel at a time here.
    """
    if is_staging():
        raise AutodiffError("profile: put it around the call of a jitted function, not inside")
    found = Profile(profiler := Profiler())
    with executed_by(profiler):
        yield found
    if not quiet:
        print(found)
    if path is not None:
        found.export_chrome_trace(path)
