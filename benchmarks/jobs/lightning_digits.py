"""Lightning: a small residual network learns handwritten digits, with validation each epoch.

The digits ship with scikit-learn. They are by E. Alpaydin and C. Kaynak (UCI, CC BY 4.0).
"""

import harness
import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy


def convolution(inputs, outputs, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class Stage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.down = convolution(inputs, outputs, stride=2)
        self.body = nn.Sequential(convolution(outputs, outputs), convolution(outputs, outputs))

    def forward(self, x):
        x = self.down(x)
        return x + self.body(x)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(convolution(1, 16), Stage(16, 32), Stage(32, 64))
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 10))
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def forward(self, images):
        return self.head(self.features(images).mean((2, 3)))

    def training_step(self, batch, _):
        images, labels = batch
        loss = F.cross_entropy(self(images), labels, label_smoothing=0.1)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, _):
        images, labels = batch
        logits = self(images)
        self.accuracy(logits, labels)
        self.log("val_loss", F.cross_entropy(logits, labels))
        self.log("val_accuracy", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


args = harness.start(steps=384)
L.seed_everything(args.seed)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
data = TensorDataset(F.interpolate(images, size=32, mode="bilinear"), torch.tensor(digits.target))
train, test = random_split(data, [1500, 297], torch.Generator().manual_seed(0))
train, test = DataLoader(train, batch_size=64, shuffle=True), DataLoader(test, batch_size=64)
model = Classifier()
trainer = L.Trainer(
    accelerator="cpu", max_steps=args.steps, logger=False, enable_checkpointing=False
)
trainer.fit(model, train, test)
[metrics] = trainer.validate(model, test, verbose=False)
harness.finish("held-out loss", metrics["val_loss"], len(train), accuracy=metrics["val_accuracy"])
