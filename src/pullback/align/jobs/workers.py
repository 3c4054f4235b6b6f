"""Sharing subjects among the processes that `mpiexec` starts."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import pullback as pb

Map = Callable[..., Iterator[Any]]
"""As the built-in `map`: results come in the order of their arguments."""
_LAUNCHER_RANKS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_device: dict[str, str] = {}


@contextlib.contextmanager
def shared(device: str, threads: int | None) -> Iterator[Map | None]:
    """A `map` for the process that leads. Any others work for it, and are given None at the end."""
    if not any(name in os.environ for name in _LAUNCHER_RANKS):
        yield map
        return
    from mpi4py import MPI
    from mpi4py.futures import MPICommExecutor

    machine = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    busy = machine.allreduce(int(MPI.COMM_WORLD.rank > 0))
    pb.set_num_threads(threads or max(pb.get_num_threads() // max(busy, 1), 1))
    if device == "cuda" and (gpus := [name for name in pb.devices() if name.startswith("cuda")]):
        _device[gpus[0]] = gpus[machine.rank % len(gpus)]
    executor: Any
    with MPICommExecutor() as executor:
        try:
            yield executor and executor.map
        finally:
            if executor is not None:
                executor.shutdown(cancel_futures=True)


def own(device: str) -> str:
    """This process's GPU in place of the leader's, if its machine has several."""
    return _device.get(device, device)
