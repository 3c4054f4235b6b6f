"""Checks and times the rows of `rows.py`."""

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


def laid_out(x, layout):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "last" else x.contiguous()


def to_pullback(x, device):
    return pb.from_dlpack(x.detach()) if device != "webgpu" else _uploaded(x, device)


def _uploaded(x, device):
    order = sorted(range(x.ndim), key=lambda axis: -x.stride(axis))
    moved = pb.from_dlpack(x.detach().permute(order)).to(device)
    return moved.permute([order.index(axis) for axis in range(x.ndim)])


def step(m, grad, row, inputs, dout):
    """The work that is timed: the forward pass and every gradient."""
    leaves = [x.requires_grad_() for x in inputs]

    def work():
        out = row.function(m, *leaves)
        return out, *grad(out, leaves, dout)

    return work


def contenders(row, device, dtype, libraries):
    """A function for each library and layout, all on the same random data; and the work's size."""
    torch.manual_seed(0)
    with torch.device("cpu" if device == "cpu" else "cuda"):
        inputs = [x.to(dtype) for x in row.inputs(device != "cpu")]
    dout = torch.randn_like(row.function(F, *inputs))
    found = {}
    for layout in LAYOUTS[: 2 if row.images else 1]:
        tensors = [laid_out(x, layout) if i < row.images else x for i, x in enumerate(inputs)]
        tensors.append(laid_out(dout, layout))
        found["torch", layout] = step(
            F, torch.autograd.grad, row, [x.detach() for x in tensors[:-1]], tensors[-1]
        )
        for library in libraries:
            *ours, our_dout = (to_pullback(x, library) for x in tensors)
            found[library, layout] = step(pb, pb.grad, row, ours, our_dout)
            check(row, found[library, layout](), found["torch", layout]())
    # Inputs are read in each pass and their gradients written; the output and dout move once.
    moved_bytes = 3 * sum(x.nbytes for x in inputs) + 2 * dout.nbytes
    return found, moved_bytes, 6 * row.multiply_adds(inputs, dout)


def check(row, ours, theirs):
    """A grid's gradient jumps at pixel edges, so a few elements may differ through rounding."""
    for mine, expected in zip(ours, theirs, strict=True):
        shareable = mine.to("cuda") if mine.device == "webgpu" else mine
        error = (torch.from_dlpack(shareable.detach()).float() - expected.detach().float()).abs()
        tolerance = (1e-3 if expected.dtype == torch.float32 else 2e-2) * expected.abs().max()
        wrong = (~(error <= tolerance)).float().mean().item()
        if wrong > 1e-3:
            raise SystemExit(f"{row.name}: {wrong:.2%} of a result differs from PyTorch's")


def best(seconds, library):
    return min(time for (name, _), time in seconds.items() if name == library)


def microseconds(seconds):
    return "" if seconds is None else f"{seconds * 1e6:,.0f}"


def against_pytorch(row, device, dtype):
    on_gpu = device != "cpu"
    dtype = dtype or (row.gpu_dtype if on_gpu else torch.float32)
    found, moved_bytes, operations = contenders(row, device, dtype, [device])
    seconds = timing.interleaved(timing.cuda_clock if on_gpu else timing.wall_clock, found)
    bandwidth, rate = timing.ceilings(device, dtype)
    floor = max(moved_bytes / bandwidth, operations / rate)
    times = (best(seconds, "torch"), *(seconds.get((device, layout)) for layout in LAYOUTS), floor)
    target = row.targets[on_gpu] if dtype == row.gpu_dtype or not on_gpu else None
    ratio = f"{times[0] / best(seconds, device):.2f}×"
    return row.name, *map(microseconds, times), ratio, f"{target}×" if target else ""


def against_our_cuda(row):
    found, _, operations = contenders(row, "webgpu", torch.float32, ["cuda", "webgpu"])
    ours = {key: work for key, work in found.items() if key[0] != "torch"}
    seconds = timing.interleaved(timing.queue_clock, ours)
    cuda, webgpu = best(seconds, "cuda"), best(seconds, "webgpu")
    rate = f"{operations / webgpu / 1e12:.1f}" if operations else ""
    return row.name, microseconds(cuda), microseconds(webgpu), f"{webgpu / cuda:.2f}×", rate
