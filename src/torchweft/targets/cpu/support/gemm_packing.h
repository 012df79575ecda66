// Copies the operands of a product into the order in which a register tile reads them.
#pragma once

#include "gemm_transpose.h"

// Copies read this many runs side by side: enough to overlap misses, few enough to stay in L1.
enum { STREAMS = 8 };

// Up to one vector of columns of b, into rows that are `width` apart.
INLINED void pack_columns(int64_t n, int64_t k, Matrix b, Real *out, int64_t width) {
    int64_t done = 0;
    if (b.row == 1)
        for (; done + LANES <= k; done += LANES) {
            Vector v[LANES];
            UNROLLED for (int j = 0; j < LANES; j++)
                v[j] = *vectors_at(b.at + done + MIN(j, n - 1) * b.col);
            transpose(v);
            UNROLLED for (int p = 0; p < LANES; p++) *vectors_at(out + (done + p) * width) = v[p];
        }
    else if (b.col == 1 && n == LANES)
        for (; done < k; done++) *vectors_at(out + done * width) = *vectors_at(b.at + done * b.row);
    for (int64_t p = done; p < k; p++) *vectors_at(out + p * width) = (Vector){0};
    // The shorter stride goes innermost: a long one may put every element in one cache set.
    if (b.row < b.col || n <= FEW)
        for (int64_t j = 0; j < n; j++)
            for (int64_t p = done; p < k; p++) out[p * width + j] = *from(b, p, j).at;
    else
        for (int64_t p = done; p < k; p++)
            for (int64_t j = 0; j < n; j++) out[p * width + j] = *from(b, p, j).at;
}

// Panel after panel, each k rows of PANEL columns; the last is padded to whole vectors only.
OUTLINED void pack_panels(int64_t n, int64_t k, Matrix b, Real *packed) {
    int64_t copied = b.col == 1 ? n / PANEL * PANEL : 0;
    for (int64_t top = 0; top < k; top += STREAMS)
        for (int64_t j = 0; j < copied; j += PANEL)
            for (int64_t p = top; p < MIN(top + STREAMS, k); p++)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    vectors_at(packed + j * k + p * PANEL)[v] = vectors_at(b.at + p * b.row + j)[v];
    for (int64_t j = copied; j < n; j += LANES) {
        int64_t panel = j / PANEL * PANEL, width = MIN(round_up(n - panel, LANES), PANEL);
        pack_columns(MIN(n - j, LANES), k, from(b, 0, j), packed + panel * k + j - panel, width);
    }
}

// The first row packed for the strip at row i: the last strip pads upwards, to stay inside a.
INLINED int64_t padded_top(int64_t i, int64_t m) { return MIN(i, m - PADDED_ROWS); }

// Strip after strip, each column by column, from an `a` whose columns are contiguous.
OUTLINED void pack_strips(int64_t m, int64_t k, Matrix a, Real *packed) {
    typedef Real Column __attribute__((vector_size(PADDED_ROWS * REAL_BYTES), aligned(REAL_BYTES)));
    for (int64_t left = 0; left < k; left += STREAMS) {
        Column *out = (Column *)packed + left;
        for (int64_t i = 0; i < m; i += strip_rows(m - i), out += k)
            for (int64_t p = 0; p < MIN(k - left, STREAMS); p++)
                out[p] = *(Column *)(a.at + (left + p) * a.col + padded_top(i, m));
    }
}

// The offsets of `count` steps of a walk. Only a carry out of the fastest digit takes a division.
OUTLINED void list_offsets(const Walk *walk, int64_t first, int64_t count, int64_t *offsets) {
    Digit fastest = walk->digits[0];
    for (int64_t done = 0; done < count;) {
        int64_t rest = walk->first + first + done, offset = 0;
        int64_t stop = MIN(done + fastest.extent - rest % fastest.extent, count);
        for (const Digit *digit = walk->digits; digit < walk->digits + walk->count; digit++)
            offset += rest % digit->extent * digit->stride, rest /= digit->extent;
        for (; done < stop; offset += fastest.stride) offsets[done++] = offset;
    }
}
