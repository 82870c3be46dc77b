"""ResNet-18 with timm's names for its weights, so that the benchmark needs no torchvision."""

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
