// Matrix products for one element type: float, or double under -DGEMM_F64.
// This file has the functions of gemm.h, and chooses the way for each product.
#include "gemm_blocks.h"
#include "gemm_dots.h"

OUTLINED void multiply(const Product *x, Source source) {
    if (x->m == 0 || x->n == 0) return;
    Product flipped = {x->n, x->m, x->k, transposed(x->b), transposed(x->a), transposed(x->c),
                       x->accumulate, x->tactics, x->workspace};
    if (x->k == 0) {
        for (int64_t i = 0; i < x->m && !x->accumulate; i++)
            __builtin_memset(from(x->c, i, 0).at, 0, x->n * REAL_BYTES);
    } else if (source == PACKED || x->walks || !GEMM_STRIDED) multiply_blocks(x, source);
    else if (suits_dots(x)) multiply_by_dots(x);
    else if (suits_dots(&flipped)) multiply_by_dots(&flipped);
    else if (x->n <= FEW && x->m > x->n && x->a.row == 1) multiply_blocks(&flipped, TO_PACK);
    else multiply_blocks(x, TO_PACK);
}

#if GEMM_STRIDED
void TYPED(gemm_strided)(int64_t m, int64_t n, int64_t k, const Real *a, int64_t a_row,
                         int64_t a_col, const Real *b, int64_t b_row, int64_t b_col, Real *c,
                         int64_t c_row, int accumulate, void *workspace, int tactics) {
    Product x = {m, n, k, {(Real *)a, a_row, a_col}, {(Real *)b, b_row, b_col}, {c, c_row, 1},
                 accumulate, tactics, workspace};
    multiply(&x, TO_PACK);
}

void TYPED(gemm_pack)(int64_t n, int64_t k, const Real *b, int64_t b_row, int64_t b_col,
                      Real *packed, int64_t first, int64_t last) {
    Matrix columns = from((Matrix){(Real *)b, b_row, b_col}, 0, first);
    pack_panels(MIN(last, n) - first, k, columns, packed + first * k);
}

void TYPED(gemm_packed)(int64_t m, int64_t n, int64_t k, const Real *a, int64_t a_row,
                        int64_t a_col, const Real *packed, Real *c, int64_t c_row, int accumulate,
                        void *workspace, int tactics) {
    Product x = {m, n, k, {(Real *)a, a_row, a_col}, {(Real *)packed, round_up(n, LANES), 1},
                 {c, c_row, 1}, accumulate, tactics, workspace};
    // A lone panel is also an ordinary matrix, which opens the narrow paths to it.
    multiply(&x, n <= FEW ? TO_PACK : PACKED);
}
#endif

#if GEMM_WALKED
void TYPED(gemm_walked)(int64_t m, int64_t n, int64_t k, const Real *a, Walk rows, Walk depth,
                        const Real *b, int64_t b_row, int64_t b_col, Real *c, int64_t c_row,
                        int accumulate, void *workspace, int tactics) {
    Product x = {m, n, k, {(Real *)a}, {(Real *)b, b_row, b_col}, {c, c_row, 1},
                 accumulate, tactics, workspace, (Walk[]){rows, depth}};
    multiply(&x, TO_PACK);
}

void TYPED(gemm_walked_packed)(int64_t m, int64_t n, int64_t k, const Real *a, Walk rows,
                               Walk depth, const Real *packed, Real *c, int64_t c_row,
                               int accumulate, void *workspace, int tactics) {
    Product x = {m, n, k, {(Real *)a}, {(Real *)packed, round_up(n, LANES), 1}, {c, c_row, 1},
                 accumulate, tactics, workspace, (Walk[]){rows, depth}};
    multiply(&x, PACKED);
}
#endif
