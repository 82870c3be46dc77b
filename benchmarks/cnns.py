"""ResNet-18, with timm's names for its weights, and MobileNetV2. They need no torchvision."""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        stride = filters // channels
        self.conv1 = nn.Conv2d(channels, filters, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(filters), nn.BatchNorm2d(filters)
        shortcut = [nn.Conv2d(channels, filters, 1, stride, bias=False), nn.BatchNorm2d(filters)]
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, image):
        branch = self.bn2(self.conv2(self.bn1(self.conv1(image)).relu()))
        return (branch + self.downsample(image)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, filters // 2), filters), Block(filters, filters))
            for filters in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, image):
        features = functional.max_pool2d(self.bn1(self.conv1(image)).relu(), 3, 2, 1)
        features = self.layer4(self.layer3(self.layer2(self.layer1(features))))
        return self.fc(functional.adaptive_avg_pool2d(features, 1).flatten(1))


def _unit(channels: int, filters: int, size: int, stride: int = 1, groups: int = 1) -> list:
    convolution = nn.Conv2d(channels, filters, size, stride, size // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(filters), nn.ReLU6()]


class InvertedResidual(nn.Sequential):
    def __init__(self, channels: int, filters: int, stride: int, expansion: int) -> None:
        wide = channels * expansion
        expand = _unit(channels, wide, 1) if expansion > 1 else []
        project = _unit(wide, filters, 1)[:-1]
        super().__init__(*expand, *_unit(wide, wide, 3, stride, wide), *project)
        self.has_shortcut = stride == 1 and channels == filters

    def forward(self, image):
        branch = super().forward(image)
        return image + branch if self.has_shortcut else branch


def mobilenet_v2() -> nn.Module:
    """Untrained. Its norms see a few random images, so that activations keep a usual size."""
    torch.manual_seed(0)
    layers, channels = _unit(3, 32, 3, 2), 32
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    for expansion, filters, count, stride in [*stages, (6, 160, 3, 2), (6, 320, 1, 1)]:
        for index in range(count):
            layers.append(InvertedResidual(channels, filters, 1 if index else stride, expansion))
            channels = filters
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    model = nn.Sequential(*layers, *_unit(channels, 1280, 1), *head)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
            nn.init.uniform_(norm.bias, 0, 1)
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return model.eval()
