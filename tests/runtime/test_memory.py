"""The arena's plan, the pool of tensors that outlive a call, and `memory_budget`."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import torchweft as weft
from torchweft.ir.buffer import Buffer
from torchweft.ir.dtypes import DType
from torchweft.runtime.arena import Lifetimes
from torchweft.runtime.memory import Memory

SIZE = 1 << 20


@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_are_alive_together_share_no_memory(seed):
    draw = random.Random(seed)
    lives = {
        Buffer(str(n), DType.U8, draw.randrange(5000)): sorted(draw.choices(range(30), k=2))
        for n in range(60)
    }
    steps = [[buffer for buffer, ends in lives.items() if at in ends] for at in range(30)]
    offsets, end = Lifetimes(steps).place(lambda buffer: buffer.bytes)
    for a, b in itertools.combinations(lives, 2):
        if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
            assert offsets[a] + a.bytes <= offsets[b] or offsets[b] + b.bytes <= offsets[a]
    assert max(offsets[b] + b.bytes for b in lives) <= end < sum(b.bytes for b in lives)


def take(memory, size=SIZE):
    return memory.tensor((size,), (1,), torch.uint8, size)


@pytest.mark.parametrize(
    "keep",
    [lambda t: t, lambda t: t[5:], lambda t: t.untyped_storage(), lambda t: t.numpy()],
    ids=["tensor", "view", "storage", "array"],
)
def test_the_pool_hands_out_nothing_that_is_still_held(keep):
    memory = Memory()
    tensor = take(memory)
    address, held = tensor.data_ptr(), keep(tensor)
    del tensor
    assert take(memory).data_ptr() != address and held is not None


def test_the_pool_reuses_a_block_and_does_not_grow_with_new_sizes():
    memory = Memory()
    first, second = (take(memory).data_ptr() for _ in range(2))
    assert first == second and sum(map(len, memory._blocks.values())) == 1
    for extra in range(50):
        take(memory, SIZE + extra)
    assert sum(map(len, memory._blocks.values())) <= 2


def test_saved_activations_of_varying_size_share_one_block():
    memory = Memory()
    address = memory.bytes(2 * SIZE).data_ptr()
    assert {memory.bytes(SIZE + extra).data_ptr() for extra in range(9)} == {address}
    held = memory.bytes(SIZE)
    assert held.shape == (SIZE,) and memory.bytes(SIZE).data_ptr() != held.data_ptr()


def test_a_block_that_its_user_shrank_is_not_reused():
    memory = Memory()
    take(memory).untyped_storage().resize_(0)
    assert take(memory).untyped_storage().nbytes() == SIZE


def test_only_products_and_attention_reserve_a_workspace(two_ice_lake_cores):
    def caches_in_the_arena(function):
        compiled = weft.compile(function)
        compiled(torch.randn(1, 1, 67, 67))
        return weft.explain(compiled).arena_bytes // (1280 << 10)

    assert caches_in_the_arena(lambda x: x.softmax(-1)) == 0
    assert caches_in_the_arena(lambda x: x @ x) == 2 * 2
    assert caches_in_the_arena(lambda x: F.scaled_dot_product_attention(x, x, x)) == 2 * 3


@pytest.mark.long
def test_a_memory_budget_shrinks_the_arena_and_changes_no_result(two_ice_lake_cores):
    def train(**options):
        torch.manual_seed(0)
        layers = [
            nn.TransformerEncoderLayer(32, 2, 256, dropout=0.0, batch_first=True) for _ in range(6)
        ]
        model = nn.Sequential(*layers)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            (model(x) * x).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        compiled = weft.compile_step(step, model, optimizer, **options)
        for _ in range(3):
            compiled(torch.randn(64, 64, 32))
        return model.state_dict(), weft.explain(compiled).arena_bytes

    (expected, default), (found, frugal) = train(), train(memory_budget=0.4)
    assert frugal < 0.75 * default
    assert_close(found, expected, rtol=1e-4, atol=1e-5)
