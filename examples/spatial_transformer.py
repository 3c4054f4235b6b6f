"""A spatial transformer that learns to read shifted and rotated handwritten digits."""

import math

import numpy as np
from common import read_options, save_picture, train
from sklearn.datasets import load_digits

import pullback as pb
from pullback import nn

CANVAS, CROP, BATCH, HELD_OUT = 32, 16, 64, 360


def transformed(images, angle, zoom, shift, side):
    """Each image seen through a window that is turned, zoomed and shifted."""
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    theta = pb.stack([cos, -sin, shift[:, 0], sin, cos, shift[:, 1]], 1).reshape(-1, 2, 3)
    return pb.grid_sample(images, pb.affine_grid(theta, (len(images), 1, side, side)))


def scattered(digits):
    """On a canvas twice their size, turned by up to 45° and moved by up to 6 pixels each way."""
    draws = pb.rand(len(digits), 3, device=digits.device) * 2 - 1
    return transformed(digits, draws[:, 0] * math.pi / 4, 2.0, draws[:, 1:] * 0.75, CANVAS)


def network(widths, outputs):
    """Halves an image for each width, down to 4 × 4."""
    layers = nn.Sequential()
    for inputs, width in zip((1, *widths), widths, strict=False):
        layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(16 * widths[-1], 64), nn.ReLU(), nn.Linear(64, outputs)]
    return layers


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.locate = network((8, 16, 16), 4)
        self.classify = network((16, 32), 10)
        nn.init.zeros_(self.locate[-1].weight)  # It starts by looking at the middle.
        nn.init.zeros_(self.locate[-1].bias)

    def crop(self, images):
        pose = self.locate(images) * 0.2
        return transformed(images, pose[:, 0], 0.7 * pose[:, 1].exp(), pose[:, 2:], CROP)

    def forward(self, images):
        return self.classify(self.crop(images))


def main(arguments=None):
    options = read_options(__doc__, "spatial_transformer.png", 1000, 100, arguments)
    data = load_digits()
    order = pb.tensor(np.random.default_rng(0).permutation(len(data.target)), device=options.device)
    digits = pb.tensor(data.images[:, None] / 16, dtype=pb.float32, device=options.device)[order]
    labels = pb.tensor(data.target, device=options.device)[order]
    model = Reader().to(options.device)

    def compute_loss():
        batch = pb.randint(HELD_OUT, len(digits), (BATCH,), device=options.device)
        return pb.cross_entropy(model(scattered(digits[batch])), labels[batch], label_smoothing=0.1)

    train(model, compute_loss, options.steps, lr=5e-3)
    with pb.no_grad():
        unseen = scattered(digits[:HELD_OUT])
        crops, guesses = model.crop(unseen), model(unseen).argmax(1)
    accuracy = (guesses == labels[:HELD_OUT]).float().mean().item()
    print(f"{accuracy:.1%} of {HELD_OUT} held-out digits are read correctly")
    given = [(f"a {labels[i].item()}", unseen[i, 0]) for i in range(8)]
    seen = [(f"read as {guesses[i].item()}", crops[i, 0]) for i in range(8)]
    save_picture(options.picture, [given, seen])
    return accuracy


if __name__ == "__main__":
    main()
