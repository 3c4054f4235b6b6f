"""What users do to the engine. `test_faults` runs each in a process of its own."""

import faulthandler
import functools
import gc
import itertools
import multiprocessing
import random
import resource
import signal
import sys
import threading
import time

import numpy as np

import pullback as pb
from pullback.backends import get_device
from pullback.compiler import store
from pullback.planning.builder import _build

store.is_open = False  # Compiling is among what they disturb.


class Training:
    """Many parameters, all of which take the same steps."""

    def __init__(self, device, count=24):
        self.parameters = [pb.ones(5, device=device, requires_grad=True) for _ in range(count)]
        self.optimiser = pb.optim.Adam(self.parameters, lr=1e-4)

    def step(self):
        self.optimiser.zero_grad()
        loss = sum(x.square() for x in self.parameters).sum()
        loss.backward()
        self.optimiser.step()
        return loss

    def state(self):
        """Each parameter's count of steps, and the bits of it and of its moments."""
        states = [(x, self.optimiser.state[x]) for x in self.parameters]
        return [
            (int(s["step"]), *(y.numpy().tobytes() for y in (x, s["exp_avg"], s["exp_avg_sq"])))
            for x, s in states
        ]


def interrupt(action, seconds):
    """Repeats `action` until a timer presses Ctrl-C. False if its error is lost."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job may ignore it.
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            action()
        time.sleep(1)  # The signal may be on its way.
    except KeyboardInterrupt:
        return True
    return False


def interrupt_training(device, times):
    _interrupt_eager_steps(device, times)
    _interrupt_jitted_steps(device, times // 4)


def _interrupt_eager_steps(device, times):
    training, rng = Training(device, 3), random.Random(0)
    expected = training.step().item()
    memory = get_device(device).memory
    before = memory.reserved_bytes
    for _ in range(times):
        assert interrupt(training.step, rng.uniform(1e-5, 1e-3))
        assert pb.is_grad_enabled()
    assert Training(device, 3).step().item() == expected
    assert memory.reserved_bytes - before < 256 * (100 + times // 10)


def _interrupt_jitted_steps(device, times):
    interrupted, steady, rng = Training(device), Training(device), random.Random(0)
    step, steady_step = pb.jit(interrupted.step), pb.jit(steady.step)
    step()
    for _ in range(times):
        assert interrupt(step, rng.uniform(1e-5, 5e-4))
        (state,) = set(interrupted.state())
    for _ in range(state[0]):
        steady_step()
    assert steady.state() == interrupted.state()


def new_kernels(device, number):
    """Compiles a kernel that no other `number` does, and checks it."""
    x, expected = pb.ones(9, device=device), 1 + bin(number)[2:].count("0")

    def function(x):
        for digit in bin(number)[2:]:
            x = x + 1 if digit == "0" else x.abs().sqrt().square().round()
        return x

    assert pb.jit(function)(x).tolist() == [expected] * 9


def interrupt_compiling(device, times):
    rng, numbers = random.Random(0), iter(range(2, 10**6))
    new_kernels(device, 1)

    def compile_another():
        new_kernels(device, next(numbers))

    for _ in range(times):
        assert interrupt(compile_another, rng.uniform(1e-4, 0.03))
    compile_another()


def drop_everything(device):
    """Prints each function written in Python that runs because one of our objects dies."""
    x = pb.ones(77, 3, device=device)
    step = pb.jit(lambda x: x.cumsum(0).sin().sum())
    kept = [step, step(x), step(x), x.t()[5:], pb.from_dlpack(np.ones(79)), x]
    if device == "cuda":
        kept.append(pb.from_dlpack(x))
    pb.synchronize()
    gc.collect()
    caches = [x for x in gc.get_objects() if type(x) is type(_build)]
    # The caches that can evict. LLVM's machines leave theirs only while interrupts are delayed.
    caches = [x for x in caches if hasattr(x, "__name__") and x.cache_parameters()["maxsize"]]
    caches = [x for x in caches if "pullback" in x.__module__ and x.__name__ != "_target_machine"]
    del x, step
    sys.setprofile(lambda frame, event, _: event == "call" and print(frame.f_code.co_qualname))
    kept.clear()
    for cache in caches:
        cache.cache_clear()
    gc.collect()
    sys.setprofile(None)


def interrupt_finalisers():
    """Presses Ctrl-C as each finaliser that is written in Python begins, in each place in turn."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    numbers, pressed = itertools.count(2), set()

    def work():
        number = next(numbers)
        new_kernels("cpu", number)
        x = pb.ones(number, requires_grad=True)
        pb.leaky_relu(x, 1 / number)  # Each slope has a kernel of its own.
        pb.jvp(lambda x: x.sin().sum(), (x,), (x,))
        pb.trace(lambda x: x.sin().sum(), x)
        pb.checkpoint(lambda x: x.sin().sin().sum(), x).backward()

    def press(frame, event, _):
        name = frame.f_code.co_name
        if event == "call" and name in ("__del__", "remove", "_remove", "weakref_cb"):
            place = frame.f_code, frame.f_back.f_code
            if place not in pressed:
                pressed.add(place)
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    work()
    gc.disable()
    for count in itertools.count():
        try:
            sys.setprofile(press)
            work()
            sys.setprofile(None)
        except KeyboardInterrupt:
            continue
        assert len(pressed) == count > 0, f"Ctrl-C was lost, in one of {pressed}"
        break
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def fork_while_threads_compile(times):
    done = threading.Event()

    def compile_until_done(number):
        while not done.is_set():
            new_kernels("cpu", number := number + 2)

    new_kernels("cpu", 1)
    threads = [threading.Thread(target=compile_until_done, args=(n,)) for n in (2, 3)]
    for thread in threads:
        thread.start()
    try:
        for number in range(times):
            child = multiprocessing.get_context("fork").Process(target=_child, args=(number,))
            child.start()
            child.join()
            assert child.exitcode == 0
    finally:
        done.set()


def _child(number):
    faulthandler.dump_traceback_later(60, exit=True)
    new_kernels("cpu", 1000 + number)


@pb.jit
def smoothed(x):
    return pb.avg_pool2d(x * 2, 3)


def _use(model, optimiser, function, x):
    @pb.jit
    def step():
        optimiser.zero_grad()
        model(x).sum().backward()
        optimiser.step()

    step()
    return function(model(x)).detach()


def use_workers(method, device):
    """Workers get a module with its optimiser, and a jitted function that has already run."""
    pb.set_num_threads(3)
    model, x = pb.nn.PReLU().to(device), pb.randn(1, 1, 400, 400, device=device)
    arguments = model, pb.optim.SGD(model.parameters(), 1e-6), smoothed, x
    _use(*arguments)
    with multiprocessing.get_context(method).Pool(1) as pool:
        theirs = pool.apply_async(_use, arguments).get(200)
        errors = []
        pool.apply_async(pb.ones, (2**30, 2**20), error_callback=errors.append).wait(200)
    assert isinstance(errors[0], pb.PullbackError)
    assert theirs.device == device
    np.testing.assert_array_equal(theirs.numpy(), _use(*arguments).numpy())


def long_tapes(device, eager, traced):
    def chain(x, length):
        y = x
        for _ in range(length // 2):
            y = (y + x).abs()
        return y

    def gradient(length, x):
        return pb.grad(chain(x, length), x)[0]

    x = pb.ones((), device=device, requires_grad=True)
    chain(x, eager)  # It is dropped whole.
    assert gradient(eager, x).item() == eager // 2 + 1
    forward, backward = functools.partial(chain, length=traced), functools.partial(gradient, traced)
    results = [
        pb.jvp(forward, (x,), (x,))[1],
        pb.grad(pb.checkpoint(forward, x), x)[0],
        pb.trace(backward, x)(x),
        pb.jit(backward)(x),
        pb.grad(pb.jit(forward)(x), x)[0],
    ]
    assert [result.item() for result in results] == [traced // 2 + 1] * 5


def many_sizes(device, count):
    """After each quarter, prints the kernels built, and the bytes of the pool and the process."""
    rng = random.Random(0)
    weight = pb.randn(8, 3, 3, 3, device=device, requires_grad=True)
    sizes = rng.sample([(h, w) for h in range(16, 140) for w in range(16, 140)], count)
    for number, (h, w) in enumerate(sizes, 1):
        image = pb.rand(1, 3, h, w, device=device, requires_grad=True)
        flow = pb.randn(1, 2, h, w, device=device, requires_grad=True)
        y = pb.interpolate(pb.warp(image, flow), (w + 3, h + 5), mode="bilinear")
        y = pb.max_pool2d(pb.conv2d(y, weight, padding=1), 2)
        pb.adaptive_avg_pool2d(pb.avg_pool2d(y, 2), 3).mean().backward()
        if number % (count // 4) == 0:
            assert np.isfinite(weight.grad.numpy()).all()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peak *= 1 if sys.platform == "darwin" else 1024
            print(_build.cache_info().misses, get_device(device).memory.reserved_bytes, peak)
