"""What the examples share: options, a progress bar and a picture."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from rich.progress import Progress

import pullback as pb


def read_options(description, picture, steps, quick_steps, arguments=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or webgpu")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--quick", dest="steps", action="store_const", const=quick_steps)
    parser.add_argument("--picture", type=Path, default=Path("out", picture))
    options = parser.parse_args(arguments)
    try:
        pb.synchronize(options.device)
    except pb.PullbackError as error:
        parser.error(str(error))
    pb.manual_seed(0)
    return options


def train(model, compute_loss, steps, lr):
    """Minimises `compute_loss()`, which draws its own batch. Each step is one compiled call."""
    optimizer = pb.optim.AdamW(model.parameters(), lr)
    schedule = pb.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(steps, 1))

    @pb.jit
    def step():
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        return loss.detach()

    model.train()
    with Progress() as progress:
        bar = progress.add_task("compiling", total=steps)
        for _ in range(steps):
            progress.update(bar, advance=1, description=f"loss {step().item():.4f}")
            schedule.step()
    model.eval()


def save_picture(path, rows):
    """Draws rows of (title, image) or (title, image, options for imshow)."""
    figure = Figure((2 * len(rows[0]), 2.2 * len(rows)), layout="constrained")
    for panels, row in zip(
        figure.subplots(len(rows), len(rows[0]), squeeze=False), rows, strict=True
    ):
        for axes, (title, image, *options) in zip(panels, row, strict=True):
            axes.imshow(image, **dict({"cmap": "gray"}, **dict(*options)))
            axes.set_title(title, fontsize=10)
            axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Wrote {path}")
