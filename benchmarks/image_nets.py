"""Small networks of three families, with random weights."""

import torch
from torch import nn
from torch.nn import functional


def _unit(channels: int, filters: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, groups=groups, bias=False)
    norm = nn.BatchNorm2d(filters)
    # With PyTorch's defaults the signal would fade away, and a wrong layer would not show.
    nn.init.kaiming_normal_(conv.weight)
    nn.init.normal_(norm.bias, std=0.1)
    return nn.Sequential(conv, norm, nn.ReLU())


class _Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def small_cnn() -> nn.Module:
    """A classifier with plain, strided, depthwise and pointwise convolutions, and both pools."""
    return nn.Sequential(
        _unit(3, 32, 3, 2),
        _unit(32, 64, 3),
        nn.MaxPool2d(3, 2, 1),
        _Residual(_unit(64, 64, 3), _unit(64, 64, 3)),
        _unit(64, 128, 3, 2),
        _Residual(_unit(128, 256, 1), _unit(256, 256, 3, groups=256), _unit(256, 128, 1)),
        _unit(128, 256, 3, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(256, 100),
    )


def _stage(channels: int, filters: int) -> nn.Module:
    layers = []
    for given in (channels, filters):
        layers += [nn.Conv3d(given, filters, 3, padding=1), nn.InstanceNorm3d(filters, affine=True)]
        layers.append(nn.LeakyReLU())
    return nn.Sequential(*layers)


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_stage, (1, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose3d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(_stage(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x):
        skips = []
        for stage in self.down[:-1]:
            skips.append(stage(x))
            x = functional.max_pool3d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, stage in zip(self.grow, self.up, strict=True):
            x = stage(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def _reflected(channels: int, filters: int, kernel: int = 3) -> nn.Module:
    return nn.Conv2d(channels, filters, kernel, padding=kernel // 2, padding_mode="reflect")


def super_resolution(width: int = 64, blocks: int = 4) -> nn.Module:
    """It doubles an image, as SRResNet does, with instance norms and reflected padding."""

    def block() -> nn.Module:
        first, second = (
            [_reflected(width, width), nn.InstanceNorm2d(width, affine=True)] for _ in range(2)
        )
        return _Residual(*first, nn.PReLU(width), *second)

    return nn.Sequential(
        _reflected(3, width, 5),
        nn.PReLU(width),
        _Residual(*(block() for _ in range(blocks))),
        _reflected(width, 4 * width),
        nn.PixelShuffle(2),
        nn.PReLU(width),
        _reflected(width, 3),
    )
