"""A pretrained ResNet-18, checked against PyTorch and then fine-tuned to tell textures apart."""

import importlib.util

import numpy as np
from common import read_options, save_picture, train
from huggingface_hub import hf_hub_download
from models import resnet18
from skimage import data

import pullback as pb

WEIGHTS = "timm/resnet18.a1_in1k"
TEXTURES = ("brick", "grass", "gravel")
SIDE, BATCH, HELD_OUT = 64, 16, 96


def standardised(images):
    """Grey or RGB values from 0 to 1, as ImageNet models expect them."""
    statistics = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]
    mean, std = pb.tensor(statistics, device=images.device).reshape(2, 3, 1, 1)
    return (images - mean) / std


def difference_from_pytorch(weights, images, logits):
    import torch

    model = resnet18(torch).double().eval()
    model.load_state_dict({name: torch.tensor(x.numpy()) for name, x in weights.items()})
    expected = model(torch.tensor(images.numpy()).double())
    return np.abs(expected.numpy(force=True) - logits.numpy()).max()


def patches(textures, count):
    """Patches from random places, each with the number of its texture."""
    labels = pb.randint(len(textures), (count,), device=textures.device)
    theta = pb.tensor(
        np.diag(SIDE / np.array(textures.shape[:1:-1])), dtype=pb.float32, device=textures.device
    )
    shifts = (pb.rand(count, 2, 1, device=textures.device) * 2 - 1) * (1 - theta.sum(1, True))
    theta = pb.cat([theta.expand(count, 2, 2), shifts], 2)
    return pb.grid_sample(textures[labels], pb.affine_grid(theta, (count, 1, SIDE, SIDE))), labels


def main(arguments=None):
    options = read_options(__doc__, "resnet.png", 60, 10, arguments)
    weights = pb.load(hf_hub_download(WEIGHTS, "model.safetensors"))
    model = resnet18(pb).to(options.device).eval()
    model.load_state_dict(weights)

    cat = pb.tensor(data.chelsea()[None, :, 75:375] / 255, dtype=pb.float32, device=options.device)
    cat = standardised(pb.interpolate(cat.permute(0, 3, 1, 2), 224, mode="bicubic", antialias=True))
    with pb.no_grad():
        logits = model(cat)
    found = {"class": logits.argmax().item()}
    print(f"A photograph of a cat gets ImageNet class {found['class']}; 281 to 285 are cats")
    if importlib.util.find_spec("torch"):
        found["difference"] = difference_from_pytorch(weights, cat, logits)
        print(f"The logits are within {found['difference']:.1e} of PyTorch's in float64")

    photographs = np.stack([getattr(data, name)() for name in TEXTURES])[:, None] / 255
    upper, lower = pb.tensor(photographs, dtype=pb.float32, device=options.device).chunk(2, 2)
    model.fc = pb.nn.Linear(512, len(TEXTURES), device=options.device)

    def compute_loss():
        images, labels = patches(upper, BATCH)
        return pb.cross_entropy(model(standardised(images)), labels)

    train(model, compute_loss, options.steps, lr=1e-3)
    with pb.no_grad():
        images, labels = patches(lower, HELD_OUT)
        guesses = model(standardised(images)).argmax(1)
    found["accuracy"] = (guesses == labels).float().mean().item()
    print(f"{found['accuracy']:.1%} of {HELD_OUT} patches from the held-out halves are named right")
    save_picture(options.picture, [[(TEXTURES[guesses[i]], images[i, 0]) for i in range(8)]])
    return found


if __name__ == "__main__":
    main()
