"""How far rounding alone may move a program's results.

Eager's own error against float64 is one sample, and where terms cancel it can be zero by luck. So
we take more samples, from eager runs in which the operands of every operator that rounds are moved
by an ULP. Exact operators are left alone, so no comparison changes its answer.
"""

import contextlib
import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

FLOAT_NAMES = ("float64", "float32", "float16", "bfloat16")
ARITHMETIC = ("add", "sub", "rsub", "mul")
APPROXIMATE = re.compile(
    r"sum|mean|var|std|cumsum|logsumexp|b?mm|addmm|mv|dot|.*softmax.*|.*_norm.*|nll_loss.*"
    r"|index_add|scatter_add|embedding_dense_backward|div|reciprocal|r?sqrt|pow|lerp|addc.*"
    r"|exp|expm1|log|log1p|sin|cos|erf|(tanh|sigmoid|gelu|silu|softplus)(_backward)?"
)


def widen(scope):
    """Make every floating dtype that a program names mean float64."""
    scope.update(dict.fromkeys(FLOAT_NAMES, torch.float64))


@contextlib.contextmanager
def default_dtype(dtype):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def largest(tensor):
    return tensor.detach().double().abs().max().item() if tensor.numel() else 0.0


def distance(a, b):
    return largest(a.detach().double() - b.detach().double())


def is_unrounded(result, wide_result):
    """Whether arithmetic lost no bit. A float64 result with bits to spare cannot have."""
    return distance(result, wide_result) == 0 == distance(wide_result.float(), wide_result)


class Jitter(TorchDispatchMode):
    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self._rounds(operator, args, kwargs):
            args = tree_map_only(torch.Tensor, self._nudge, args)
        return operator(*args, **kwargs)

    def _rounds(self, operator, args, kwargs):
        name = operator.overloadpacket.__name__
        if name not in ARITHMETIC:
            return APPROXIMATE.fullmatch(name) is not None
        result = operator(*args, **kwargs)
        if not result.is_floating_point():
            return False
        wide_args = tree_map_only(torch.Tensor, torch.Tensor.double, args)
        return not is_unrounded(result, operator(*wide_args, **kwargs))

    def _nudge(self, tensor):
        if not tensor.is_floating_point():
            return tensor
        coins = torch.empty_like(tensor, device="cpu").bernoulli_(generator=self.generator)
        signs = coins.to(tensor.device) * 2 - 1
        return tensor * (1 + signs * torch.finfo(tensor.dtype).eps)
