"""Plain PyTorch: a word-level LSTM, whose state is carried from each window to the next.

The text is the language reference that ships with Python (Python Software Foundation, PSF License).
"""

import itertools
import re
from collections import Counter
from pydoc_data.topics import topics

import harness
import torch
import torch.nn.functional as F
from torch import nn

WIDTH, WINDOW, STREAMS = 256, 35, 20


class LanguageModel(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.embedding = nn.Embedding(words, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.2)
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(WIDTH, words)

    def forward(self, tokens, state):
        outputs, state = self.lstm(self.dropout(self.embedding(tokens)), state)
        return self.head(self.dropout(outputs)), state


def windows(tokens):
    """The text as parallel streams, a window at a time. The last window is shorter."""
    streams = tokens[: len(tokens) // STREAMS * STREAMS].view(STREAMS, -1).t().contiguous()
    return list(zip(streams[:-1].split(WINDOW), streams[1:].split(WINDOW), strict=True))


def zero_state():
    return torch.zeros(2, STREAMS, WIDTH), torch.zeros(2, STREAMS, WIDTH)


args = harness.start(steps=320)
torch.manual_seed(args.seed)
paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
words = re.findall(r"[a-z]+|[.,:;()]", " ".join(paragraphs).lower())
vocabulary = {word: n for n, (word, _) in enumerate(Counter(words).most_common())}
tokens = torch.tensor([vocabulary[word] for word in words])
train, test = map(windows, tokens.tensor_split([len(tokens) * 9 // 10]))
model = LanguageModel(len(vocabulary))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

total = 0.0
for step, (inputs, targets) in enumerate(itertools.islice(itertools.cycle(train), args.steps)):
    if step % len(train) == 0:
        state = zero_state()
    optimizer.zero_grad()
    logits, state = model(inputs, tuple(part.detach() for part in state))
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    optimizer.step()
    total += loss.item()
    if step % 50 == 49:
        print(f"step {step + 1}: loss {total / 50:.4f}")
        total = 0.0

model.eval()
total, state = 0.0, zero_state()
with torch.no_grad():
    for inputs, targets in test:
        logits, state = model(inputs, state)
        total += F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum").item()
harness.finish("held-out loss", total / sum(targets.numel() for _, targets in test))
