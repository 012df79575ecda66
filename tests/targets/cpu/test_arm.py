"""Kernels built for 64-bit Arm and run under qemu, by way of a saved step's C.

qemu runs Arm's instructions, but keeps this machine's order of memory and says nothing of speed.
"""

import copy
import math
import os
import shlex
import subprocess
import sys

import pytest
import torch
from against_eager import assert_same, within
from torch import nn
from torch.nn import functional as F

import torchweft as weft

pytestmark = pytest.mark.arm

GCC = os.environ.get("ARM_CC", "aarch64-linux-gnu-gcc")
QEMU = shlex.split(os.environ.get("ARM_QEMU", "qemu-aarch64"))
# The compiler and flags of the kernels, and the processor. The first is the oldest of its kind.
BUILDS = {
    "gcc": (GCC, "-march=armv8-a -fopenmp", "cortex-a53"),
    "clang": (f"{sys.executable} -m ziglang cc -target aarch64-linux-gnu", "-mcpu=apple_m1", "max"),
}
CALLS = 2
MAIN = """
#include <stdio.h>
#include "weft_step.h"
{buffers}
int main(void) {{
    WeftStep *step = weft_step_open("state.safetensors");
    while (step && {reads}) {{
        if (weft_step_call(step, {pointers})) break;
        {writes}
    }}
    return !feof(stdin) && fputs(weft_step_error(), stderr);
}}
"""


def main_for(arguments, results):
    """It reads the arguments of each call from its input, and writes the results."""
    sizes = {f"x{n}": x.nbytes for n, x in enumerate((*arguments, *results))}
    names = [*sizes]
    return MAIN.format(
        buffers="".join(f"static _Alignas(64) char {x}[{size}];" for x, size in sizes.items()),
        reads=" && ".join(f"fread({x}, {sizes[x]}, 1, stdin)" for x in names[: len(arguments)]),
        pointers=", ".join(f"(void *){x}" for x in names),
        writes="".join(f"fwrite({x}, {sizes[x]}, 1, stdout);" for x in names[len(arguments) :]),
    )


def on_arm(folder, build, batches, like):
    """What the saved step returns for each batch, in the shapes and types of `like`."""
    compiler, flags, processor = BUILDS[build]
    (folder / "main.c").write_text(main_for(batches[0], like))
    make = ["make", "-sB", f"CC={compiler}", f"TARGET={flags}"]
    link = [*shlex.split(GCC), "-static", "-fopenmp", "main.c", "build/libweft_step.a", "-lm"]
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    given = b"".join(x.flatten().view(torch.uint8).numpy().tobytes() for xs in batches for x in xs)
    for command in (make, [*link, "-o", "main"], [*QEMU, "-cpu", processor, "main"]):
        done = subprocess.run(
            command, cwd=folder, env=environment, input=given, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
    data = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8)
    pieces = iter(data.split([x.nbytes for x in like] * len(batches)))
    return [[next(pieces).clone().view(x.dtype).view(x.shape) for x in like] for _ in batches]


def step_of(net, body):
    """`body` gives a loss and further results. The step adds every gradient to those."""
    optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)

    def step(*batch):
        loss, *others = body(net, *batch)
        loss.backward()
        results = [x.detach().flatten().clone() for x in (loss, *others)]
        results += [weight.grad.flatten().clone() for weight in net.parameters()]
        optimizer.step()
        optimizer.zero_grad()
        return results

    return step, optimizer


@pytest.fixture(autouse=True)
def like_an_arm_machine(monkeypatch):
    monkeypatch.setenv("TORCHWEFT_VECTOR_BITS", "128")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def check(tmp_path):
    def check(net, body, draw_batch, is_random=False, **close):
        """Eager draws other random numbers, so with those the step on this machine is the judge."""
        judge, _ = step_of(copy.deepcopy(net), body)
        plain, optimizer = step_of(net, body)
        step, first = weft.compile_step(plain, net, optimizer), draw_batch()
        step(*first), judge(*first)
        step.save(tmp_path)
        judge = weft.load_step(tmp_path) if is_random else judge
        batches = [draw_batch() for _ in range(CALLS)]
        expected = [judge(*batch) for batch in batches]
        for build in BUILDS:
            assert_same(
                {build: on_arm(tmp_path, build, batches, expected[0])}, {build: expected}, **close
            )

    return check


def test_products_attention_and_norms(check):
    def body(net, tokens, lengths):
        x = net["table"](tokens)
        is_padding = torch.arange(tokens.shape[1]) >= lengths[:, None]
        x = net["layer"](x, src_key_padding_mask=is_padding)
        heads = F.rms_norm(x, [44]).unflatten(-1, (2, 22)).transpose(1, 2)
        x = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        logits = net["head"](x.transpose(1, 2).flatten(2))
        labels = tokens.roll(1, 1).masked_fill(is_padding, -100)
        return [F.cross_entropy(logits.flatten(0, 1), labels.flatten())]

    layer = nn.TransformerEncoderLayer(44, 2, 131, 0, "gelu", batch_first=True)
    net = nn.ModuleDict({"table": nn.Embedding(53, 44), "layer": layer, "head": nn.Linear(44, 53)})
    check(net, body, lambda: (torch.randint(53, (3, 107)), torch.randint(5, 107, (3,))))


def test_convolutions(check):
    net = nn.Sequential(
        *(nn.Conv2d(3, 32, 5, 2), nn.BatchNorm2d(32), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1)),
        *(nn.GroupNorm(4, 32), nn.Conv2d(32, 32, 7, padding=3, groups=32), nn.MaxPool2d(2)),
        nn.ConvTranspose2d(32, 5, 2, 2),
    )
    check(net, lambda net, x: [net(x).square().mean()], lambda: (torch.randn(3, 3, 35, 37),))


def test_a_recurrence_and_scatters_in_float64(check):
    def body(net, x, sources, targets):
        states = net(x)[0].flatten(0, 1)
        summed = torch.zeros_like(states).index_add(0, targets, states[sources])
        places = targets[:, None].expand(-1, 13)
        others = states.scatter_add(0, places, states[sources] / 2)
        return [(summed * others).cumsum(0).var(), summed.argmax(1)]

    def draw_batch():
        return torch.randn(3, 7, 5, dtype=torch.float64), *torch.randint(21, (2, 301))

    check(nn.GRU(5, 13).double(), body, draw_batch)


def with_special_values(dtype):
    special = [0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, 1e-40, 88, -104, 7e4, math.inf, -math.inf]
    values = torch.cat([torch.tensor([*special, math.nan]), torch.randn(188) * 4])
    return values[torch.randperm(len(values))].to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_maths_functions(check, dtype):
    unary = """abs atan ceil cos erf exp expm1 floor log log1p reciprocal round rsqrt sigmoid sin
        sqrt tanh trunc isnan signbit""".split()
    binary = "maximum minimum copysign div atan2 pow lt ne".split()

    def body(net, x, y):
        results = [getattr(torch, name)(x) for name in unary]
        results += [getattr(torch, name)(x, y) for name in binary]
        rows = x.view(7, 29)
        return [net(x.nan_to_num(0, 0, 0)).mean(), *results, rows.amax(1), rows.argmin(1)]

    def draw_batch():
        return with_special_values(dtype), with_special_values(dtype)

    check(nn.PReLU().to(dtype), body, draw_batch, equal_nan=True)


def test_conversions_and_integers_are_exact(check):
    def body(net, x, halves, brains, small, large):
        narrowed = [x.to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.bool)]
        finite = x.nan_to_num(0, 0, 0).clamp(-100, 100)
        whole = [finite.to(dtype) for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)]
        odd = small.long() | 1
        integers = [large // odd, large % odd, large * large, large >> (odd & 63), small * small]
        widened = [y.float() for y in (halves, brains, small, small.to(torch.uint8), large)]
        return [
            net(small.float().abs()).sum(),
            *narrowed,
            *whole,
            *integers,
            *widened,
            halves * halves,
        ]

    def draw_batch():
        floats = map(with_special_values, (torch.float32, torch.float16, torch.bfloat16))
        small = torch.randint(-128, 128, (203,), dtype=torch.int8)
        return *floats, small, torch.randint(-(2**62), 2**62, (203,))

    check(nn.PReLU(), body, draw_batch, **within(0))


def test_random_numbers(check):
    def body(net, x):
        noise = torch.randn_like(x)
        x = F.scaled_dot_product_attention(net(x + noise), x, x, dropout_p=0.3)
        draws = torch.rand(67), torch.randint(1000, (67,))
        return [F.dropout(x, 0.2).square().mean(), noise, *draws]

    check(nn.Linear(19, 19), body, lambda: (torch.randn(2, 3, 37, 19),), is_random=True)
