"""Random models on padded batches, with tests/ on PYTHONPATH: python -m programs.masked

Some layers work row by row, some mix rows, and some give NaN for a row of zeros. Every product is
large enough to skip rows here, and each call has masks of another kind.
"""

import contextlib
import copy
import math
import os
import random
import sys
import traceback
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchweft
from programs.command import new_parser
from torchweft.graph import rows

WIDTH, HEADS, CLASSES, IGNORED, LONGEST = 8, 2, 11, -100, 277
PADDINGS = ("right", "left", "holes", "none", "empty sequence", "all")
LAYERS, HEADS_OF_LOSS = {}, {}


@contextlib.contextmanager
def skipping_any_product():
    """No key in the cache of programs shows the patch."""
    with (
        mock.patch.multiple(rows, LEAST_MULTIPLY_ADDS=1, LEAST_WIDTH=1),
        mock.patch.dict(os.environ, TORCHWEFT_CACHE_PROGRAMS="0"),
    ):
        yield


def draw_batch(padding, sequences, length, dtype=torch.float64):
    lengths = torch.randint(1, length, (sequences, 1))
    lengths[0] *= padding != "empty sequence"
    mask = torch.arange(length) < lengths
    mask = {
        "left": mask.flip(1),
        "holes": torch.rand(mask.shape) < 0.5,
        "none": torch.ones_like(mask),
        "all": torch.zeros_like(mask),
    }.get(padding, mask)
    counts = (torch.rand(mask.shape) < 0.6) & (mask | (padding == "holes")) | (padding == "none")
    ids = torch.randint(CLASSES, mask.shape)
    return {
        "x": torch.randn(sequences, length, WIDTH, dtype=dtype),
        "ids": ids,
        "mask": mask,
        "labels": ids.where(counts, IGNORED),
        "weights": counts * torch.randn(mask.shape, dtype=dtype),
        "last": (lengths[:, 0] - 1) % length,
    }


def entry(table):
    return lambda function: table.setdefault(function.__name__, function)


layer, head = entry(LAYERS), entry(HEADS_OF_LOSS)


def split_heads(x):
    return x.unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).flatten(2)


def rotated(x):
    turns = torch.arange(x.shape[-2], dtype=x.dtype)[:, None] * torch.arange(x.shape[-1]).exp()
    first, second = x.chunk(2, -1)
    return x * turns.cos() + torch.cat([-second, first], -1) * turns.sin()


def projected(m, x):
    return (split_heads(m.linear(x)) for _ in range(3))


def as_bias(allowed, fill, dtype):
    return torch.zeros(allowed.shape, dtype=dtype).masked_fill(~allowed, fill)


def keys(batch):
    return batch["mask"][:, None, None]


def causal(batch):
    length = batch["mask"].shape[1]
    return keys(batch) & torch.ones(length, length, dtype=torch.bool).tril()


for name, function in {
    "feed_forward": lambda m, x, b: x + m.linear(F.gelu(m.linear(x, 12))),
    "gated": lambda m, x, b: m.linear(F.silu(m.linear(x, bias=False)) * m.linear(x), bias=False),
    "halves": lambda m, x, b: F.glu(m.linear(x, 2 * WIDTH)),
    "layer_norm": lambda m, x, b: F.layer_norm(x, [WIDTH], m.weight(WIDTH), m.weight(WIDTH)),
    "rms_norm": lambda m, x, b: x * (x.square().mean(-1, True) + 1e-3).rsqrt() * m.weight(WIDTH),
    "by_length": lambda m, x, b: (y := m.linear(x)) / y.norm(dim=-1, keepdim=True),
    "logarithm": lambda m, x, b: m.linear(m.linear(x).square().sum(-1, True).log() * x),
    "softmax": lambda m, x, b: m.linear(x).softmax(-1) + F.leaky_relu(x),
    "positions": lambda m, x, b: x + m.weight(LONGEST, WIDTH)[: x.shape[1]],
    "embedding": lambda m, x, b: x + F.embedding(b["ids"], m.weight(CLASSES, WIDTH)),
    "per_sequence": lambda m, x, b: x * m.linear(b["x"][:, :1]),
    "time_first": lambda m, x, b: m.linear(x.transpose(0, 1)).tanh().transpose(0, 1),
    "checkpointed": lambda m, x, b: checkpoint(
        lambda x, w: (x @ w).tanh() @ w, x, m.weight(WIDTH, WIDTH), use_reentrant=False
    ),
    "times_mask": lambda m, x, b: m.linear(x) * b["mask"][..., None],
    "filled": lambda m, x, b: m.linear(x).masked_fill(~b["mask"][..., None], 0.5),
    "either": lambda m, x, b: torch.where(b["mask"][..., None], m.linear(x), m.linear(x)),
    "batch_norm": lambda m, x, b: F.batch_norm(x.flatten(0, 1), None, None, training=True).view_as(
        x
    ),
    "centred": lambda m, x, b: x - m.linear(x).mean(1, keepdim=True),
    "summed": lambda m, x, b: x + m.linear(x).sum((0, 1)) / 9,
    "summed_over_sequences": lambda m, x, b: x + m.linear(x).sum(0) / 3,
    "softmax_over_time": lambda m, x, b: x + m.linear(x).softmax(1),
    "softmax_over_sequences": lambda m, x, b: x + m.linear(x).softmax(0),
    "running_sum": lambda m, x, b: m.linear(x).cumsum(1) / 3,
    "shifted": lambda m, x, b: x + torch.cat([b["x"][:, :1], m.linear(x)[:, :-1]], 1),
    "interleaved": lambda m, x, b: torch.stack(
        [-(y := m.linear(x))[..., 1::2], y[..., ::2]], -1
    ).flatten(-2),
    "every_other_token": lambda m, x, b: x + m.linear(m.linear(x)[:, 1::2]).sum(1, keepdim=True),
    "convolution": lambda m, x, b: F.conv1d(x.mT, m.weight(WIDTH, WIDTH, 3), padding=1).mT,
    "gram": lambda m, x, b: x @ ((y := m.linear(x).flatten(0, 1)).T @ y / 99),
}.items():
    LAYERS[name] = function


@layer
def by_column(m, x, batch):
    """Its rows do not lead, so it runs on unpacked tensors, and gets NaN in the skipped rows."""
    y = m.linear(x).mT
    return (y / y.norm(dim=1, keepdim=True) * m.weight(WIDTH, 1)).mT


@layer
def attention(m, x, batch):
    out = F.scaled_dot_product_attention(*projected(m, x), keys(batch))
    return x + m.linear(joined(out))


@layer
def causal_attention(m, x, batch):
    q, k, v = (split_heads(y) for y in m.linear(x, 3 * WIDTH).split(WIDTH, -1))
    out = F.scaled_dot_product_attention(rotated(q), rotated(k), v, causal(batch))
    return x + m.linear(joined(out))


@layer
def grouped_attention(m, x, batch):
    q, k, v = (split_heads(m.linear(x, n)) for n in (WIDTH, WIDTH // 2, WIDTH // 2))
    bias = as_bias(causal(batch), m.choose(-3.0, -1e30, -math.inf), x.dtype)
    return m.linear(joined(F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)))


@layer
def sliding_attention(m, x, batch):
    allowed = causal(batch).triu(-m.choose(0, 2, 17))
    bias = as_bias(allowed, m.choose(-1e30, -math.inf), x.dtype)
    return x + m.linear(joined(F.scaled_dot_product_attention(*projected(m, x), bias)))


@layer
def unmasked_attention(m, x, batch):
    q, k, v = m.linear(x, 3 * WIDTH).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    return x + joined(F.scaled_dot_product_attention(q, k, v, is_causal=m.choose(True, False)))


@layer
def spelled_attention(m, x, batch):
    (q, k, v), allowed = projected(m, x), m.choose(keys, causal)(batch)
    scores, fill = q @ k.mT / 2, m.choose(-2.0, -1e9, -1e30)
    if m.choose(True, False):
        return x + m.linear(joined(scores.masked_fill(~allowed, fill).softmax(-1) @ v))
    return x + m.linear(joined((scores + as_bias(allowed, -1e30, x.dtype)).softmax(-1) @ v))


@layer
def biased_attention(m, x, batch):
    (q, k, v), steps = projected(m, x), torch.arange(x.shape[1])
    learned = F.embedding((steps[:, None] - steps).abs(), m.weight(LONGEST, HEADS)).permute(2, 0, 1)
    scores, padding = (q @ k.mT).tanh(), as_bias(keys(batch), -1e30, x.dtype)
    past = steps[:, None] >= steps
    biased = m.choose(
        lambda: scores + (learned + padding),
        lambda: scores + learned.where(causal(batch), -1e30),
        lambda: scores + padding + as_bias(past, -1e30, x.dtype),
        lambda: (scores + padding).masked_fill(~past, -1e30),
        lambda: scores.masked_fill(~past, -1e30) * 1.5 + padding,
    )
    return x + m.linear(joined(biased().softmax(-1) @ v))


@layer
def cross_attention(m, x, batch):
    _, k, v = projected(m, x)
    q = split_heads(m.linear(batch["x"][:, :3]))
    return joined(F.scaled_dot_product_attention(q, k, v, keys(batch))).mean(1, True) + batch["x"]


@layer
def stock_attention(m, x, batch):
    y, weights = x.transpose(0, 1), (m.weight(3 * WIDTH, WIDTH), m.weight(3 * WIDTH))
    out, _ = F.multi_head_attention_forward(
        *(y, y, y, WIDTH, HEADS, *weights, None, None, False, 0.0, m.weight(WIDTH, WIDTH), None),
        key_padding_mask=~batch["mask"],
        need_weights=False,
    )
    return x + out.transpose(0, 1)


def scores(m, x):
    return m.linear(x, CLASSES)


@head
def ignored_labels(m, x, batch):
    settings = m.choose(
        {},
        {"reduction": "sum"},
        {"label_smoothing": 0.1},
        {"weight": batch["x"].new_ones(CLASSES) / 2},
    )
    return F.cross_entropy(scores(m, x).flatten(0, 1), batch["labels"].flatten(), **settings)


@head
def next_label(m, x, batch):
    logits, labels = scores(m, x)[:, :-1], batch["labels"][:, 1:]
    return F.cross_entropy(logits.reshape(-1, CLASSES), labels.reshape(-1), reduction="sum")


@head
def classes_second(m, x, batch):
    return F.cross_entropy(scores(m, x).mT, batch["labels"], reduction="sum")


@head
def weighted_losses(m, x, batch):
    labels = batch[m.choose("ids", "labels")].flatten()
    losses = F.cross_entropy(scores(m, x).flatten(0, 1), labels, reduction="none")
    return (losses.view(x.shape[:2]) * batch[m.choose("weights", "mask")]).mean()


@head
def log_probabilities(m, x, batch):
    logits = scores(m, x)[:, :-1]
    picked = logits.log_softmax(-1).gather(-1, batch["ids"][:, 1:, None]).squeeze(-1)
    return F.logsigmoid((picked * batch["mask"][:, 1:]).sum(1)).mean()


@head
def log_of_sum(m, x, batch):
    logits = scores(m, x)
    picked = logits.gather(-1, batch["ids"][..., None])[..., 0] - logits.logsumexp(-1)
    return picked.masked_fill(~batch["mask"], 0).sum()


@head
def pooled(m, x, batch):
    mask = batch["mask"][..., None]
    mask = mask.expand_as(x).to(x.dtype) if m.choose(True, False) else mask
    return ((m.linear(x) * mask).sum(1) / mask.sum(1).clamp_min(1)).sin().sum()


@head
def one_token(m, x, batch):
    y = m.linear(x)
    picks = (
        lambda: y[:, 0],
        lambda: y[:, -1],
        lambda: y[torch.arange(len(y)), batch["last"]],
        lambda: y.gather(1, batch["last"][:, None, None].expand(-1, 1, WIDTH))[:, 0],
        lambda: y.flatten(0, 1).index_select(0, batch["last"]),
    )
    return F.cross_entropy(scores(m, m.choose(*picks)()), batch["labels"][:, 0], reduction="sum")


@head
def squared_error(m, x, batch):
    return ((m.linear(x) - batch["x"]) * batch["weights"][..., None]).square().mean()


@head
def every_row(m, x, batch):
    return m.linear(x).square().mean()


class Model(nn.Module):
    """Its weights and its choices are made by its first call, in the order of their use."""

    def __init__(self, layers, heads, keeps=None, seed=0, cuts=False):
        super().__init__()
        self.layers, self.heads, self.keeps, self.seed = layers, heads, keeps, seed
        self.cuts, self.weights = cuts, nn.ParameterList()

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        layers = rng.choices(
            [*LAYERS, *(x for x in LAYERS if "attention" in x)], k=rng.randint(1, 4)
        )
        heads = rng.choices([*HEADS_OF_LOSS], k=rng.choice([1, 1, 1, 2]))
        keeps = rng.choice([None, None, None, rng.randrange(len(layers))])
        return cls(layers, heads, keeps, seed, cuts=rng.random() < 0.3)

    def choose(self, *choices):
        return self._rng.choice(choices)

    def weight(self, *shape):
        if self._used == len(self.weights):
            self.weights.append(torch.randn(shape, dtype=self._dtype) * shape[-1] ** -0.5)
        self._used += 1
        return self.weights[self._used - 1]

    def linear(self, x, width=WIDTH, bias=True):
        return F.linear(x, self.weight(width, x.shape[-1]), self.weight(width) if bias else None)

    def forward(self, batch):
        self._used, self._rng, self._dtype = 0, random.Random(self.seed), batch["x"].dtype
        x, kept = self.linear(batch["x"]), []
        for n, name in enumerate(self.layers):
            x = LAYERS[name](self, x, batch)
            kept += [x.detach()] * (n == self.keeps)
        return sum(HEADS_OF_LOSS[name](self, x, batch) for name in self.heads), kept

    def step(self, batch):
        self.zero_grad()
        loss, kept = self(batch)
        if self.cuts:
            loss.item()
        loss.backward()
        return [loss.detach(), *kept, *(x.grad for x in self.weights if x.grad is not None)]

    def __str__(self):
        return f"Model({self.layers}, {self.heads}, {self.keeps}, {self.seed}, {self.cuts})"


def check_model(model, sizes=((3, 6),), dtype=torch.float64, **options):
    """Compares the loss, what is kept and every gradient. Returns the report."""
    torch.manual_seed(model.seed)
    batches = [draw_batch(x, *size, dtype) for size in sizes for x in ("right", *PADDINGS)]
    model(batches[0])
    step = torchweft.compile_step(copy.deepcopy(model).step, **options)
    tolerance = 1e-9 if dtype is torch.float64 else 2e-3
    with skipping_any_product():
        for n, batch in enumerate(batches):
            for expected, found in zip(model.step(batch), step(batch), strict=True):
                if expected.isfinite().all():  # Otherwise a skipped row may have spread a NaN.
                    error = (found - expected).abs().max() / expected.abs().max().clamp_min(1)
                    assert error < tolerance, f"{model} is wrong by {error} in call {n}"
    return torchweft.explain(step)


def draw_settings(seed):
    rng = random.Random(-seed)
    sizes = [(rng.choice([1, 2, 3, 5]), rng.choice([4, 5, 8, 13]))]
    sizes += [(rng.choice([2, 4]), rng.choice([6, 9]))] * (rng.random() < 0.2)
    dtype = rng.choice([torch.float64, torch.float64, torch.float32])
    if dtype is torch.float32 and rng.random() < 0.5:  # Attention skips keys by whole vectors.
        sizes[0] = sizes[0][0], rng.choice([41, LONGEST])
    return sizes, dtype


def main():
    parser = new_parser("programs.masked", __doc__, "model")
    arguments, failed, skipping = parser.parse_args(), [], 0
    for seed in range(arguments.first, arguments.first + arguments.count):
        try:
            report = check_model(Model.draw(seed), *draw_settings(seed))
            skipping += any("%" in line for line in report.skipped_rows)
        except Exception:
            failed.append(seed)
            print(f"seed {seed} failed: {Model.draw(seed)}\n{traceback.format_exc(limit=-3)}")
    print(f"{arguments.count - len(failed)} of {arguments.count} models do the same as eager")
    print(f"{skipping} of those skipped rows")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
