// Fetches the operands of a product before they are needed.
#pragma once

#include "gemm_base.h"

// Packing what is not in cache would only wait for memory. So its lines are asked for, a few at a
// time, during the arithmetic on what was packed before. An address here need not be valid.
typedef struct {
    uintptr_t run;
    int64_t runs, stride, length, done; // the last three in bytes
    int64_t pace;                       // lines in one fetch
} Ahead;

// More lines at once would fill the queue of misses, and stall the arithmetic.
enum { MOST_FETCHED = 16, STEPS_PER_FETCH = 64 };

// The m x n part of x at row i and column j, spread over that many fetches.
OUTLINED Ahead part_ahead(Matrix x, int64_t i, int64_t j, int64_t m, int64_t n, int64_t fetches) {
    uintptr_t start = (uintptr_t)x.at + (i * x.row + j * x.col) * REAL_BYTES;
    Ahead ahead = x.col == 1 ? (Ahead){start & -64, m, x.row * REAL_BYTES, n * REAL_BYTES}
                             : (Ahead){start & -64, n, x.col * REAL_BYTES, m * REAL_BYTES};
    ahead.length += start % 64;
    ahead.pace = MIN(divide_up(ahead.runs * divide_up(ahead.length, 64), fetches), MOST_FETCHED);
    return ahead;
}

INLINED void fetch(Ahead *ahead) {
    int64_t done = ahead->done;
    for (int64_t left = ahead->pace; left; left--) {
        __builtin_prefetch((const void *)(ahead->run + done), 0, 2);
        if ((done += 64) < ahead->length) continue;
        done = 0, ahead->run += ahead->stride;
        if (!--ahead->runs) break;
    }
    ahead->done = done;
}
