// All that a generated nest may call.
#pragma once

#include "attention.h"
#include "gemm.h"
#include "launch.h"
#include "maths.h"
#include "memory.h"
#include "random.h"

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 greatest(i64 a, i64 b) { return a > b ? a : b; }
INLINE int is_within(i64 index, i64 extent) { return (u64)index < (u64)extent; }
INLINE i64 slice_end(i64 end, i64 extent) {
    return end < 0 ? greatest(end + extent, 0) : least(end, extent);
}
INLINE int nearest_lane(i64 lane) { return least(greatest(lane, 0), LANES); }

// Divisors are sizes. One is zero only where the loops that need the result are empty.
INLINE i64 floor_divide(i64 a, i64 size) { return size ? a / size - (a % size < 0) : 0; }
INLINE i64 floor_modulo(i64 a, i64 size) { return a - floor_divide(a, size) * size; }

// The first fault to be reported is kept.
RARELY_CALLED void report(const Tile *tile, i64 fault, i64 value, i64 extent) {
    i64 none = 0;
    Status *status = tile->status;
    if (!__atomic_compare_exchange_n(&status->step, &none, tile->step, 0, __ATOMIC_RELAXED,
                                     __ATOMIC_RELAXED))
        return;
    status->fault = fault;
    status->value = value;
    status->extent = extent;
}

enum { UNREPORTED = -1 };

// A bad index becomes zero, so that the kernel can run to its end inside its buffers.
INLINE i64 checked_index(const Tile *tile, i64 value, i64 extent, int wraps, int fault) {
    i64 index = wraps && value < 0 ? value + extent : value;
    if (__builtin_expect(is_within(index, extent), 1)) return index;
    if (fault != UNREPORTED) report(tile, fault, value, extent);
    return 0;
}
