"""The signed distance to a knotted tube, learnt in a hash grid with an eikonal loss.

Only points on the surface and their normals are given. Away from them the field must have a slope
of 1. That loss is a function of a gradient, so training needs second derivatives of the encoding.
"""

import numpy as np
from common import read_options, save_picture, train
from scipy.spatial import KDTree

import pullback as pb
from pullback import nn

RESOLUTIONS = (4, 6, 9, 14, 21, 32, 48, 72)
RADIUS, POINTS, SIDE = 0.06, 2048, 192


class Field(nn.Module):
    """The four finest levels have more corners than the table has rows, and so share them."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(pb.randn(len(RESOLUTIONS), 2**13, 2) * 1e-4)
        width = 3 + 2 * len(RESOLUTIONS)
        self.read = nn.Sequential(nn.Linear(width, 32), nn.Softplus(10), nn.Linear(32, 1))

    def forward(self, points):
        """From (count, 3) points between 0 and 1. Fine levels only add detail to coarse ones."""
        features = pb.hash_grid(self.table, points, RESOLUTIONS)
        sizes = points.new_tensor(RESOLUTIONS).repeat_interleave(2)
        return self.read(pb.cat([points - 0.5, features * (4 / sizes) ** 2], 1))[:, 0]

    def with_slopes(self, points):
        distances = self(points.requires_grad_())
        return distances, *pb.grad(distances.sum(), points, create_graph=True)


def trefoil(count):
    """Points along the tube's middle, and a random unit vector across it at each."""
    t = np.linspace(0, 2 * np.pi, count, endpoint=False)
    curve = [np.sin(t) + 2 * np.sin(2 * t), np.cos(t) - 2 * np.cos(2 * t), -1.3 * np.sin(3 * t)]
    middle = 0.5 + 0.11 * np.stack(curve, 1)
    across = np.cross(np.gradient(middle, axis=0), np.random.default_rng(0).normal(size=(count, 3)))
    return middle, across / np.linalg.norm(across, axis=1, keepdims=True)


def main(arguments=None):
    options = read_options(__doc__, "hash_grid.png", 1500, 400, arguments)
    device, (middle, across) = options.device, trefoil(100_000)
    surface, normals = (
        pb.tensor(x, dtype=pb.float32, device=device) for x in (middle + RADIUS * across, across)
    )
    field, push = Field().to(device), pb.ones((), device=device)

    def compute_loss():
        chosen = pb.randint(len(surface), (POINTS,), device=device)
        on_surface, slopes = field.with_slopes(surface[chosen])
        fit = 3 * on_surface.abs().mean() + (slopes - normals[chosen]).square().sum(1).mean()
        distances, slopes = field.with_slopes(pb.rand(POINTS, 3, device=device))
        eikonal = (slopes.norm(dim=1) - 1).square().mean()
        # A folded field has a slope of 1 too, so a push upwards unfolds it, and then fades.
        push.assign(push * 0.03 ** (1 / options.steps))
        return fit + eikonal - 2 * push * distances.mean()

    train(field, compute_loss, options.steps, lr=1e-2)
    y, x = (np.mgrid[:SIDE, :SIDE].reshape(2, -1) + 0.5) / SIDE
    cuts = np.stack([np.stack([x, y, np.full_like(x, z)], 1) for z in (0.4, 0.5, 0.62)])
    with pb.no_grad():
        learnt = field(pb.tensor(cuts.reshape(-1, 3), dtype=pb.float32, device=device))
    learnt = learnt.numpy().reshape(-1, SIDE, SIDE)
    exact = KDTree(middle[::50]).query(cuts)[0].reshape(learnt.shape) - RADIUS
    error = np.abs(learnt - exact).mean()
    print(f"The mean error is {error:.4f}, for a mean distance of {np.abs(exact).mean():.3f}")
    bands = {"cmap": "RdBu", "vmin": -0.3, "vmax": 0.3}
    rows = {"learnt": learnt, "exact": exact}.items()
    save_picture(
        options.picture,
        [[(name, x // 0.03 * 0.03 + 0.015, bands) for x in row] for name, row in rows],
    )
    return error


if __name__ == "__main__":
    main()
