"""The signed distance to a horse's outline, learnt in a feature grid with an eikonal loss.

No distance is ever given. The field must be 0 on the outline, negative inside, and have a slope of
1. That last loss is a function of a gradient, so training needs second derivatives of sampling.
"""

import numpy as np
from common import read_options, save_picture, train
from scipy import ndimage
from skimage import data, measure

import pullback as pb
from pullback import nn

SIDE, POINTS = 448, 2048


class Field(nn.Module):
    """Features from grids of several sizes, and a small network that reads them."""

    def __init__(self):
        super().__init__()
        self.grids = nn.ParameterList(pb.randn(1, 4, n, n) * 0.01 for n in (4, 12, 48))
        self.read = nn.Sequential(nn.Linear(12, 32), nn.Softplus(10), nn.Linear(32, 1))

    def forward(self, points):
        """From (count, 2) points between -1 and 1, x first."""
        features = [pb.grid_sample(x, points[None, None], "bicubic", "border") for x in self.grids]
        return self.read(pb.cat(features, 1)[0, :, 0].T)[:, 0]


def main(arguments=None):
    options = read_options(__doc__, "distance_field.png", 2000, 300, arguments)
    device, horse = options.device, ~data.horse()
    horse = np.pad(horse, [((SIDE - size) // 2,) * 2 for size in horse.shape])
    outline = np.concatenate(measure.find_contours(horse))[:, ::-1]
    outline = pb.tensor((outline + 0.5) * 2 / SIDE - 1, dtype=pb.float32, device=device)
    signs = pb.tensor(np.where(horse, -1, 1)[None, None], dtype=pb.float32, device=device)
    field, push = Field().to(device), pb.ones((), device=device)

    def compute_loss():
        points = (pb.rand(POINTS, 2, device=device) * 2 - 1).requires_grad_()
        distances = field(points)
        (slopes,) = pb.grad(distances.sum(), points, create_graph=True)
        eikonal = (slopes.norm(dim=1) - 1).square().mean()
        sides = pb.grid_sample(signs, points.detach()[None, None], "nearest").flatten()
        on_outline = field(outline[pb.randint(len(outline), (POINTS,), device=device)])
        # A folded field has a slope of 1 too, so a push away from 0 unfolds it, and then fades.
        nearness = (-10 * sides * distances).sigmoid().mean() - 0.5 * (sides * distances).mean()
        push.assign(push * 0.01 ** (1 / options.steps))
        return eikonal + 2 * on_outline.abs().mean() + push * nearness

    train(field, compute_loss, options.steps, lr=4e-3)
    with pb.no_grad():
        pixels = pb.affine_grid(pb.eye(2, 3, device=device)[None], (1, 1, SIDE, SIDE))
        learnt = field(pixels.reshape(-1, 2)).reshape(SIDE, SIDE).numpy() * SIDE / 2
    outside, inside = (ndimage.distance_transform_edt(x) - 0.5 for x in (~horse, horse))
    exact = np.where(horse, -inside, outside)
    error = np.abs(learnt - exact).mean()
    print(
        f"The mean error is {error:.2f} pixels, for a mean distance of {np.abs(exact).mean():.0f}"
    )
    bands = {"cmap": "RdBu", "vmin": -100, "vmax": 100}
    panels = [
        (name, x // 12 * 12 + 6, bands) for name, x in {"learnt": learnt, "exact": exact}.items()
    ]
    save_picture(options.picture, [[("shape", horse), *panels]])
    return error


if __name__ == "__main__":
    main()
