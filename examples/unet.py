"""A U-Net that learns to predict the warp between two images, from how well they then match."""

import numpy as np
from common import read_options, save_picture, train
from models import unet
from skimage import color, data

import pullback as pb

SIDE, BATCH, PIXELS = 48, 8, 1.5


def photographs(images, device):
    """Grey, at half size, with a mean of 0 and a spread of 1."""
    grey = np.stack([color.rgb2gray(x) if x.ndim == 3 else x for x in images])[:, None]
    return pb.instance_norm(pb.avg_pool2d(pb.tensor(grey, dtype=pb.float32, device=device), 2))


def pairs(images, count):
    """Random patches, and the same places under random smooth warps; and those warps."""
    device, size = images.device, images.shape[-1]
    chosen = images[pb.randint(len(images), (count,), device=device)]
    pixels = pb.stack(pb.meshgrid(*[pb.arange(SIDE, device=device).float()] * 2, indexing="xy"), -1)
    grid = pixels + 8 + pb.rand(count, 1, 1, 2, device=device) * (size - SIDE - 16)
    warps = pb.interpolate(pb.randn(count, 2, 3, 3, device=device) * PIXELS, SIDE, mode="bicubic")
    moving = pb.grid_sample(chosen, grid, normalized=False)
    return moving, pb.grid_sample(chosen, grid + warps.movedim(1, -1), normalized=False), warps


def main(arguments=None):
    options = read_options(__doc__, "unet.png", 1000, 80, arguments)
    seen = photographs(
        [data.astronaut(), data.grass(), data.immunohistochemistry()], options.device
    )
    model = unet(pb, rank=2).to(options.device)

    def register(moving, fixed):
        warps = model(pb.cat([moving, fixed], 1))
        return pb.warp(moving, warps, padding_mode="border"), warps

    def compute_loss():
        moving, fixed, _ = pairs(seen, BATCH)  # It never sees the true warps.
        warped, warps = register(moving, fixed)
        roughness = warps.diff(dim=2).square().mean() + warps.diff(dim=3).square().mean()
        return pb.l1_loss(warped, fixed) + roughness

    train(model, compute_loss, options.steps, lr=3e-3)
    with pb.no_grad():
        moving, fixed, truth = pairs(photographs([data.gravel()], options.device), BATCH)
        warped, warps = register(moving, fixed)
    before, after = (x.norm(dim=1).mean().item() for x in (truth, warps - truth))
    print(f"On a held-out photograph, the mean error falls from {before:.2f} to {after:.2f} pixels")
    images = {"moving": moving, "fixed": fixed, "moving, warped": warped}
    fields = {"true shift in x": truth, "predicted": warps}
    colours = {"cmap": "RdBu", "vmin": -3, "vmax": 3}
    rows = [
        [(name, x[i, 0]) for name, x in images.items()]
        + [(name, x[i, 0], colours) for name, x in fields.items()]
        for i in range(3)
    ]
    save_picture(options.picture, rows)
    return before, after


if __name__ == "__main__":
    main()
