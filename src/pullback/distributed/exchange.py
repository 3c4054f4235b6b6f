"""Summing tensors over the ranks, in an order that MPI has no say in.

Tensors are packed into buckets on the host, and a bucket is cut into one piece for each rank. A
rank receives its piece from all the others, adds the pieces in the order of the ranks, and sends
the sum back to each. So it sends less than twice the bucket, however many ranks there are, and
no result depends on where the buckets or the pieces were cut.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pullback.distributed.job import Job
from pullback.dtypes import from_numpy, to_numpy, widened
from pullback.tensors import host
from pullback.tensors.core import Tensor, wrap

BUCKET_BYTES = 16 << 20
Flat = NDArray[Any]


def summed(job: Job, tensors: Sequence[Tensor], divisor: int = 1) -> Iterator[tuple[int, Tensor]]:
    """Each tensor's position, with its sum over the ranks divided by `divisor`."""
    for positions in _buckets(tensors):
        bucket = [tensors[i] for i in positions]
        flat = _packed(bucket)
        for part in _parts(flat):
            sum_in_place(job, part, divisor)
        yield from zip(positions, _unpacked(flat, bucket), strict=True)


def shared(job: Job, tensors: Sequence[Tensor], source: int) -> Iterator[tuple[int, Tensor]]:
    """Each tensor's position, with the value that it has on rank `source`."""
    for positions in _buckets(tensors):
        bucket = [tensors[i] for i in positions]
        flat = _packed(bucket)
        for part in _parts(flat):
            job.wait("broadcast", [job.comm.Ibcast(_bytes(part), source)])
        yield from zip(positions, _unpacked(flat, bucket), strict=True)


def sum_in_place(job: Job, flat: Flat, divisor: int = 1) -> None:
    """A reduce-scatter and an all-gather. Half types travel as they are, and add in float32."""
    pieces = np.array_split(flat, job.size)
    own = pieces[job.rank]
    terms = [own if rank == job.rank else np.empty_like(own) for rank in range(job.size)]
    _swap(job, pieces, terms)
    with np.errstate(all="ignore"):
        total = terms[0].astype(to_numpy(widened(from_numpy(flat.dtype))), copy=False)
        for term in terms[1:]:
            total += term.astype(total.dtype, copy=False)
        if divisor != 1:
            total /= divisor
        own[...] = total
    _swap(job, [own] * job.size, pieces)


def _swap(job: Job, outgoing: Sequence[Flat], incoming: Sequence[Flat]) -> None:
    """Sends each other rank its entry of `outgoing`, and fills its entry of `incoming`."""
    peers = [(job.rank + shift) % job.size for shift in range(1, job.size)]
    requests = [job.comm.Irecv(_bytes(incoming[peer]), peer) for peer in peers]
    requests += [job.comm.Isend(_bytes(outgoing[peer]), peer) for peer in peers]
    job.wait("exchange", requests)


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Positions of tensors that have one dtype and fit a bucket together, or of one large one."""
    for dtype in dict.fromkeys(x.dtype for x in tensors):
        bucket: list[int] = []
        filled = 0
        for position in (i for i, x in enumerate(tensors) if x.dtype is dtype):
            size = tensors[position].numel() * dtype.itemsize
            if bucket and filled + size > BUCKET_BYTES:
                yield bucket
                bucket, filled = [], 0
            bucket.append(position)
            filled += size
        yield bucket


def _parts(flat: Flat) -> list[Flat]:
    step = BUCKET_BYTES // flat.itemsize
    return [flat[start : start + step] for start in range(0, flat.size, step)]


def _places(flat: Flat, tensors: Sequence[Tensor]) -> list[Flat]:
    return np.split(flat, list(itertools.accumulate(x.numel() for x in tensors))[:-1])


def _packed(tensors: Sequence[Tensor]) -> Flat:
    flat = np.empty(sum(x.numel() for x in tensors), to_numpy(tensors[0].dtype))
    for x, place in zip(tensors, _places(flat, tensors), strict=True):
        if place.size:
            array = x.detach().contiguous()._array
            array.layout.device.read(array, _bytes(place))
    return flat


def _unpacked(flat: Flat, likes: Sequence[Tensor]) -> Iterator[Tensor]:
    for like, place in zip(likes, _places(flat, likes), strict=True):
        yield wrap(host.upload(place.reshape(like.shape), like._array.layout.device))


def _bytes(flat: Flat) -> NDArray[np.uint8]:
    return flat.view(np.uint8)
