"""What the first call of a jitted step costs beyond tracing it, and beyond running it.

`python -m benchmarks.first_calls DEVICE` prints that in seconds, for a process's first step.
"""

import contextlib
import functools
import os
import sys
import tempfile
import time
from types import SimpleNamespace
from unittest import mock

import pullback as pb
from benchmarks import models
from pullback.backends.cuda.compiler import cuda_target
from pullback.compiler import lowering
from pullback.kernels.convolution.halo import layers as halo_layers
from pullback.kernels.convolution.halo import weights as halo_weights
from pullback.tracing import compiled, jitted


@contextlib.contextmanager
def timed(owner, name):
    """Gives a list, which gains the seconds of each call of `owner.name`."""
    function, seconds = getattr(owner, name), []

    def wrapper(*args):
        start = time.perf_counter()
        result = function(*args)
        seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(owner, name, wrapper):
        yield seconds


def beyond_tracing(step, *batch):
    """Making the graph's key counts, and so does loading the kernels."""
    step, seconds = pb.jit(step), []
    for _ in range(3):
        with (
            timed(jitted, "trace_variant") as tracing,
            timed(compiled.Compiled, "__init__") as keying,
        ):
            start = time.perf_counter()
            step(*batch)
            pb.synchronize()
            seconds.append(time.perf_counter() - start - sum(tracing) + sum(keying))
    return seconds[0] - min(seconds[1:])


def residual_step(device, layers):
    """A training step with a dozen nodes for each layer, and its argument."""
    weights = [pb.randn(16, 16, device=device, requires_grad=True) for _ in range(layers)]

    def loss(x):
        for weight in weights:
            x = x + 0.1 * (x @ weight).tanh()
        return x.square().mean()

    return training(pb.optim.Adam(weights), loss), pb.randn(8, 16, device=device)


def training(optimiser, loss):
    def step(*batch):
        optimiser.zero_grad()
        (value := loss(*batch)).backward()
        optimiser.step()
        return value.detach()

    return step


def model_step(name, device, number):
    """One of the jobs of `models`, on inputs small enough that running it hides nothing."""
    job, options = models.JOBS[name], {}
    model = job.build(pb, False)
    if name == "registration":
        shape, options = (
            (20 + 3 * number, 30 + 5 * number, 40 + 7 * number),
            {"blur": "convolutions"},
        )
        model.velocity = pb.nn.Parameter(pb.randn(1, 3, *shape))
        batch = [pb.randn(1, 1, *shape, device=device) for _ in range(2)]
    elif name == "unet":
        batch = [pb.randn(1, 2, 32, 32, 32 + 16 * number, device=device)]
    else:
        images = pb.randn(2, 3, 96, 96 + 24 * number, device=device)
        batch = [images, pb.zeros(2, dtype=pb.int64, device=device)]
    loss = job.make_loss(pb, model.to(device), *batch, **options)
    return training(job.make_optimizer(pb, model.parameters()), loss), *batch


SIZED = {name: functools.partial(model_step, name) for name in models.JOBS}


def at_new_sizes(name, device):
    """The seconds at each size after the first, and how many kernels it added."""
    seconds, kernels = [], []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(5):
            step = SIZED[name](device, number)
            before = lowering._sightings.cache_info().misses
            with mock.patch.dict(os.environ, PULLBACK_CACHE_DIR=folder):
                seconds.append(beyond_tracing(*step))
            kernels.append(lowering._sightings.cache_info().misses - before)
    return seconds[1:], kernels[1:]


def halo_searches():
    """The seconds of each search, for the three passes of layers that have few channels."""
    device = SimpleNamespace(target=cuda_target(9, 0, 132), check_dtype=lambda dtype: None)
    conv = pb.ir.Conv((1,) * 3, ((1, 1),) * 3, (1,) * 3)
    with timed(halo_layers, "cheapest_tile") as first, timed(halo_weights, "cheapest_tile") as rest:
        for inputs, outputs in (1, 1), (2, 16), (16, 16), (16, 32), (48, 16), (16, 3):
            p = lowering.new_builder(device)
            x = p.empty((1, inputs, 160, 192, 224), pb.bfloat16)
            weight = p.empty((outputs, inputs, 3, 3, 3), pb.bfloat16)
            y = p.apply(conv, x, weight)
            p.apply(conv.input_backward(x.shape, weight.shape), y, weight)
            p.apply(conv.weight_backward(weight.shape), x, y)
    return first + rest


if __name__ == "__main__":
    print(beyond_tracing(*residual_step(sys.argv[1], 42)))
