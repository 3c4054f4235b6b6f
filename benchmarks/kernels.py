"""Checks and times the rows of `rows.py`."""

import functools
import importlib

import torch
import torch.nn.functional as F

import pullback as pb
from benchmarks import timing

LAYOUTS = ("first", "last")
COLUMNS = (
    "Case",
    "PyTorch",
    "Ours, channels first",
    "Ours, channels last",
    "Floor",
    "Ratio",
    "Target",
)
WEBGPU_COLUMNS = ("Case", "Our CUDA", "WebGPU", "WebGPU over CUDA", "TFLOP/s")
SECOND_ORDER_COLUMNS = ("Case", "First order", "Second order", "Second over first", "Target")
REPEAT_COLUMNS = ("Case", "Runs", "Same bits")
REPEATS = 20


class PyTorch:
    """PyTorch's functions, under pullback's names."""

    grad = staticmethod(torch.autograd.grad)

    def __getattr__(self, name):
        found = getattr(F, name, None) or getattr(torch, name, None)
        return found or getattr(importlib.import_module("torchvision.ops"), name)

    def warp(self, x, displacement):
        identity, scale = _identity_grid(x.shape[2:], x.dtype, x.device)
        grid = torch.addcmul(identity, displacement.movedim(1, -1), scale)
        return F.grid_sample(x, grid, align_corners=False)


@functools.cache
def _identity_grid(spatial, dtype, device):
    """It, and the length of a pixel on each of its axes."""
    theta = torch.eye(len(spatial), len(spatial) + 1, dtype=dtype, device=device)[None]
    identity = F.affine_grid(theta, (1, 1, *spatial), align_corners=False)
    return identity, 2 / torch.tensor(spatial[::-1], dtype=dtype, device=device)


def laid_out(x, layout):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "last" else x.contiguous()


def to_pullback(x, device):
    if device == x.device.type:
        return pb.from_dlpack(x.detach())
    order = sorted(range(x.ndim), key=lambda axis: -x.stride(axis))
    moved = pb.from_dlpack(x.detach().permute(order)).to(device)
    return moved.permute([order.index(axis) for axis in range(x.ndim)])


def step(m, row, inputs):
    """The work that is timed: the forward pass and every gradient."""
    leaves = [x.requires_grad_() for x in inputs[: len(inputs) - row.constants]]
    options = {}
    is_strict = m is pb and inputs[0].device != "cpu" and not torch.backends.cudnn.allow_tf32
    if is_strict and row.takes_precision:
        options["precision"] = "highest"

    def work(dout):
        out = row.function(m, *inputs, **options)
        return (out,) if dout is None else (out, *m.grad(out, leaves, dout))

    return work


def steps(row, device, dtype, libraries):
    """A function for each library and layout, all on the same random data; and the work's size."""
    torch.manual_seed(0)
    place = "cpu" if device == "cpu" else "cuda"
    with torch.device(place):
        inputs = list(row.inputs(device != "cpu"))
    variables = len(inputs) - row.constants
    inputs[:variables] = (x.to(dtype) for x in inputs[:variables])
    shape = step(pb, row, [to_pullback(x, place) for x in inputs])(None)[0].shape
    dout, found = torch.randn(shape, dtype=dtype, device=place), {}
    for layout in LAYOUTS[: 2 if row.images else 1]:
        tensors = [laid_out(x, layout) if i < row.images else x for i, x in enumerate(inputs)]
        tensors.append(dout if row.first_order else laid_out(dout, layout))
        for library in libraries:
            is_ours = library != "torch"
            *own, own_dout = (to_pullback(x, library) if is_ours else x.detach() for x in tensors)
            work = step(pb if is_ours else PyTorch(), row, own)
            found[library, layout] = functools.partial(work, own_dout)
    # Inputs are read in each pass and their gradients written; the output and dout move once.
    moved_bytes = 3 * sum(x.nbytes for x in inputs) + 2 * dout.nbytes
    return found, moved_bytes, 6 * row.multiply_adds(inputs, dout)


def contenders(row, device, dtype, libraries):
    """`steps`, after a check of each library's results against those of the first."""
    found, *size = steps(row, device, dtype, libraries)
    for (library, layout), work in found.items():
        if library != libraries[0]:
            check(row, work(), found[libraries[0], layout]())
    return found, *size


def to_pytorch(x):
    """Shares its memory, unless that is WebGPU's."""
    return torch.from_dlpack(x.detach().to("cpu") if x.device == "webgpu" else x.detach())


def check(row, ours, theirs):
    """A grid's gradient jumps at pixel edges, so a few elements may differ through rounding."""
    for mine, other in zip(map(to_pytorch, ours), map(to_pytorch, theirs), strict=True):
        expected = other.to(mine.device)
        error = (mine.float() - expected.float()).abs()
        tolerance = (1e-3 if expected.dtype == torch.float32 else 2e-2) * expected.abs().max()
        wrong = (~(error <= tolerance)).float().mean().item()
        if wrong > 1e-3:
            raise SystemExit(f"{row.name}: {wrong:.2%} of a result differs from the reference")


def best(seconds, library):
    return min(time for (name, _), time in seconds.items() if name == library)


def microseconds(seconds):
    return "" if seconds is None else f"{seconds * 1e6:,.0f}"


def usual_dtype(row, device):
    return row.gpu_dtype if device == "cuda" else torch.float32


def against_pytorch(row, device, dtype):
    on_gpu, dtype = device != "cpu", dtype or usual_dtype(row, device)
    found, moved_bytes, operations = contenders(row, device, dtype, ["torch", device])
    seconds = timing.interleaved(timing.cuda_clock if on_gpu else timing.wall_clock, found)
    bandwidth, rate = timing.ceilings(device, dtype, torch.backends.cudnn.allow_tf32)
    floor = max(moved_bytes / bandwidth, operations / rate)
    times = (best(seconds, "torch"), *(seconds.get((device, layout)) for layout in LAYOUTS), floor)
    target = row.targets[on_gpu] if dtype == usual_dtype(row, device) else None
    ratio = f"{times[0] / best(seconds, device):.2f}×"
    return row.name, *map(microseconds, times), ratio, f"{target}×" if target else ""


def against_our_cuda(row):
    found, _, operations = contenders(row, "webgpu", torch.float32, ["torch", "cuda", "webgpu"])
    ours = {key: work for key, work in found.items() if key[0] != "torch"}
    seconds = timing.interleaved(timing.queue_clock, ours)
    cuda, webgpu = best(seconds, "cuda"), best(seconds, "webgpu")
    rate = f"{operations / webgpu / 1e12:.1f}" if operations else ""
    return row.name, microseconds(cuda), microseconds(webgpu), f"{webgpu / cuda:.2f}×", rate


def against_first_order(row):
    """On CUDA. The reference is our CPU result, which the CPU's table checks against PyTorch."""
    second = contenders(row, "cuda", torch.float32, ["cpu", "cuda"])[0]
    first = steps(row.first_order, "cuda", torch.float32, ["cuda"])[0]
    ours = {("first", layout): first["cuda", layout] for layout in LAYOUTS}
    ours |= {("second", layout): second["cuda", layout] for layout in LAYOUTS}
    seconds = timing.interleaved(timing.cuda_clock, ours)
    times = best(seconds, "first"), best(seconds, "second")
    return row.name, *map(microseconds, times), f"{times[1] / times[0]:.2f}×", "at most 3×"


def repeated(row, device, dtype):
    """Whether every run, in each layout, gives the bits of the first."""

    def bits(work):
        results = map(to_pytorch, work())
        return [x.view(torch.int32 if x.itemsize == 4 else torch.int16) for x in results]

    def repeats(work):
        first = bits(work)
        return all(all(map(torch.equal, bits(work), first)) for _ in range(REPEATS - 1))

    found = steps(row, device, dtype or usual_dtype(row, device), [device])[0]
    if not all(map(repeats, found.values())):
        raise SystemExit(f"{row.name}: two runs gave different bits")
    return row.name, str(REPEATS), "yes"
