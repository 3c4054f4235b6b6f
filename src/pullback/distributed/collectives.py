"""The calls that all ranks make together."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np

from pullback.autodiff import dispatch, mutation
from pullback.autodiff.mode import is_staging, mode, no_grad
from pullback.distributed import exchange
from pullback.distributed.job import JOIN_TIMEOUT, TIMEOUT, Job, current
from pullback.dtypes import int64
from pullback.errors import AutodiffError, DTypeError, OptionError
from pullback.functional.arguments import read_choice, read_int
from pullback.nn.module import Module, stored_like
from pullback.tensors.core import Tensor

Tensors = Module | Tensor | Iterable[Tensor]


def init(*, timeout: float = TIMEOUT, join_timeout: float = JOIN_TIMEOUT) -> None:
    """Joins the job, as the first of any other call here also would. Call it first in a script.

    The job ends with an error if a rank waits `join_timeout` seconds for the others to join, or
    `timeout` seconds for them in a later call.
    """
    for limit in (timeout, join_timeout):
        if not 0 < dispatch.as_number("init", limit) < 1e9:
            raise OptionError(f"init: timeouts must be seconds above 0 and below 1e9; got {limit}")
    Job.timeout, Job.join_timeout = timeout, join_timeout
    current()


def get_rank() -> int:
    """This process's number, from 0."""
    return current().rank


def get_local_rank() -> int:
    """This process's number among those on its machine, by which to choose a GPU."""
    return current().local_rank


def get_world_size() -> int:
    """The number of ranks."""
    return current().size


def barrier() -> None:
    """Waits until every rank has come here."""
    _begin("barrier", [])


@no_grad()
def broadcast(state: Tensors, src: int = 0) -> None:
    """Gives leaves, or a module's parameters and buffers, the values that they have on `src`."""
    named = _named("broadcast", state)
    if isinstance(state, Module):
        named += state.named_buffers()
    if not all(x.is_leaf for _, x in named):
        raise AutodiffError("broadcast: only leaves can be rebound; use .detach()")
    if not 0 <= (source := read_int("broadcast", "src", src)) < get_world_size():
        raise OptionError(f"broadcast: src must be a rank below {get_world_size()}; got {src}")
    job = _begin(f"broadcast from {source}", named)
    leaves = [x for _, x in named]
    for i, value in exchange.shared(job, leaves, source):
        leaves[i].assign(stored_like(value, leaves[i]))


@no_grad()
def average_gradients(parameters: Tensors) -> None:
    """Replaces each `.grad` by its mean over the ranks, with the same bits on all of them.

    A gradient that only some ranks have counts as zero on the others. One that none has stays
    None.
    """
    named = _named("average_gradients", parameters)
    job = _begin("average_gradients", named)
    if job.size == 1:
        return
    holders = np.array([x.grad is not None for _, x in named], np.int32)
    exchange.sum_in_place(job, holders)
    leaves = [x for (_, x), count in zip(named, holders, strict=True) if count]
    grads = [x.new_zeros(x.shape) if x.grad is None else x.grad for x in leaves]
    for i, mean in exchange.summed(job, grads, job.size):
        leaves[i].grad = stored_like(mean, leaves[i])
        grads[i] = mean  # Frees the rank's own.


def all_reduce(tensor: Tensor, op: Literal["sum", "mean"] = "sum") -> Tensor:
    """Gives `tensor` its sum or mean over the ranks, as PyTorch's does, and also returns that.

    What it returns has no history, and is int64 for integers and bool.
    """
    dispatch.check_tensor("all_reduce", tensor)
    is_mean = read_choice("all_reduce", "op", op, ("sum", "mean")) == "mean"
    if is_mean and not tensor.dtype.is_floating_point:
        raise DTypeError(f"all_reduce: a mean takes floats; got {tensor.dtype}")
    job = _begin(f"all_reduce to a {op}", [("a tensor", tensor)])
    terms = [tensor if tensor.dtype.is_floating_point else tensor.to(int64)]
    ((_, total),) = exchange.summed(job, terms, job.size if is_mean else 1)
    mutation.write("all_reduce", tensor, total.to(tensor), is_tracked=False)  # As in PyTorch.
    return total


def _named(where: str, given: Tensors) -> list[tuple[str, Tensor]]:
    if isinstance(given, Module):
        return list(given.named_parameters())
    if isinstance(given, Mapping):
        raise DTypeError(
            f"{where}: takes a module or its tensors; got a dict, such as a state_dict"
        )
    if isinstance(given, set | frozenset):
        raise DTypeError(f"{where}: tensors must be in one order on all ranks, so not in a set")
    listed = [given] if isinstance(given, Tensor) or not isinstance(given, Iterable) else [*given]
    dispatch.check_tensor(where, *listed)
    return [(f"tensor {i}", x) for i, x in enumerate(dict.fromkeys(listed))]


def _begin(call: str, named: Sequence[tuple[str, Tensor]]) -> Job:
    if mode.observers or is_staging():
        raise AutodiffError(
            f"{call}: ranks cannot talk inside jit, trace, jvp or checkpoint, since a graph would "
            "leave it out; call it between a jitted backward pass and a jitted update"
        )
    job = current()
    job.agree(call, [f"{name} as {x.dtype}{list(x.shape)}" for name, x in named])
    return job
