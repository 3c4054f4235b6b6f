"""What each rank runs in `test_distributed`: `python ranks.py SCENARIO [ARGUMENTS]`."""

import hashlib
import os
import signal
import sys
import time

import numpy as np

import pullback as pb
from pullback import distributed as dist
from pullback.distributed import exchange, job


def raises(message, call, *args):
    try:
        call(*args)
    except pb.PullbackError as error:
        if message in str(error):
            return
        raise
    raise AssertionError(f"no error about {message}")


class Model(pb.nn.Module):
    def __init__(self, seed):
        draw = np.random.default_rng(seed).normal
        self.weight = pb.nn.Parameter(pb.tensor(draw(size=(3, 2, 3, 3)), dtype=pb.float32))
        self.bias = pb.nn.Parameter(pb.tensor(draw(size=3), dtype=pb.float32))
        self.register_buffer("count", pb.tensor(seed))

    def forward(self, x):
        return pb.conv2d(x, self.weight, self.bias).tanh().square().mean()


def train(device, rank, size, compile=lambda fn: fn):
    """With `size` 1 it trains alone, on the whole of each batch."""
    model = Model(rank).to(device, memory_format=pb.channels_last)
    strides = model.weight.stride()
    if size > 1:
        dist.broadcast(model)
    optimiser = pb.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)

    @compile
    def backward(x):
        optimiser.zero_grad()
        model(x).backward()

    update = compile(optimiser.step)
    for batch in np.random.default_rng(9).normal(size=(4, 6, 2, 5, 5)):
        backward(pb.tensor(batch[rank::size], dtype=pb.float32, device=device))
        if size > 1:
            dist.average_gradients(model)
        update()
    assert (model.count.item(), model.weight.stride()) == (0, strides)
    return np.concatenate([x.numpy().ravel() for x in model.parameters()])


def check_training(device, rank, size):
    together = train(device, rank, size)
    np.testing.assert_allclose(together, train(device, 0, 1), atol=1e-5)
    assert train(device, rank, size).tobytes() == together.tobytes()
    np.testing.assert_allclose(train(device, rank, size, pb.jit), together, atol=1e-5)
    first = pb.tensor(together)
    dist.broadcast(first, src=size - 1)
    assert first.numpy().tobytes() == together.tobytes()
    return together


def check_sums(device, rank, size):
    """Sums are in the order of the ranks, wherever buckets are cut."""
    dtypes = [pb.float32, pb.bfloat16, pb.float16] + [pb.float64] * (device != "webgpu")
    shapes = [(), (0, 3), (1,), (7, 5), (301,)]
    rng = np.random.default_rng(0)
    grads = [
        pb.tensor(rng.normal(size=(size, *shape)) * 100, dtype=dtype)
        for shape in shapes
        for dtype in dtypes
    ]
    for bucket in (200, exchange.BUCKET_BYTES):
        exchange.BUCKET_BYTES = bucket
        leaves = [pb.zeros_like(grad[0], device=device) for grad in grads]
        for leaf, grad in zip(leaves, grads, strict=True):
            leaf.grad = grad[rank].to(device)
        dist.average_gradients(leaves)
        for leaf, grad in zip(leaves, grads, strict=True):
            terms = grad.numpy().astype(np.float64 if grad.dtype is pb.float64 else np.float32)
            expected = np.asarray(sum(terms[1:], terms[0]) / terms.dtype.type(size))
            assert leaf.grad.numpy().tobytes() == expected.astype(grad.numpy().dtype).tobytes()
    for dtype, value in ((pb.bool, 1), (pb.uint8, 255), (pb.int32, 2**31 - 1), (pb.int64, 2**60)):
        total = dist.all_reduce(pb.full((2,), value, dtype=dtype, device=device))
        assert (total.tolist(), total.device) == ([value * size] * 2, device)
    count, loss = pb.ones(2, dtype=pb.int32, device=device), pb.ones((), requires_grad=True) * rank
    dist.all_reduce(count)
    dist.all_reduce(loss, "mean")
    assert (count.tolist(), count.dtype, loss.item()) == ([size] * 2, pb.int32, (size - 1) / 2)
    halves = pb.tensor([60000.0, np.inf if rank else 0], dtype=pb.float16, device=device)
    assert dist.all_reduce(halves, "mean").tolist() == [60000, np.inf]


def check_disagreements(rank, size):
    some, none = pb.zeros(2), pb.zeros(2)
    some.grad = pb.full((2,), 6.0) if rank == 1 else None
    dist.average_gradients([none, some])
    assert (some.grad.tolist(), none.grad) == ([6 / size] * 2, None)
    # Each raises on every rank, and leaves the job fit to go on.
    other = pb.zeros(3, 2) if rank == 1 else pb.zeros(2, 3)
    raises("float32[2, 3] and rank 1 has tensor 1 as float32[3, 2]", dist.broadcast, [some, other])
    raises("nothing more", dist.average_gradients, [some, none][: 1 + rank])
    raises("same calls", dist.barrier if rank else lambda: dist.all_reduce(some))
    raises("inside jit", pb.trace, lambda x: dist.average_gradients([some]), some)
    raises("inside jit", pb.jit(dist.all_reduce), some)


def check_faults(device):
    """No rank is sent what a GPU has computed from a bad index."""
    x = pb.ones(2, device=device)
    if device != "cpu":
        x.gather(0, pb.tensor([2], device=device))
        raises("gather: an index is out of range", dist.all_reduce, x)
    assert dist.all_reduce(x, "mean").tolist() == [1, 1]


def check_traffic(size):
    """Counts the bytes that are handed to MPI. The communicator offers no other way to send."""
    sent, real = [], job.current().comm

    class Counting:
        Irecv = real.Irecv

        def Isend(self, data, peer):  # noqa: N802
            sent.append(data.nbytes)
            return real.Isend(data, peer)

        def Iallreduce(self, in_place, data, op):  # noqa: N802
            assert data.nbytes == 16
            return real.Iallreduce(in_place, data, op)

    leaves = [pb.zeros(3000) for _ in range(60)]
    for leaf in leaves:
        leaf.grad = leaf.detach()
    job.current().comm = Counting()
    dist.average_gradients(leaves)
    job.current().comm = real
    assert sum(sent) == 2 * (size - 1) * (60 * 3001 * 4) // size
    assert len(sent) == 4 * (size - 1)  # One bucket, and who has which gradient.


def healthy(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    assert dist.get_local_rank() == rank
    # A software adapter takes long to compile a convolution, and the sums test the exchange.
    trained = check_training("cpu" if device == "webgpu" else device, rank, size)
    check_sums(device, rank, size)
    check_disagreements(rank, size)
    check_faults(device)
    check_traffic(size)
    os.write(1, f"{hashlib.sha256(trained).hexdigest()}\n".encode())


def failing(how):
    if how == "never joins" and os.environ["PMI_RANK"] == "1":
        return
    dist.init(timeout=1 if how == "stalls" else 600, join_timeout=1 if how == "never joins" else 60)
    dist.barrier()
    if dist.get_rank() == 1:
        {
            "raises": lambda: 1 / 0,
            "exits": lambda: sys.exit(0),
            "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "stalls": lambda: time.sleep(600),
        }[how]()
    dist.all_reduce(pb.tensor(1.0))
    print("finished")


def alone():
    assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
    x = pb.tensor([1.0, 2.0])
    dist.broadcast(x)
    dist.average_gradients(x)
    raises("a rank below 1", dist.broadcast, x, 1)
    raises("takes floats", dist.all_reduce, pb.tensor(1), "mean")
    raises("'sum', 'mean'", dist.all_reduce, x, "max")
    raises("such as a state_dict", dist.broadcast, {"x": x})
    raises("pullback tensor", dist.average_gradients, 3)
    print(dist.all_reduce(x, "mean").tolist())


if __name__ == "__main__":
    pb.set_num_threads(1)
    globals()[sys.argv[1]](*sys.argv[2:])
