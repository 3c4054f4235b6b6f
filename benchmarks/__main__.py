"""Prints the benchmark tables, in Markdown: `python -m benchmarks --device cpu`."""

import argparse
import importlib.util
import re

from benchmarks.running import keep_freed_memory, report


def read_options():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda", "webgpu"), default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument(
        "--dtype",
        choices=("float32", "tf32", "float16", "bfloat16"),
        help="tf32 runs the float32 convolutions, and lets both libraries use TF32",
    )
    parser.add_argument(
        "--same-bits", action="store_true", help="time nothing, and check that runs repeat exactly"
    )
    return parser.parse_args()


def chosen_rows(options):
    from benchmarks.rows import ROWS

    for row in (row for row in ROWS if re.search(options.only, row.name)):
        if row.needs and not importlib.util.find_spec(row.needs):
            print(f"{row.name} is left out, as it needs {row.needs}")
        elif row.takes_precision or options.dtype != "tf32":
            yield row


def main():
    options = read_options()
    keep_freed_memory()

    import torch

    import pullback as pb
    from benchmarks import kernels, steps

    torch.set_num_threads(pb.get_num_threads())
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = options.dtype == "tf32"  # Our side follows this, too.
    device = options.device
    dtype = options.dtype and getattr(torch, options.dtype.replace("tf32", "float32"))
    print(f"{device}, {pb.get_num_threads()} threads, PyTorch {torch.__version__}")
    rows, setting = list(chosen_rows(options)), " ".join(filter(None, (device, options.dtype)))
    if options.same_bits:
        lines = (kernels.repeated(row, device, dtype) for row in rows)
        report(f"repeats {setting}", "Reproducibility", kernels.REPEAT_COLUMNS, lines)
        return
    apart = [row for row in rows if row.first_order and device != "cpu"]
    rows, title = [row for row in rows if row not in apart], "Forward and backward, in µs"
    if device == "webgpu":
        report(
            "kernels webgpu and cuda",
            title,
            kernels.WEBGPU_COLUMNS,
            map(kernels.against_our_cuda, rows),
        )
    else:
        lines = (kernels.against_pytorch(row, device, dtype) for row in rows)
        report(f"kernels {setting}", title, kernels.COLUMNS, lines)
        lines = map(kernels.against_first_order, apart)
        report(f"second order {device}", "Second order, in µs", kernels.SECOND_ORDER_COLUMNS, lines)
    chosen = (step for name, step in steps.STEPS.items() if re.search(options.only, name))
    report(f"jobs {device}", "Whole jobs", steps.COLUMNS, (step(device) for step in chosen))


main()
