"""Write docs/operators.md from the compiler's own tables, or with --check, say if it is stale."""

import sys
import textwrap
from pathlib import Path

import torch

from torchweft.graph.complex import RULES as ON_COMPLEX_NUMBERS
from torchweft.lowering.decompositions import DECOMPOSITIONS, RANDOM_DECOMPOSITIONS
from torchweft.lowering.table import LOWERINGS

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
INTRODUCTION = """\
# Operators

`make operators` writes this page from the compiler's tables.

Every operator trains. A **fused** one becomes generated code. Any other **runs in PyTorch**,
forward and backward, between the kernels on either side, and `explain(...).fallbacks` lists it.

A fused operator also runs in PyTorch for an element type other than float16, bfloat16, float32,
float64, bool, uint8 and the signed integers; for a device with no target; for an operand
with no elements; and in the few cases that its lowering declines, such as indexing with a boolean
mask. The in-place and `out=` forms of an operator go the way of the operator. `linear`, `matmul`,
`cross_entropy`, `layer_norm` and other composite operators are in neither list, because PyTorch
writes them in terms of those that are.

Complex tensors become pairs of real ones for arithmetic, products, sums, views and indexing.
Fourier transforms, the sorting of long rows and `grid_sample` of fewer than eight channels are
faster in PyTorch. They stay there, and `library_calls` lists them. But a Fourier transform of which
only a few modes are used becomes matrix products.

To move an operator to the first list, write it in other operators:

```python
import torch
import torchweft


@torch.library.custom_op("example::squareplus", mutates_args=())
def squareplus(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy((x.numpy() + (x.numpy() ** 2 + 4) ** 0.5) / 2)


squareplus.register_fake(torch.empty_like)


@torchweft.register_lowering(squareplus)
def _(x):
    return (x + (x * x + 4).sqrt()) / 2


compiled = torchweft.compile(lambda x: squareplus(x).sum())
compiled(torch.randn(8))
assert torchweft.explain(compiled).fallbacks == []
```
"""
# Kernels of other devices and libraries, and operators on layouts that are never traced.
ELSEWHERE = ("cudnn", "miopen", "mkldnn", "mps", "sparse", "nested", "quantize", "_test", "_foo")


def is_listed(schema):
    """Whether it is a primitive, functional ATen operator on tensors."""
    name = schema.name.removeprefix("aten::")
    if name == schema.name or schema.is_mutable or any(word in name for word in ELSEWHERE):
        return False
    full_name = ".".join(filter(None, (schema.name, schema.overload_name)))
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        any("Tensor" in str(result.type) for result in schema.returns)
        and torch._C._dispatch_has_kernel(full_name)
        and not has_kernel(full_name, "CompositeImplicitAutograd")
        and not name.startswith("_foreach_")
    )


def section(title, names):
    listed = textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)
    return f"\n## {title} ({len(names)})\n\n{listed}\n"


def page():
    ours = [*LOWERINGS, *DECOMPOSITIONS, *RANDOM_DECOMPOSITIONS, *ON_COMPLEX_NUMBERS]
    fused = {op.overloadpacket.__name__ for op in ours if hasattr(op, "overloadpacket")}
    fused |= {"as_strided", "rand"}
    schemas = filter(is_listed, torch._C._jit_get_all_schemas())
    others = {schema.name.removeprefix("aten::") for schema in schemas} - fused
    return INTRODUCTION + section("Fused", fused) + section("Runs in PyTorch", others)


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/operators.md is stale: run `make operators`")
