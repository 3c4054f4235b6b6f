"""Two networks. `library` is `pullback` or `torch`, which give the same state names."""

from collections import OrderedDict


def resnet18(library, classes=1000):
    """ResNet-18 (He and others, 2015), with the state names of timm and torchvision."""
    nn = library.nn

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            self.bn1 = nn.BatchNorm2d(outputs)
            self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
            self.bn2 = nn.BatchNorm2d(outputs)
            self.relu = nn.ReLU(inplace=True)
            self.downsample = nn.Identity()
            if stride != 1:
                shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
                self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

        def forward(self, x):
            y = self.relu(self.bn1(self.conv1(x)))
            return self.relu(self.bn2(self.conv2(y)) + self.downsample(x))

    def stage(inputs, outputs, stride):
        return nn.Sequential(Block(inputs, outputs, stride), Block(outputs, outputs, 1))

    layers = {
        "conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        "bn1": nn.BatchNorm2d(64),
        "relu": nn.ReLU(inplace=True),
        "maxpool": nn.MaxPool2d(3, 2, 1),
        "layer1": stage(64, 64, 1),
        "layer2": stage(64, 128, 2),
        "layer3": stage(128, 256, 2),
        "layer4": stage(256, 512, 2),
        "avgpool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(512, classes),
    }
    return nn.Sequential(OrderedDict(layers))


def unet(library, rank):
    """A U-Net of 16 to 32 channels, from two images of `rank` axes to the warp between them.

    The sides must be multiples of 8. The warp is in pixels, x first, as `pb.warp` takes it.
    """
    nn = library.nn
    conv = getattr(nn, f"Conv{rank}d")

    def layer(inputs, outputs, stride=1):
        return nn.Sequential(conv(inputs, outputs, 3, stride, 1), nn.LeakyReLU(0.2, inplace=True))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = layer(2, 16)
            self.down = nn.ModuleList([layer(16, 32, 2), layer(32, 32, 2), layer(32, 32, 2)])
            self.up = nn.ModuleList([layer(64, 32), layer(64, 32), layer(48, 16)])
            self.upsample = nn.Upsample(scale_factor=2)
            self.last = nn.Sequential(layer(16, 16), conv(16, rank, 3, 1, 1))

        def forward(self, pair):
            x, skipped = self.first(pair), []
            for down in self.down:
                skipped.append(x)
                x = down(x)
            for up in self.up:
                x = up(library.cat([self.upsample(x), skipped.pop()], 1))
            return self.last(x)

    return UNet()
