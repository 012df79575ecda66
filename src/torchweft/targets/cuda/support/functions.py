"""Arithmetic as eager does it, folds of a block's rows, faults and random numbers."""

import triton
import triton.language as tl
from triton.language import tensor

from torchweft.targets.cuda.support.intrinsics import libdevice


@triton.jit
def from_bfloat16(x: tensor) -> tensor:
    return (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)


# Triton's own float32 division and root are approximate.


@triton.jit
def float_div(a: tensor, b: tensor) -> tensor:
    if a.dtype == tl.float32:
        a, b = tl.broadcast(a, b)
        quotient = tl.div_rn(a, b)
    else:
        quotient = a / b
    return quotient


@triton.jit
def float_sqrt(x: tensor) -> tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def float_max(a: tensor, b: tensor) -> tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def float_min(a: tensor, b: tensor) -> tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def float_signbit(x: tensor) -> tensor:
    return x.to(tl.int32 if x.dtype == tl.float32 else tl.int64, bitcast=True) < 0


@triton.jit
def _has_other_sign(rest: tensor, divisor: tensor) -> tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@triton.jit
def float_remainder(a: tensor, b: tensor) -> tensor:
    rest = libdevice.fmod(a, b)
    return tl.where(_has_other_sign(rest, b), rest + b, rest)


@triton.jit
def float_floordiv(a: tensor, b: tensor) -> tensor:
    """From the remainder, as Python does: the rounded quotient may lie past a whole number."""
    rest, plain = libdevice.fmod(a, b), float_div(a, b)
    quotient = float_div(a - rest, b) - _has_other_sign(rest, b).to(a.dtype)
    whole = tl.floor(quotient)
    whole = tl.where(quotient - whole > 0.5, whole + 1, whole)
    return tl.where(b == 0, plain, tl.where(quotient == 0, libdevice.copysign(whole, plain), whole))


@triton.jit
def integer_truncdiv(a: tensor, b: tensor) -> tensor:
    """Dividing by 0, or the lowest value by -1, is undefined."""
    is_special = (b == 0) | (b == -1)
    return tl.where(is_special, a * b, a // tl.where(is_special, 1, b))


@triton.jit
def integer_fmod(a: tensor, b: tensor) -> tensor:
    return a - integer_truncdiv(a, b) * b


@triton.jit
def integer_floordiv(a: tensor, b: tensor) -> tensor:
    return integer_truncdiv(a, b) - _has_other_sign(integer_fmod(a, b), b).to(a.dtype)


@triton.jit
def integer_remainder(a: tensor, b: tensor) -> tensor:
    return a - integer_floordiv(a, b) * b


@triton.jit
def integer_shl(a: tensor, count: tensor) -> tensor:
    bits: tl.constexpr = a.dtype.primitive_bitwidth
    return tl.where((count >= 0) & (count < bits), a << (count & (bits - 1)), 0)


@triton.jit
def integer_shr(a: tensor, count: tensor) -> tensor:
    bits: tl.constexpr = a.dtype.primitive_bitwidth
    return a >> tl.where((count >= 0) & (count < bits), count, bits - 1)


@triton.jit
def integer_pow(base: tensor, exponent: tensor) -> tensor:
    base, exponent = tl.broadcast(base, exponent)
    is_fraction = (exponent < 0) & (base != 1) & (base != -1)
    power = base * 0 + 1
    for _ in range(base.dtype.primitive_bitwidth - 1):
        power = tl.where((exponent & 1) != 0, power * base, power)
        base, exponent = base * base, exponent >> 1
    return tl.where(is_fraction, 0, power)


@triton.jit
def fold_add(block: tensor) -> tensor:
    return tl.sum(block, 1, keep_dims=True)


@triton.jit
def _multiply(a: tensor, b: tensor) -> tensor:
    return a * b


@triton.jit
def fold_mul(block: tensor) -> tensor:
    return tl.reduce(block, 1, _multiply, keep_dims=True)


@triton.jit
def _keeping_nan(block: tensor, extreme: tensor) -> tensor:
    """Triton's own extremes pass over a NaN."""
    if block.dtype.is_floating():
        nans = fold_add(tl.where(block != block, block, 0.0))
        extreme = tl.where(nans != nans, nans, extreme)
    return extreme


@triton.jit
def fold_max(block: tensor) -> tensor:
    return _keeping_nan(block, tl.max(block, 1, keep_dims=True))


@triton.jit
def fold_min(block: tensor) -> tensor:
    return _keeping_nan(block, tl.min(block, 1, keep_dims=True))


@triton.jit
def wrapped(index: tensor, extent: tensor) -> tensor:
    return tl.where(index < 0, index + extent, index)


@triton.jit
def report(table: tensor, slot: tensor, is_bad: tensor, value: tensor, extent: tensor) -> None:
    """An assertion would ruin the CUDA context. `runtime/table.py` reads these entries."""
    first = table + is_bad.to(tl.int32) * 0
    tl.store(first, 1, is_bad)
    tl.store(first + slot, extent.to(tl.int64) + 1, is_bad)
    tl.store(first + slot + 1, value.to(tl.int64), is_bad)


@triton.jit
def uniform(key: tensor, counter: tensor) -> tensor:
    """The very numbers of the CPU's `random.h`, which explains them."""
    key = key.to(tl.uint64, bitcast=True)
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    key = key ^ key >> 31
    key_low, key_high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    low, high = counter.to(tl.uint32), (counter.to(tl.int64) >> 32).to(tl.uint32)
    x = (low ^ key_low) * 0x9E3779B1
    x = ((x ^ x >> 16) + (high + key_high)) * 0xED5AD4BB
    x = ((x ^ x >> 15) + (high ^ key_low)) * 0xAC4C1B51
    x = (x ^ x >> 16) * 0x31848BAB
    return (x >> 8).to(tl.float32) * 5.9604644775390625e-08  # 2^-24
