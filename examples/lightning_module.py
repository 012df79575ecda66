"""A Lightning classifier with validation, where neither set fills its last batch."""

import contextlib
import tempfile

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchweft


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.head = nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 4)

    def forward(self, features):
        return self.head(F.gelu(self.norm(self.hidden(features))))


class Classifier(lightning.LightningModule):
    def __init__(self, compiles):
        super().__init__()
        self.network = Network()
        if compiles == "model":
            # Only the network: `self.log` and Lightning's hooks would break the graph.
            self.network.compile(backend="weft")

    def training_step(self, batch):
        features, labels = batch
        loss = F.cross_entropy(self.network(features), labels)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        features, labels = batch
        scores = self.network(features)
        self.log("validation_loss", F.cross_entropy(scores, labels))
        self.log("accuracy", (scores.argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def loader(count):
    """The label says which of the first four features is the largest."""
    features = torch.randn(count, 8)
    return DataLoader(TensorDataset(features, features[:, :4].argmax(1)), batch_size=32)


def train(folder, compiles="loop", examples=1000, epochs=5):
    """`compiles` is "loop", "model" or None."""
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, default_root_dir=folder, logger=False
    )
    with torchweft.training() if compiles == "loop" else contextlib.nullcontext():
        trainer.fit(Classifier(compiles), loader(examples), loader(examples // 2))
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as checkpoints:
        print(train(checkpoints).callback_metrics)
    print(torchweft.explain())
