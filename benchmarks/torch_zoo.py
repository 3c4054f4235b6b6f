"""Unchanged PyTorch models, each with a batch and a loss, at full size or small.

torchvision and transformers are needed only by the models that come from them. Weights are random.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from pullback.torch.dropins import TorchvisionCorrBlock


class Job(NamedTuple):
    model: nn.Module
    inputs: tuple
    loss: Callable
    """Of what the model returns. It runs outside the compiled model, as in most programs."""
    half: torch.dtype | None = None
    """The dtype of autocast on a GPU."""


def mean_square(*outputs):
    return sum((x.float() - 0.5).square().mean() for x in outputs)


class Registration(nn.Module):
    """In the style of VoxelMorph: a U-Net's velocity, integrated, and a local correlation."""

    def __init__(self):
        super().__init__()

        def block(inputs, outputs, stride=1):
            return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1), nn.LeakyReLU(0.2))

        self.down = nn.ModuleList(block(*pair, 2) for pair in ((2, 16), (16, 32), (32, 32)))
        self.up = nn.ModuleList(block(*pair) for pair in ((32, 32), (64, 32), (48, 16)))
        self.head = nn.Sequential(block(18, 16), nn.Conv3d(16, 3, 3, padding=1))

    def warp(self, image, flow):
        steps = [torch.linspace(-1, 1, size, device=flow.device) for size in flow.shape[2:]]
        grid = torch.stack(torch.meshgrid(steps, indexing="ij")[::-1], -1)
        return F.grid_sample(image, grid + flow.movedim(1, -1), align_corners=True)

    def forward(self, moving, fixed):
        skips = [torch.cat([moving, fixed], 1)]
        for layer in self.down:
            skips.append(layer(skips[-1]))
        x = skips.pop()
        for layer in self.up:
            x = torch.cat([F.interpolate(layer(x), scale_factor=2), skips.pop()], 1)
        velocity = self.head(x)
        flow = F.interpolate(velocity, scale_factor=0.5, mode="trilinear") / 2**7
        for _ in range(7):
            flow = flow + self.warp(flow, flow)
        moved = self.warp(moving, F.interpolate(flow, scale_factor=2, mode="trilinear"))
        box = torch.ones(1, 1, 9, 9, 9, device=moved.device, dtype=moved.dtype) / 9**3
        maps = moved, fixed, moved * moved, fixed * fixed, moved * fixed
        a, b, aa, bb, ab = (F.conv3d(each, box, padding=4) for each in maps)
        similarity = (ab - a * b).square() / ((aa - a * a) * (bb - b * b) + 1e-5)
        return (
            sum(velocity.diff(dim=axis).square().mean() for axis in (2, 3, 4)) - similarity.mean()
        )


def registration(small):
    shape = (1, 1, 32, 40, 48) if small else (1, 1, 160, 192, 224)
    return Job(Registration(), (torch.rand(shape), torch.rand(shape)), lambda loss: loss)


class Planes(nn.Module):
    """In the style of K-Planes: at each of three scales, the product of three planes."""

    def __init__(self, sides):
        super().__init__()
        shapes = [(1, 32, side, side) for side in sides for _ in range(3)]
        self.planes = nn.ParameterList(torch.rand(shape) for shape in shapes)
        self.head = nn.Sequential(nn.Linear(32 * len(sides), 64), nn.ReLU(), nn.Linear(64, 4))

    def forward(self, points):
        features = []
        for first in range(0, len(self.planes), 3):
            product = 1.0
            for at, axes in enumerate(itertools.combinations(range(3), 2)):
                grid = points[None, None, :, list(axes)]
                samples = F.grid_sample(self.planes[first + at], grid, align_corners=True)
                product = product * samples.view(32, -1).T
            features.append(product)
        return self.head(torch.cat(features, -1))


def planes(small):
    points = torch.rand(2**14 if small else 2**19, 3) * 2 - 1
    return Job(Planes((16, 32, 64) if small else (128, 256, 512)), (points,), mean_square)


class Flow(nn.Module):
    def __init__(self, raft, updates):
        super().__init__()
        self.raft, self.updates = raft, updates

    def forward(self, first, second):
        return self.raft(first, second, self.updates)


def raft(small, shape=(6, 3, 368, 496), **parts):
    from torchvision.models.optical_flow import raft_large

    images = [torch.rand((1, 3, 128, 128) if small else shape) for _ in range(2)]
    return Job(
        Flow(raft_large(**parts), 2 if small else 12), images, lambda flows: mean_square(*flows)
    )


def deeplab(small):
    from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large, deeplabv3_resnet50

    build = deeplabv3_mobilenet_v3_large if small else deeplabv3_resnet50
    batch, side = (4, 96) if small else (8, 520)
    classes, images = torch.randint(21, (batch, side, side)), torch.rand(batch, 3, side, side)
    model = build(weights_backbone=None)
    if not small:  # With full residual branches, or like images, TF32 would swamp the gradient.
        images *= torch.linspace(0.5, 1.5, batch).view(-1, 1, 1, 1)
        for key, x in model.named_parameters():
            if key.endswith("bn3.weight"):
                nn.init.constant_(x, 0.1)
    return Job(model, (images,), lambda x: F.cross_entropy(x["out"], classes))


def convnext(small):
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt, convnext_tiny

    blocks = [CNBlockConfig(48, 96, 2), CNBlockConfig(96, None, 2)]
    model = ConvNeXt(blocks, stochastic_depth_prob=0.1) if small else convnext_tiny()
    images = torch.rand((4, 3, 96, 96) if small else (64, 3, 224, 224))
    classes = torch.randint(1000, images.shape[:1])
    return Job(model, (images,), lambda logits: F.cross_entropy(logits, classes))


def _resnet(small, stages):
    import transformers

    narrow = {"embedding_size": 16, "hidden_sizes": [32, 64, 96, 128], "depths": [1] * 4}
    return transformers.ResNetConfig(out_indices=stages, **(narrow if small else {}))


def _detections(out):
    return mean_square(out.logits, out.pred_boxes)


def deformable_detr(small):
    import transformers

    narrow = {"encoder_layers": 1, "decoder_layers": 2, "d_model": 64, "num_queries": 50}
    config = transformers.DeformableDetrConfig(
        backbone_config=_resnet(small, [2, 3, 4]), **(narrow if small else {})
    )
    images = torch.rand((2, 3, 128, 160) if small else (2, 3, 800, 1216))
    model = transformers.DeformableDetrForObjectDetection(config)
    return Job(model, (images,), _detections, torch.bfloat16)


def rt_detr(small):
    import transformers

    widths = [32, 64, 96, 128]
    narrow = {
        "backbone_config": transformers.RTDetrResNetConfig(
            embedding_size=16, hidden_sizes=widths, depths=[1] * 4, out_indices=[2, 3, 4]
        ),
        "encoder_in_channels": widths[1:], "encoder_hidden_dim": 64, "d_model": 64,
        "decoder_in_channels": [64] * 3, "decoder_layers": 2, "num_queries": 30,
    }  # fmt: skip
    model = transformers.RTDetrForObjectDetection(
        transformers.RTDetrConfig(**narrow if small else {})
    )
    return Job(model, (torch.rand((2, 3, 128, 128) if small else (16, 3, 640, 640)),), _detections)


def mask2former(small):
    import transformers

    narrow = {
        "backbone_config": transformers.SwinConfig(
            embed_dim=24, depths=[2, 2, 1, 1], num_heads=[1, 2, 4, 8], out_indices=[1, 2, 3, 4]
        ),
        "feature_size": 64, "mask_feature_size": 64, "hidden_dim": 64, "encoder_layers": 1,
        "decoder_layers": 3, "num_queries": 20, "dim_feedforward": 128,
    }  # fmt: skip
    config = transformers.Mask2FormerConfig(**narrow if small else {})
    images = torch.rand((2, 3, 128, 128) if small else (2, 3, 1024, 1024))

    def loss(out):
        return mean_square(out.class_queries_logits, out.masks_queries_logits)

    model = transformers.Mask2FormerForUniversalSegmentation(config)
    # A mask that hides everything is dropped, so rounding would decide about one that nearly does.
    # With features whose mean is 0, each hides about half.
    with torch.no_grad():
        pixels = model.model.pixel_level_module.to(images.device).eval()
        features = pixels(images[:1, :, :256, :256]).decoder_last_hidden_state
        pixels.decoder.mask_projection.bias -= features.mean((0, 2, 3))
    return Job(model, (images,), loss, torch.bfloat16)


JOBS = {
    "registration": registration,
    "planes": planes,
    "Deformable DETR": deformable_detr,
    "RAFT": raft,
    "RAFT at 1080p": lambda small: raft(small, (1, 3, 1088, 1920)),
    "RAFT at 1080p, with our CorrBlock": lambda small: raft(
        small, (1, 3, 1088, 1920), corr_block=TorchvisionCorrBlock()
    ),
    "Mask2Former": mask2former,
    "RT-DETR": rt_detr,
    "DeepLabV3": deeplab,
    "ConvNeXt": convnext,
}


def without_noise(model):
    """Turns off dropout and its kin, whose draws differ between compilers."""
    for layer in model.modules():
        for name in ("p", "dropout", "drop_prob", "activation_dropout", "attention_dropout"):
            if isinstance(getattr(layer, name, None), float):
                setattr(layer, name, 0.0)
    return model
