// The register tile, which does nearly all the arithmetic of a product.
#pragma once

#include "gemm_ahead.h"

// Panel i of a block of b starts at `at + i * step`, and its rows are `row` apart.
typedef struct {
    const Real *at;
    int64_t row, step;
} Panels;

typedef struct {
    int64_t n, k;
    Matrix a;
    Panels b;
    Matrix c;
    int accumulate;
    const int64_t *row_offsets, *column_offsets; // of a walked a, in place of its strides
    Ahead *next_band, *next_block;               // of a and of b
} Strip;

#define EACH_SUM(i, v) \
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int v = 0; v < vectors; v++)

// Computes a strip of c, one tile of rows x vectors for each panel.
INLINED void sweep(int rows, int vectors, int is_walked, int fetches, const Strip *strip) {
    const Real *panel = strip->b.at;
    Real *c = strip->c.at;
    int64_t k = strip->k, b_row = strip->b.row, c_row = strip->c.row;
    const Real *starts[ROWS];
    if (is_walked) UNROLLED for (int i = 0; i < rows; i++) {
        starts[i] = strip->a.at + strip->row_offsets[i];
        __asm__("" : "+r"(starts[i])); // or the compiler may add its parts again on every step
    }
    for (Real *end = c + strip->n; c < end; c += PANEL, panel += strip->b.step) {
        // Given enough arithmetic to hide behind, a cold c arrives for free.
        if (k >= 64) EACH_SUM(i, v)
            if (v * LANES % LINE == 0) __builtin_prefetch(c + i * c_row + v * LANES + LINE - 1, 1);
        if (fetches && strip->next_band->runs) fetch(strip->next_band);

        Vector sums[ROWS][VECTORS];
        EACH_SUM(i, v) sums[i][v] = (Vector){0};
        Matrix a = strip->a;
        const Real *b = panel;
        const int64_t *offset = strip->column_offsets;
        int64_t left = k;
        do {
            int64_t steps = left;
            if (fetches && strip->next_block->runs)
                fetch(strip->next_block), steps = MIN(left, STEPS_PER_FETCH);
            left -= steps;
            do {
                EACH_SUM(i, v) sums[i][v] +=
                    (is_walked ? starts[i][*offset] : a.at[i * a.row]) * vectors_at(b)[v];
                a.at += a.col, offset += is_walked, b += b_row;
            } while (--steps);
        } while (left);

        if (strip->accumulate) EACH_SUM(i, v) sums[i][v] += vectors_at(c + i * c_row)[v];
        EACH_SUM(i, v) vectors_at(c + i * c_row)[v] = sums[i][v];
    }
}

#define EACH_HEIGHT(f, v) f(1, v) f(2, v) f(3, v) f(4, v) f(5, v) f(6, v)
#if VECTORS == 2
#define EACH_TILE(f) EACH_HEIGHT(f, 1) EACH_HEIGHT(f, 2)
#else
#define EACH_TILE(f) EACH_HEIGHT(f, 1) EACH_HEIGHT(f, 2) EACH_HEIGHT(f, 3) EACH_HEIGHT(f, 4)
#endif
#define DEFINE_SWEEP(rows, vectors)                                                           \
    OUTLINED void sweep_##rows##x##vectors(const Strip *s) { sweep(rows, vectors, 0, 0, s); } \
    OUTLINED void walk_##rows##x##vectors(const Strip *s) { sweep(rows, vectors, 1, 0, s); }
#define LIST_SWEEP(rows, vectors)                                   \
    [rows][vectors] = {GEMM_STRIDED ? sweep_##rows##x##vectors : 0, \
                       GEMM_WALKED ? walk_##rows##x##vectors : 0},

EACH_TILE(DEFINE_SWEEP)
static void (*const SWEEPS[ROWS + 1][VECTORS + 1][2])(const Strip *) = {EACH_TILE(LIST_SWEEP)};

// Only the largest tiles fetch ahead: they take nearly all the time of a product with far operands.
OUTLINED void fetch_and_sweep_6(const Strip *strip) { sweep(6, VECTORS, 0, 1, strip); }
OUTLINED void fetch_and_sweep_5(const Strip *strip) { sweep(5, VECTORS, 0, 1, strip); }

INLINED void sweep_whole_vectors(int64_t rows, int64_t vectors, const Strip *strip) {
    int fetches = GEMM_STRIDED && (strip->next_band->runs || strip->next_block->runs);
    if (fetches && vectors == VECTORS && rows == 6) fetch_and_sweep_6(strip);
    else if (fetches && vectors == VECTORS && rows == 5) fetch_and_sweep_5(strip);
    else SWEEPS[rows][vectors][strip->column_offsets != 0](strip);
}

// Moves sums, whose rows are PANEL apart, to a part of c that is not whole vectors.
INLINED void scatter(int64_t m, int64_t n, const Real *sums, Matrix c, int accumulate) {
    typedef Real Piece __attribute__((vector_size(16), aligned(REAL_BYTES)));
    int64_t j = 0, piece = 16 / REAL_BYTES;
    for (; c.col == 1 && j + piece <= n; j += piece)
        for (int64_t i = 0; i < m; i++) {
            Piece *out = (Piece *)from(c, i, j).at, sum = *(Piece *)(sums + i * PANEL + j);
            *out = accumulate ? *out + sum : sum;
        }
    for (; j < n; j++)
        for (int64_t i = 0; i < m; i++) {
            Real *out = from(c, i, j).at, sum = sums[i * PANEL + j];
            *out = accumulate ? *out + sum : sum;
        }
}

OUTLINED void sweep_through_buffer(int64_t rows, int64_t vectors, const Strip *strip) {
    _Alignas(64) Real sums[ROWS * PANEL];
    Strip tile = *strip;
    tile.n = PANEL, tile.c = (Matrix){sums, PANEL, 1}, tile.accumulate = 0;
    for (int64_t j = 0; j < strip->n; j += PANEL, tile.b.at += tile.b.step) {
        sweep_whole_vectors(rows, vectors, &tile);
        scatter(rows, MIN(strip->n - j, PANEL), sums, from(strip->c, 0, j), strip->accumulate);
    }
}

// The strip is either whole panels or less than one.
INLINED void multiply_strip(int64_t rows, Strip *strip, Matrix a, const int64_t *offsets, Real *c) {
    int64_t vectors = MIN(divide_up(strip->n, LANES), VECTORS);
    strip->a = a, strip->row_offsets = offsets, strip->c.at = c;
    if (strip->c.col == 1 && strip->n % LANES == 0) sweep_whole_vectors(rows, vectors, strip);
    else sweep_through_buffer(rows, vectors, strip);
}
