// Cuts a product to fit the caches.
//
// b is cut into blocks that stay in L2, and each block into panels one register tile wide.
// A strip of a few rows of a stays in L1 while it sweeps across the panels of a block.
#pragma once

#include "gemm_packing.h"
#include "gemm_tile.h"

typedef enum { PACKED, TO_PACK, IN_PLACE } Source;

INLINED int64_t block_reals(const Product *x) {
    return BLOCK_REALS * (x->tactics & GEMM_SMALL ? 1 : x->tactics & GEMM_LARGE ? 4 : 2) / 2;
}

INLINED int64_t count_tiles(int64_t m, int64_t n) {
    return divide_up(m, ROWS) * divide_up(n, PANEL);
}

// After the last band comes a guess at the next call: more rows, or else more depth.
INLINED Ahead band_after(const Product *x, int64_t i, int64_t p, int64_t j, int64_t m, int64_t n,
                         int64_t k) {
    if (i + m < x->m) i += m;
    else if (j + n < x->n) return (Ahead){0};
    else if (p + k < x->k || x->a.col == x->m) i = 0, p += k;
    else i = x->m, p = 0;
    return part_ahead(x->a, i, p, BAND, k, count_tiles(m, n));
}

// After the last block comes a guess too: more columns, or the next matrix of a stack.
INLINED Ahead block_after(const Product *x, int64_t p, int64_t j, int64_t n, int64_t k) {
    int64_t fetches = count_tiles(x->m, n) * divide_up(k, STEPS_PER_FETCH);
    if (j + n < x->n) j += n, n = MIN(x->n - j, n);
    else if (p + k < x->k || x->b.row == x->n) j = 0, p += k;
    else j = x->n, p = 0;
    return part_ahead(x->b, p, j, k, n, fetches);
}

// A packed b is a matrix with a row for each panel.
INLINED Ahead packed_block_after(const Product *x, int64_t p, int64_t j, int64_t n, int64_t k) {
    int64_t fetches = count_tiles(x->m, n) * divide_up(k, STEPS_PER_FETCH);
    if (j + n < x->n) j += n, n = MIN(x->n - j, n);
    else if (p + k < x->k) j = 0, p += k;
    else return (Ahead){0};
    Matrix panels = {x->b.at, x->k * PANEL, 1};
    return part_ahead(panels, j / PANEL, p * PANEL, divide_up(n, PANEL), k * PANEL, fetches);
}

// Adds what the k x n block of b at row p and column j contributes to c.
INLINED void multiply_block(const Product *x, int64_t p, int64_t j, int64_t n, int64_t k,
                            Source source, int pack_a, Ahead next_block) {
    Real *packed_b = x->workspace, *packed_a = packed_b + MAX(block_reals(x), BLOCK_REALS);
    int64_t whole = n / PANEL * PANEL, edge_width = round_up(n - whole, LANES);
    Panels panels = {packed_b, PANEL, k * PANEL}, last = {packed_b + whole * k, edge_width, 0};
    Matrix b = from(x->b, p, j);
    if (source == PACKED) {
        panels = (Panels){x->b.at + j * x->k + p * PANEL, PANEL, x->k * PANEL};
        last.at = x->b.at + (j + whole) * x->k + p * edge_width;
    } else if (source == IN_PLACE) {
        panels = (Panels){b.at, b.row, PANEL};
        if (n % LANES == 0) last = (Panels){b.at + whole, b.row, 0};
        else pack_panels(n - whole, k, from(b, 0, whole), packed_b + whole * k);
    } else {
        pack_panels(n, k, b, packed_b);
    }

    Ahead next_band = {0};
    int64_t row_offsets[BAND + BAND / 2], column_offsets[DEPTH];
    if (x->walks) list_offsets(&x->walks[1], p, k, column_offsets);
    Strip body = {whole, k, x->a, panels, x->c, x->accumulate || p,
                  .column_offsets = x->walks ? column_offsets : 0,
                  .next_band = &next_band, .next_block = &next_block};
    Strip edge = body;
    edge.n = n - whole, edge.b = last;
    for (int64_t top = 0, m; top < x->m; top += m) {
        m = x->m - top < BAND + BAND / 2 ? x->m - top : BAND;
        if (pack_a) pack_strips(m, k, from(x->a, top, p), packed_a);
        if (pack_a && k * x->a.col > L2_REALS / 4) next_band = band_after(x, top, p, j, m, n, k);
        if (x->walks) list_offsets(&x->walks[0], top, m, row_offsets);
        Real *packed_strip = packed_a;
        for (int64_t i = 0, rows; i < m; i += rows, packed_strip += k * PADDED_ROWS) {
            rows = strip_rows(m - i);
            Matrix a = pack_a ? (Matrix){packed_strip + i - padded_top(i, m), 1, PADDED_ROWS}
                              : from(x->a, top + i, p);
            Real *c = from(x->c, top + i, j).at;
            if (body.n) multiply_strip(rows, &body, a, row_offsets + i, c);
            if (edge.n) multiply_strip(rows, &edge, a, row_offsets + i, c + whole * x->c.col);
        }
    }
}

INLINED int choose(const Product *x, int by_default, int yes, int no) {
    return x->tactics & yes || (by_default && !(x->tactics & no));
}

OUTLINED void multiply_blocks(const Product *x, Source source) {
    // Operands are read in place while the memory they span is too little to thrash a cache.
    // The more often one is read, the sooner a copy pays.
    int64_t a_span = MIN(x->k, DEPTH) * x->a.col, b_span = x->k * x->b.row;
    int is_a_long = a_span > (x->n > 4 * PANEL ? L1_REALS : L2_REALS / 2);
    int streams_a = x->a.row == 1 && is_a_long && x->n <= 2 * LANES; // it is read only once
    int pack_a = x->a.row == 1 && x->m >= PADDED_ROWS &&
                 choose(x, is_a_long && !streams_a, GEMM_PACK_A, GEMM_LEAVE_A);
    // Each block repacks a, so make blocks shallower and wider: as wide as b, if depth allows.
    int64_t depth = pack_a ? DEPTH / 2 : streams_a ? DEPTH / 8 : DEPTH, block = block_reals(x);
    int64_t at_full_width = block / round_up(x->n, PANEL) / STREAMS * STREAMS;
    if (pack_a && at_full_width >= DEPTH / 4) depth = MIN(depth, at_full_width);
    if (source == TO_PACK && x->b.col == 1) {
        int is_short = b_span <= (x->m > 12 * ROWS ? L1_REALS : BLOCK_REALS);
        if (choose(x, is_short || x->m <= 2 * ROWS, GEMM_LEAVE_B, GEMM_PACK_B)) source = IN_PLACE;
        // With little reuse, stream a large b a few rows at a time.
        if (!is_short && x->m <= 2 * ROWS) depth = STREAMS;
        else if (x->k * x->n > BLOCK_REALS && x->m <= BAND && !x->walks) depth = DEPTH / 8;
    }
    // A strip of walked columns takes a cache line for each step, and the next strip wants them.
    if (x->walks && x->walks[1].digits->stride != 1) depth = DEPTH / 4;
    if (x->tactics & (GEMM_DEEP | GEMM_SHALLOW | GEMM_SHALLOWEST))
        depth = x->tactics & GEMM_DEEP ? DEPTH : x->tactics & GEMM_SHALLOW ? DEPTH / 3 : DEPTH / 8;
    depth = even_step(x->k, depth, STREAMS);
    int64_t width = even_step(x->n, MAX(block / depth / PANEL, 1) * PANEL, PANEL);

    int is_far = source == PACKED || (source == TO_PACK && x->k * x->n > BLOCK_REALS);
    // A thin weight's gradient takes a long, cold activation in pieces, with little work on each.
    if (source == IN_PLACE && x->a.row == 1 && x->m >= 4 * ROWS && x->b.row == x->n)
        is_far = x->k * x->n > L1_REALS;
    is_far = !x->walks && (x->b.col == 1 || x->b.row == 1) &&
             choose(x, is_far, GEMM_FETCH, GEMM_DO_NOT_FETCH);
    for (int64_t p = 0; p < x->k; p += depth)
        for (int64_t j = 0; j < x->n; j += width) {
            int64_t n = MIN(x->n - j, width), k = MIN(x->k - p, depth);
            Ahead next_block = {0};
            if (is_far && source == PACKED) next_block = packed_block_after(x, p, j, n, k);
            else if (is_far) next_block = block_after(x, p, j, n, k);
            multiply_block(x, p, j, n, k, source, pack_a, next_block);
        }
}
