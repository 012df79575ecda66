"""Models of other kinds and sizes than the race's: python race.py --suite other_workloads."""

import torch
import torch.nn.functional as F
from torch import nn
from workloads import WithLoss, Workload, classify, labelled


class VisionTransformer(nn.Module):
    def __init__(self, width=192, patch=4, side=28):
        super().__init__()
        self.patches = nn.Conv2d(1, width, patch, patch)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.places = nn.Parameter(torch.randn(1, (side // patch) ** 2 + 1, width) / 50)
        layer = nn.TransformerEncoderLayer(
            width, 3, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(len(images), -1, -1), tokens], 1) + self.places
        return self.head(self.encoder(tokens)[:, 0])


def separable(fan_in, fan_out):
    return nn.Sequential(
        nn.Conv2d(fan_in, fan_in, 3, padding=1, groups=fan_in), nn.Conv2d(fan_in, fan_out, 1),
        nn.GroupNorm(4, fan_out), nn.SiLU(),
    )  # fmt: skip


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 24, 3, padding=1), nn.Conv2d(24, 5, 1)
        self.down = nn.ModuleList([separable(24, 48), separable(48, 96)])
        self.up = nn.ModuleList([separable(96 + 48, 48), separable(48 + 24, 24)])

    def forward(self, images):
        levels = [F.relu(self.stem(images))]
        for block in self.down:
            levels.append(block(F.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), levels.pop()], 1))
        return self.head(x)


class Recommender(nn.Module):
    def __init__(self, fields=8, rows=20_000, width=32):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(fields))
        self.dense = nn.Sequential(nn.Linear(13, 100), nn.ReLU(), nn.Linear(100, width))
        self.top = nn.Sequential(nn.Linear((fields + 1) ** 2, 300), nn.ReLU(), nn.Linear(300, 1))

    def forward(self, numbers, ids, clicked):
        looked_up = (table(column) for table, column in zip(self.tables, ids.T, strict=True))
        features = torch.stack([self.dense(numbers), *looked_up], 1)
        logits = self.top((features @ features.mT).flatten(1) / 32).squeeze(1)
        return F.binary_cross_entropy_with_logits(logits, clicked)


def vit():
    return Workload(WithLoss(VisionTransformer(), classify), labelled(10, 24, 1, 28, 28))


def unet():
    def draw_batch():
        return torch.randn(6, 3, 64, 64), torch.randint(5, (6, 64, 64))

    return Workload(WithLoss(UNet(), classify), draw_batch)


def recommender():
    def draw_batch():
        return torch.randn(1000, 13), torch.randint(20_000, (1000, 8)), torch.rand(1000).round()

    return Workload(Recommender(), draw_batch)


WORKLOADS = {build.__name__: build for build in (vit, unet, recommender)}
