"""The usual workloads, and four of sizes that keep an H100 busy."""

from __future__ import annotations

from collections.abc import Callable

import torch
import workloads
from torch import Tensor, nn
from workloads import CosCos, Residual, WithLoss, Workload, classify, labelled, next_token, tokens


def in_bfloat16(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def cast(net: nn.Module, *batch: Tensor) -> Tensor:
        with torch.autocast(batch[0].device.type, torch.bfloat16):
            return loss(net, *batch)

    return cast


def pointwise_xl() -> Workload:
    n = 1 << 26
    return Workload(CosCos(n), lambda: (torch.randn(n),), "sgd")


def gpt2_xl() -> Workload:
    """The 124M model at batch 8 x 1024."""
    net = workloads.gpt2_124m().model.net
    return Workload(WithLoss(net, in_bfloat16(next_token)), tokens(50257, 8, 1024))


def llama_xl() -> Workload:
    """With SGD: Adam would turn bfloat16's rounding into updates that no check could compare."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=32000, hidden_size=1536, intermediate_size=4096, num_hidden_layers=4,
        num_attention_heads=12, num_key_value_heads=4, use_cache=False,
    )  # fmt: skip
    net = LlamaForCausalLM(config)
    return Workload(WithLoss(net, in_bfloat16(next_token)), tokens(32000, 4, 2048), "sgd")


def resnet_xl() -> Workload:
    widths = [64, 64, 64, 128, 128, 256, 256]
    net = nn.Sequential(
        nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU(),
        *map(Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 100),
    )  # fmt: skip
    return Workload(WithLoss(net, classify), labelled(100, 128, 3, 64, 64), "sgd")


# Large ones are spread out, because neighbours are in the GPU's memory at once.
_BUILDERS = [*workloads.WORKLOADS.values()]
for _place, _build in enumerate((gpt2_xl, llama_xl, resnet_xl, pointwise_xl)):
    _BUILDERS.insert(min(5 * _place, len(_BUILDERS)), _build)
WORKLOADS = {build.__name__: build for build in _BUILDERS}
