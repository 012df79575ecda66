"""Other ways of masking than real_workloads has: python race.py --suite masked_workloads."""

import torch
import torch.nn.functional as F
from real_workloads import padded
from torch import nn
from workloads import WithLoss, Workload


def reward():
    """A reward model. Its batches are padded on the left, so that the last token is a real one."""
    from transformers import GPTNeoXConfig, GPTNeoXModel

    config = GPTNeoXConfig(
        vocab_size=8192, hidden_size=256, intermediate_size=1024, num_hidden_layers=4,
        num_attention_heads=4, use_cache=False,
    )  # fmt: skip

    def loss(net, ids, mask):
        places = (mask.cumsum(1) - 1).clamp(min=0)
        states = net.body(input_ids=ids, attention_mask=mask, position_ids=places).last_hidden_state
        chosen, rejected = net.score(states[:, -1]).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    net = nn.ModuleDict({"body": GPTNeoXModel(config), "score": nn.Linear(256, 1, bias=False)})
    return Workload(WithLoss(net, loss), lambda: tuple(x.flip(1) for x in padded(8192, 12, 96)))


class Translator(nn.Module):
    def __init__(self, words=8000, width=256):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(64, width)
        self.body = nn.Transformer(width, 4, 2, 2, 4 * width, batch_first=True)
        self.head = nn.Linear(width, words)

    def embed(self, ids):
        return self.words(ids) + self.places.weight[: ids.shape[1]]

    def forward(self, source, target):
        given, wanted = target[:, :-1], target[:, 1:]
        states = self.body(
            self.embed(source),
            self.embed(given),
            tgt_mask=torch.ones(given.shape[1], given.shape[1], dtype=torch.bool).triu(1),
            src_key_padding_mask=source == 0,
            tgt_key_padding_mask=given == 0,
            memory_key_padding_mask=source == 0,
        )
        losses = F.cross_entropy(self.head(states).transpose(1, 2), wanted, reduction="none")
        counts = (wanted != 0).float()
        return (losses * counts).sum() / counts.sum()


def translator():
    """An encoder and a decoder from `torch.nn`, whose loss is multiplied by a mask."""
    return Workload(Translator(), lambda: (padded(8000, 16, 48)[0], padded(8000, 16, 56)[0]))


def preference():
    """Preference tuning, which gathers the log-probability of each token of an answer."""
    from transformers import Qwen2Config, Qwen2ForCausalLM

    config = Qwen2Config(
        vocab_size=16384, hidden_size=256, intermediate_size=768, num_hidden_layers=3,
        num_attention_heads=4, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip

    def loss(net, ids, mask, is_answer):
        logits = net(input_ids=ids, attention_mask=mask).logits[:, :-1]
        each = logits.log_softmax(-1).gather(2, ids[:, 1:, None]).squeeze(2)
        counts = is_answer[:, 1:]
        chosen, rejected = ((each * counts).sum(1) / counts.sum(1)).chunk(2)
        return -F.logsigmoid(2 * (chosen - rejected)).mean()

    def draw_batch():
        ids, mask = padded(16384, 8, 96)
        return ids, mask, mask * (torch.arange(96) >= mask.sum(1, keepdim=True) // 2)

    return Workload(WithLoss(Qwen2ForCausalLM(config), loss), draw_batch)


WORKLOADS = {build.__name__: build for build in (reward, translator, preference)}
