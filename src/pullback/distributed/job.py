"""This process's place in an MPI job, and the checks that keep a job from hanging."""

import atexit
import faulthandler
import functools
import hashlib
import itertools
import math
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from pullback.errors import MissingExtraError, PullbackError

JOIN_TIMEOUT = 60.0
TIMEOUT = 1800.0
_EAGER_SECONDS = 0.02  # A rank polls for this long before it starts to sleep between polls.
_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_EXIT = "exit"
_yield_core = getattr(os, "sched_yield", lambda: None)


class DistributedError(PullbackError, RuntimeError):
    """The ranks of a job are out of step."""


class Job:
    """The ranks that were started together, on a communicator of our own."""

    join_timeout = JOIN_TIMEOUT
    timeout = TIMEOUT

    def __init__(self) -> None:
        self.mpi = _start_mpi(self.join_timeout)
        self.comm = self.mpi.COMM_WORLD.Dup()
        self.rank: int = self.comm.rank
        self.size: int = self.comm.size
        machine = self.comm.Split_type(self.mpi.COMM_TYPE_SHARED, self.rank)
        self.local_rank: int = machine.rank
        machine.Free()
        self._process = os.getpid()
        if self.size > 1:
            atexit.register(self._leave)
        elif (launched := _launched_ranks()) > 1:
            raise DistributedError(
                f"mpiexec started {launched} ranks, but MPI sees one; mpiexec and the library that "
                f"mpi4py loaded ({self.mpi.get_vendor()[0]}) must come from the same MPI"
            )

    def agree(self, call: str, details: Sequence[str] = ()) -> None:
        """Waits for all ranks to make this same call, and raises on all of them if one does not.

        MPI itself would hang or mix up the data. The check costs 16 bytes, whatever the call.
        """
        if os.getpid() != self._process:
            raise DistributedError(f"{call}: a forked child is not a rank")
        text = [call, *details]
        digest = int.from_bytes(hashlib.sha256(repr(text).encode()).digest()[:7])
        extremes = np.array([digest, -digest], np.int64)
        self.wait(call, [self.comm.Iallreduce(self.mpi.IN_PLACE, extremes, self.mpi.MAX)])
        if extremes[0] != -extremes[1]:
            raise DistributedError(_first_difference(self.comm.allgather(text)))

    def wait(self, call: str, requests: Sequence[Any]) -> None:
        """MPI's own wait would spin on a core that a slower rank needs, and ignore Ctrl-C."""
        start = time.monotonic()
        limit = math.inf if call == _EXIT else self.timeout  # Another rank may still be saving.
        while not self.mpi.Request.Testall(requests):
            waited = time.monotonic() - start
            if waited > limit:
                self._abort(
                    f"{call}: the other ranks did not arrive in {limit:g} s; "
                    "pb.distributed.init(timeout=...) allows more"
                )
            if waited > _EAGER_SECONDS:
                time.sleep(min(waited / 500, 0.01))
            else:
                _yield_core()

    def _leave(self) -> None:
        """At exit. Left alone, MPI would wait for the other ranks, and they for this one."""
        if os.getpid() != self._process or self.mpi.Is_finalized():
            return
        if (error := getattr(sys, "last_value", None)) is not None:  # Python has printed it.
            self._abort(f"ending the job after {type(error).__name__}")
        try:
            self.agree(_EXIT)
        except (DistributedError, KeyboardInterrupt) as error:
            self._abort(str(error) or "interrupted")

    def _abort(self, reason: str) -> NoReturn:
        try:
            print(f"pullback.distributed, rank {self.rank}: {reason}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            time.sleep(0.2)  # mpiexec drops the output that it has not passed on yet.
        finally:
            self.mpi.COMM_WORLD.Abort(1)
            os._exit(1)


@functools.cache
def current() -> Job:
    return Job()


def _start_mpi(limit: float) -> Any:
    try:
        return _wait_for_all_ranks_to_join(limit) if _launched_ranks() > 1 else _import_mpi()
    except (ImportError, RuntimeError) as error:  # The second is mpi4py's for a missing library.
        purpose = "pb.distributed, besides an MPI library such as the wheel 'mpich',"
        raise MissingExtraError.of("mpi", purpose, ImportError(error)) from None


def _wait_for_all_ranks_to_join(limit: float) -> Any:
    """MPICH waits for ever for a rank that ended before it joined.

    It holds the GIL meanwhile, so only faulthandler's timer can end the wait. The traceback that
    the timer prints has this function's name to explain it.
    """
    faulthandler.dump_traceback_later(limit, exit=True, file=2)
    try:
        return _import_mpi()
    finally:
        faulthandler.cancel_dump_traceback_later()


def _import_mpi() -> Any:
    from mpi4py import MPI

    return MPI


def _launched_ranks() -> int:
    return max(int(os.environ.get(name, "1")) for name in _LAUNCHER_SIZES)


def _first_difference(calls: Sequence[Sequence[str]]) -> str:
    """Says where the first rank that differs from rank 0 does so."""
    rank = next(rank for rank, call in enumerate(calls) if call != calls[0])
    pairs = itertools.zip_longest(calls[0], calls[rank], fillvalue="nothing more")
    ours, theirs = next((a, b) for a, b in pairs if a != b)
    if calls[0][0] != calls[rank][0]:
        return (
            f"every rank must make the same calls, but rank 0 reached {ours} and rank {rank} "
            f"reached {theirs}; do the ranks have equal numbers of batches?"
        )
    return f"{calls[0][0]}: ranks must agree, but rank 0 has {ours} and rank {rank} has {theirs}"
