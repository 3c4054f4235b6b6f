"""Loads mutant graph files and runs those that load, in a process with capped memory and time.

    python tests/support/fuzzing.py FOLDER FIRST END [DEVICE...]

tries the mutants from FIRST up to END, and prints each fault. Sound graphs are kept in FOLDER.
Anything but a result or a `PullbackError` is a fault, and kernels run in the checked mode. A
DEVICE of "dry-cpu" or "dry-cuda" plans and builds kernels but runs none, so it takes any size.
"""

import contextlib
import faulthandler
import functools
import math
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np

import pullback as pb
from mutants import Mutator
from programs import check_bounds_if_able
from pullback import ir
from pullback.autodiff.dispatch import apply_all
from pullback.backends import Code, get_device, registry
from pullback.backends.cache import Binary
from pullback.compiler import store
from pullback.dtypes import to_numpy
from pullback.errors import DomainError

MOST_BYTES = 4 << 30
MOST_SECONDS = 60
"""Of processor time, for each mutant."""
MOST_ELEMENTS = 2**14
"""In any tensor of a graph that really runs."""
HOSTILE = {
    True: [math.nan, math.inf, -math.inf, 1e30, -1e30, 2.0**31, -(2.0**31), 6e4, 0.0],
    False: [-1, 255, 2**31 - 1, -(2**31), 2**32, 2**63 - 1, -(2**63)],
}


def write_sound_graphs(folder):
    """Each row of the table with its gradients, and the ops that no row has."""
    import table
    from cases import CASES

    for number, row in enumerate(CASES):
        inputs = table.make_inputs(row, row.dtypes[0], dry_device("cpu"))
        function = functools.partial(table.with_gradients, row)
        pb.trace(function, *inputs).save(folder / f"{number:04}.graph")
    _other_ops(dry_device("cpu")).save(folder / "others.graph")


def _other_ops(device):
    norm = pb.nn.BatchNorm1d(3).to(device)
    momentum = functools.partial(pb.optim.SGD, momentum=0.9)
    optimisers = [kind(norm.parameters(), 0.1) for kind in (pb.optim.Adam, pb.optim.SGD, momentum)]

    def step(x, boxes):
        pb.manual_seed(0)
        norm(x * pb.rand_like(x) + pb.arange(4, device=device)).sum().backward()
        for optimiser in optimisers:
            optimiser.step()
        applied = [
            (ir.Barrier(), x),
            (ir.Moments((1,), 1e-5), x),
            (ir.NormBackward(True), *[x] * 8),
            (ir.SoftmaxBackward(False), x, x, x),
            (ir.Nms(0.5), boxes, boxes[:, 0]),
        ]
        return [*norm.state_dict().values()], [apply_all(op, inputs) for op, *inputs in applied]

    return pb.trace(step, pb.ones(2, 3, 4, device=device), pb.ones(5, 4, device=device))


@functools.cache
def dry_device(kind):
    from foreign import ELF, CompilingDevice, cuda_target

    target = cuda_target(9, 0, multiprocessors=132) if kind == "cuda" else get_device(kind).target
    name = f"dry-{kind}"
    store.is_open = False  # Its programs have no real kernels.
    registry._opened[name] = CompilingDevice(name, target, lambda k: Code.of(k, Binary("", ELF)))
    return name


def _input(rng, leaf, device):
    """Ordinary or hostile values, in any order in memory and perhaps reversed."""
    if device.startswith("dry"):
        return pb.zeros((), dtype=leaf.dtype, device=device).expand(leaf.shape).contiguous()
    order = rng.permutation(len(leaf.shape)) if rng.random() < 0.3 else np.arange(len(leaf.shape))
    shape, is_float = [leaf.shape[axis] for axis in order], leaf.dtype.is_floating_point
    values = rng.uniform(-1.5, 4, shape) if is_float else rng.integers(0, 5, shape)
    if rng.random() < 0.3:
        values = np.where(rng.random(shape) < 0.3, rng.choice(HOSTILE[is_float], shape), values)
    with np.errstate(all="ignore"):
        x = pb.tensor(np.asarray(values).astype(to_numpy(leaf.dtype)), device=device)
    x = x.permute(np.argsort(order).tolist())
    return x.flip(-1) if x.ndim and rng.random() < 0.1 else x


def _with_gradients(program, *inputs):
    leaves = [x for x in inputs if x.requires_grad]
    outputs = program(*inputs)
    outputs = [y for y in outputs if isinstance(y, pb.Tensor)] if isinstance(outputs, tuple) else []
    roots = [y for y in outputs if y.requires_grad]
    grads = pb.grad(roots, leaves, roots, allow_unused=True) if roots else ()
    return [y.detach() for y in (*outputs, *grads) if y is not None]


def exercise(path, number, device):
    """Loads a graph and runs it, eagerly and compiled. Returns how far it got."""
    try:
        program = pb.load_graph(path, device)
    except pb.PullbackError:
        return "refused"
    str(program), program.to_dot()
    shapes = [out.shape for node in program.nodes for out in node.outputs]
    shapes += [(node.op.options.get("sampling_ratio", 1),) * 2 for node in program.nodes]
    least = 0 if device == "cpu" else 1  # A vast, empty tensor might fill a GPU with workspace.
    largest = max((math.prod(max(size, least) for size in shape) for shape in shapes), default=0)
    if largest > MOST_ELEMENTS and not device.startswith("dry"):
        return "large"
    rng, outcome = np.random.default_rng(number), "raised"
    is_one_op = len(program.nodes) == len(program.inputs) + 1
    function = functools.partial(_with_gradients, program)
    for run in function, pb.jit(function):
        with contextlib.suppress(pb.PullbackError):
            inputs = [_input(rng, leaf, device) for leaf in program.inputs]
            for x in inputs:
                x.requires_grad_(is_one_op and x.dtype.is_floating_point)
            results = run(*inputs)
            outcome = "ran"
            for result in () if device.startswith("dry") else results:
                result.numpy()
    with contextlib.suppress(IndexError, DomainError):  # Of a result that was never read.
        pb.synchronize()  # A GPU's trap is a PullbackError too, but it does not go away.
    return outcome


def work(folder, first, end, devices):
    """Prints a line for each mutant."""
    if all(device == "cpu" or device.startswith("dry") for device in devices):
        import resource  # Windows has none, and other tests import this module.

        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    pb.set_num_threads(1)
    for device in devices:
        dry_device(device[4:]) if device.startswith("dry") else check_bounds_if_able(device)
    mutator = Mutator([path.read_bytes() for path in sorted(folder.glob("*.graph"))])
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for number in range(first, end):
            path = Path(scratch, str(number))
            path.write_bytes(mutator.mutant(number))
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
            try:
                print(*(exercise(path, number, device) for device in devices), flush=True)
            except Exception:
                print("fault", repr(_summary(path) + traceback.format_exc(-4)), flush=True)
            path.unlink()


def _summary(path):
    with contextlib.suppress(Exception):
        return f"{pb.load_graph(path)}\n"[-900:]
    return ""


def fuzz(folder, first, end, devices):
    """Yields the number and the outcome of each mutant. A new process follows one that dies."""
    while first < end:
        arguments = f"Path({str(folder)!r}), {first}, {end}, {devices}"
        command = [sys.executable, "-c", f"from fuzzing import *; work({arguments})"]
        with tempfile.TemporaryFile("w+") as errors:
            streams = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
            with subprocess.Popen(command, cwd=Path(__file__).parent, **streams) as process:
                for line in process.stdout:
                    if not line.endswith("\n"):
                        break
                    yield first, line.strip()
                    first += 1
            errors.seek(0)
            if process.returncode:
                yield first, f"fault {f'exit {process.returncode}: {errors.read(1500)}'!r}"
                first += 1


if __name__ == "__main__":
    folder, first, end = Path(sys.argv[1]).resolve(), int(sys.argv[2]), int(sys.argv[3])
    if not folder.exists():
        folder.mkdir()
        write_sound_graphs(folder)
    for number, outcome in fuzz(folder, first, end, sys.argv[4:] or ["cpu"]):
        print(number, outcome, flush=True)
