"""Weft's matrix product against torch.mm, on the shapes in the race's models and on odd ones.

Each side does a batch of independent products in one call, so that a small one measures the product
and not the call. They take turns, and the best time of each counts.
"""

import statistics
import timeit

import torch

import torchweft

# (m, n, k). Each runs as a forward, and as the gradients of its input and of its weight.
LAYERS = [
    (64, 128, 128), (32, 192, 64), (2048, 48, 48), (10000, 64, 64), (1024, 384, 128),
    (1024, 4096, 128), (256, 2304, 768), (256, 768, 3072), (1024, 688, 256), (512, 1536, 384),
    (16384, 32, 288),
]  # fmt: skip
ODD = [(37, 53, 71), (257, 131, 509), (1001, 1003, 997), (7, 2003, 1009), (5003, 17, 33)]
BATCH_FLOPS = 1e9


def operands(m, n, k):
    x, weight, grad = torch.randn(m, k), torch.randn(n, k), torch.randn(m, n)
    return {"x @ W.T": (x, weight.t()), "g @ W": (grad, weight), "g.T @ x": (grad.t(), x)}


def products(pairs):
    return [torch.mm(left, right) for left, right in pairs]


def main():
    ratios = []
    print(f"{'m, n, k':>20}{'product':>10}{'torch.mm':>10}{'Weft':>8}{'ratio':>8}   (GFLOP/s)")
    for m, n, k in LAYERS + ODD:
        count = min(max(round(BATCH_FLOPS / (2 * m * n * k)), 1), 24)
        batch = [operands(m, n, k) for _ in range(count)]
        for form in batch[0]:
            torch.compiler.reset()
            pairs, compiled = [each[form] for each in batch], torchweft.compile(products)
            torch.testing.assert_close(compiled(pairs), products(pairs), rtol=1e-3, atol=1e-2)
            rounds = [
                [timeit.timeit(lambda: run(pairs), number=1) for run in (products, compiled)]  # noqa: B023
                for _ in range(25)
            ]
            theirs, ours = (2e-9 * m * n * k * count / min(t) for t in zip(*rounds, strict=True))
            ratios.append(ours / theirs)
            print(f"{(m, n, k)!s:>20}{form:>10}{theirs:10.0f}{ours:8.0f}{ratios[-1]:8.2f}")
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
