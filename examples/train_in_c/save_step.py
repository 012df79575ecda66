"""Saves the training step of a small classifier, and a data set for train.c.

It goes on to train in Python, and prints what the C program should print.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import torchweft

# train.c has the same numbers.
BATCHES, BATCH, FEATURES, CLASSES, EPOCHS, RATE = 16, 64, 2, 3, 12, 0.02


def spirals():
    """Each class is one arm."""
    labels = torch.randint(CLASSES, (BATCHES, BATCH))
    radius = torch.rand(BATCHES, BATCH)
    angle = 2 * torch.pi * labels / CLASSES + 4 * radius + 0.2 * torch.randn(BATCHES, BATCH)
    return radius[..., None] * torch.stack([angle.cos(), angle.sin()], -1), labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()

    torch.manual_seed(0)
    points, labels = spirals()
    hidden = nn.Linear(FEATURES, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.GELU()
    model = nn.Sequential(*hidden, nn.Linear(64, CLASSES))
    optimizer = torch.optim.AdamW(model.parameters(), RATE)

    def train(x, y):
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step = torchweft.compile_step(train, model, optimizer)
    step(points[0], labels[0])
    step.save(options.folder / "step")
    (options.folder / "data.bin").write_bytes(points.numpy().tobytes() + labels.numpy().tobytes())

    for epoch in range(EPOCHS):
        optimizer.param_groups[0]["lr"] = RATE * (EPOCHS - epoch) / EPOCHS
        for x, y in zip(points, labels, strict=True):
            print(f"epoch {epoch} loss {step(x, y).item():.9g}")


if __name__ == "__main__":
    main()
