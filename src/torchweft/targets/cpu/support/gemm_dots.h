// Products with only a few columns, as dot products.
#pragma once

#include "gemm_tile.h"
#include "gemm_transpose.h"

// The dot products of up to LANES contiguous rows of a with one contiguous column.
INLINED void dot_rows(int64_t m, int64_t k, Matrix a, const Real *column, Real dots[LANES]) {
    Vector sums[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) sums[i] = (Vector){0};
    int64_t p = 0;
    for (; p + LANES <= k; p += LANES)
        UNROLLED for (int i = 0; i < LANES; i++)
            sums[i] += *vectors_at(a.at + MIN(i, m - 1) * a.row + p) * *vectors_at(column + p);
    transpose(sums);
    UNROLLED for (int i = 1; i < LANES; i++) sums[0] += sums[i];
    *vectors_at(dots) = sums[0];
    for (; p < k; p++)
        for (int64_t i = 0; i < m; i++) dots[i] += a.at[i * a.row + p] * column[p];
}

// For a few columns of b and contiguous rows of a: vectors run along k, so no lane is idle.
OUTLINED void multiply_by_dots(const Product *x) {
    for (int64_t p = 0; p < x->k; p += BLOCK_REALS / FEW) {
        int64_t k = MIN(x->k - p, BLOCK_REALS / FEW);
        Matrix b = from(x->b, p, 0);
        if (b.row != 1) {
            for (int64_t j = 0; j < x->n; j++)
                for (int64_t q = 0; q < k; q++) x->workspace[j * k + q] = *from(b, q, j).at;
            b = (Matrix){x->workspace, 1, k};
        }
        for (int64_t i = 0; i < x->m; i += LANES)
            for (int64_t j = 0; j < x->n; j++) {
                int64_t rows = MIN(x->m - i, LANES);
                Real dots[LANES];
                dot_rows(rows, k, from(x->a, i, p), from(b, 0, j).at, dots);
                scatter(1, rows, dots, transposed(from(x->c, i, j)), x->accumulate || p);
            }
    }
}

INLINED int suits_dots(const Product *x) {
    return x->n <= FEW && x->a.col == 1 && x->k >= 2 * LANES * x->n;
}
