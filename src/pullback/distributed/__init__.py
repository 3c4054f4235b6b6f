"""Data-parallel training on MPI. Start a script with `mpiexec -n 2 python train.py`.

Every rank must make the same calls in the same order. Without `mpiexec` there is one rank.
"""

from pullback.distributed.collectives import (
    all_reduce,
    average_gradients,
    barrier,
    broadcast,
    get_local_rank,
    get_rank,
    get_world_size,
    init,
)

__all__ = [
    "all_reduce",
    "average_gradients",
    "barrier",
    "broadcast",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "init",
]
