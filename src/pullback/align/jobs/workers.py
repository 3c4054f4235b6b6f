"""Sharing subjects among the processes that `mpiexec` starts."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import pullback as pb
from pullback.align.errors import InputError

Map = Callable[..., Iterator[Any]]
"""As the built-in `map`: results come in the order of their arguments."""
_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_device: dict[str, str] = {}


@contextlib.contextmanager
def shared(device: str, threads: int | None) -> Iterator[Map | None]:
    """A `map` for the process that leads. Any others work for it, and are given None at the end."""
    launched = max(int(os.environ.get(name, 1)) for name in _LAUNCHER_SIZES)
    if launched == 1:
        yield map
        return
    from mpi4py import MPI
    from mpi4py.futures import MPICommExecutor

    if MPI.COMM_WORLD.size == 1:  # Each would align every subject.
        raise InputError(
            f"{launched} processes were started, but MPI sees one; mpiexec and the library that "
            "mpi4py loaded must come from the same MPI"
        )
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
