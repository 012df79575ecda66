// Matrix products for one element type: float, or double under -DGEMM_F64.
//
// b is cut into blocks that stay in L2, and each block into panels one register tile wide.
// A strip of a few rows of a stays in L1 while it sweeps across the panels of a block.

// Multiply-adds fuse in this file whatever the command line says.
#ifdef __clang__
#pragma STDC FP_CONTRACT ON
#define UNROLLED _Pragma("clang loop unroll(full)")
#define OUTLINED static __attribute__((noinline, min_vector_width(VECTOR_BITS)))
#else
#pragma GCC optimize("fp-contract=fast")
#define UNROLLED _Pragma("GCC unroll 16")
#define OUTLINED static __attribute__((noinline, noclone))
#endif
#define INLINED static inline __attribute__((always_inline))

#include "gemm.h"

#ifdef GEMM_F64
typedef double Real;
#define REAL_BYTES 8
#define TYPED(name) name##_f64
#else
typedef float Real;
#define REAL_BYTES 4
#define TYPED(name) name##_f32
#endif

#define LANES (VECTOR_BITS / 8 / REAL_BYTES)
typedef Real Vector __attribute__((vector_size(VECTOR_BITS / 8), aligned(REAL_BYTES), may_alias));

// The register tile is ROWS x VECTORS: 12 sums with 16 registers, 24 with 32.
#if VECTOR_BITS == 512 || defined(__aarch64__)
#define VECTORS 4
#else
#define VECTORS 2
#endif

#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define MAX(x, y) ((x) > (y) ? (x) : (y))

#ifndef P_DEPTH
#define P_DEPTH 384
#endif
#ifndef P_BLOCK
#define P_BLOCK 4
#endif
#ifndef P_BAND
#define P_BAND 8
#endif
#ifndef P_PF
#define P_PF 7
#endif
#ifndef P_LOC
#define P_LOC 2
#endif
enum {
    ROWS = 6,
    PANEL = VECTORS * LANES,
    LINE = 64 / REAL_BYTES,
    L1_REALS = L1_BYTES / REAL_BYTES,
    BLOCK_REALS = L2_BYTES / 8 * P_BLOCK / REAL_BYTES,
    BAND = P_BAND * ROWS, // rows of a that are packed together
    DEPTH = MIN(P_DEPTH, BLOCK_REALS / MAX(PANEL, BAND)),
    FEW = 4, // a side this short makes a product a few matrix-vector products
};

typedef struct {
    Real *at;
    int64_t row, col;
} Matrix;

INLINED Matrix from(Matrix x, int64_t i, int64_t j) {
    return (Matrix){x.at + i * x.row + j * x.col, x.row, x.col};
}

INLINED Matrix transposed(Matrix x) { return (Matrix){x.at, x.col, x.row}; }

INLINED int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

// The step that cuts `size` into the fewest, most even pieces of about `limit` at most.
INLINED int64_t even_step(int64_t size, int64_t limit, int64_t unit) {
    if (size <= limit) return size;
    int64_t pieces = (size + limit - 1) / limit;
    return MIN(round_up((size + pieces - 1) / pieces, unit), limit);
}

// ---- Prefetching ----

// A region that is wanted soon, fetched `pace` cache lines per tile to hide behind arithmetic.
typedef struct {
    const Real *run;
    int64_t runs, stride, length, done, pace;
} Upcoming;

OUTLINED Upcoming upcoming(Matrix x, int64_t rows, int64_t columns, int64_t tiles) {
    if (rows <= 0 || columns <= 0 || (x.row != 1 && x.col != 1)) return (Upcoming){0};
    Upcoming region = x.col == 1 ? (Upcoming){x.at, rows, x.row, columns}
                                 : (Upcoming){x.at, columns, x.col, rows};
    region.pace = MIN(region.runs * (region.length / LINE + 1) / tiles + 1, 32);
    return region;
}

INLINED void fetch_some(Upcoming *region) {
    Upcoming r = *region;
    for (int64_t left = r.pace; left && r.runs; left--) {
        __builtin_prefetch(r.run + r.done, 0, P_LOC);
        r.done += LINE;
        if (r.done > r.length) r.run += r.stride, r.runs--, r.done = 0;
    }
    *region = r;
}

// ---- Packing ----

#if LANES == 2
#define EACH_LANE(f, ...) f(0, __VA_ARGS__), f(1, __VA_ARGS__)
#else
#define FOUR_LANES(i, f, ...) \
    f(i, __VA_ARGS__), f(i + 1, __VA_ARGS__), f(i + 2, __VA_ARGS__), f(i + 3, __VA_ARGS__)
#if LANES == 4
#define EACH_LANE(...) FOUR_LANES(0, __VA_ARGS__)
#elif LANES == 8
#define EACH_LANE(...) FOUR_LANES(0, __VA_ARGS__), FOUR_LANES(4, __VA_ARGS__)
#else
#define EACH_LANE(...) FOUR_LANES(0, __VA_ARGS__), FOUR_LANES(4, __VA_ARGS__), \
                       FOUR_LANES(8, __VA_ARGS__), FOUR_LANES(12, __VA_ARGS__)
#endif
#endif

// Within each `group` lanes, interleaves one half of x with that half of y, `unit` lanes at a time.
#define ZIP_LANE(i, half, unit, group)                                                  \
    ((i) / unit % 2 * LANES + (i) / group * group + half * group / 2 +                  \
     (i) % group / (2 * unit) * unit + (i) % unit)
#define ZIP(x, y, ...) __builtin_shufflevector(x, y, EACH_LANE(ZIP_LANE, __VA_ARGS__))

// Zipping log2(n) times transposes n x n units.
#define TRANSPOSE_UNITS(v, unit, group)                                                 \
    UNROLLED for (int round = 1; round < group / unit; round *= 2) {                    \
        Vector zipped[LANES];                                                           \
        UNROLLED for (int i = 0; i < LANES; i++) {                                      \
            int source = ZIP_LANE(i, 0, unit, group) % LANES;                           \
            Vector x = v[source], y = v[source + group / 2];                            \
            zipped[i] = i / unit % 2 ? ZIP(x, y, 1, unit, group) : ZIP(x, y, 0, unit, group); \
        }                                                                               \
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = zipped[i];                      \
    }

// In two steps because shuffles are cheapest when they stay within 128 bits or move them whole.
INLINED void transpose(Vector v[LANES]) {
    enum { LANES_128 = 16 / REAL_BYTES };
    TRANSPOSE_UNITS(v, 1, LANES_128)
    TRANSPOSE_UNITS(v, LANES_128, LANES)
}

// Panel after panel, each k rows of PANEL columns; the last is padded to whole vectors only.
OUTLINED void pack_panels(int64_t n, int64_t k, Matrix b, Real *packed) {
    int64_t done = b.col == 1 ? n / PANEL * PANEL : 0;
    for (int64_t top = 0; top < k && done; top += 8)
        for (int64_t j = 0; j < done; j += PANEL)
            for (int64_t p = top; p < MIN(top + 8, k); p++)
                UNROLLED for (int v = 0; v < PANEL; v += LANES)
                    *(Vector *)(packed + j * k + p * PANEL + v) = *(Vector *)from(b, p, j + v).at;

    for (int64_t j = done; j < n; j += LANES) {
        int64_t panel = j / PANEL * PANEL, width = MIN(round_up(n - panel, LANES), PANEL);
        int64_t lanes = MIN(n - j, LANES), p = 0;
        Real *out = packed + panel * k + j - panel;
        if (b.row == 1)
            for (; p + LANES <= k; p += LANES) {
                Vector v[LANES];
                UNROLLED for (int i = 0; i < LANES; i++)
                    v[i] = *(Vector *)(b.at + p + (j + MIN(i, lanes - 1)) * b.col);
                transpose(v);
                UNROLLED for (int i = 0; i < LANES; i++) *(Vector *)(out + (p + i) * width) = v[i];
            }
        else if (b.col == 1 && lanes == LANES)
            for (; p < k; p++) *(Vector *)(out + p * width) = *(Vector *)from(b, p, j).at;
        for (int64_t q = p; q < k; q++) *(Vector *)(out + q * width) = (Vector){0};
        for (int64_t i = 0; i < lanes; i++)
            for (int64_t q = p; q < k; q++) out[q * width + i] = *from(b, q, j + i).at;
    }
}

// Two middling strips beat a full one and a sliver, whose few sums cannot hide FMA latency.
INLINED int64_t strip_rows(int64_t left) {
    return left <= ROWS ? left : left <= ROWS + 2 ? 4 : ROWS;
}

// Strip after strip, each column by column, from an `a` whose columns are contiguous.
OUTLINED void pack_strips(int64_t m, int64_t k, Matrix a, Real *packed) {
    for (int64_t left = 0; left < k; left += 8)
        for (int64_t i = 0, rows; i < m; i += rows) {
            rows = strip_rows(m - i);
            for (int64_t p = left; p < MIN(left + 8, k); p++) {
                Real *in = a.at + p * a.col + i, *out = packed + i * k + p * rows;
                if (rows == ROWS) __builtin_memcpy(out, in, ROWS * REAL_BYTES);
                else if (rows == 4) __builtin_memcpy(out, in, 4 * REAL_BYTES);
                else for (int r = 0; r < rows; r++) out[r] = in[r];
            }
        }
}

// ---- The register tile ----

// Panel number i of a block of b starts at `at + i * step`.
typedef struct {
    const Real *at;
    int64_t row, step;
} Panels;

typedef struct {
    int64_t k;
    int accumulate;
    Matrix a, c;
    Upcoming next_a, next_b;
} Strip;

// The way out for sums that do not fill whole vectors of c.
OUTLINED void scatter(int64_t rows, int64_t n, const Real *sums, Real *c, int64_t c_row,
                      int64_t c_col, int accumulate) {
    for (int64_t j = 0; j < n; j++)
        for (int64_t i = 0; i < rows; i++) {
            Real *out = c + i * c_row + j * c_col;
            *out = accumulate ? *out + sums[i * PANEL + j] : sums[i * PANEL + j];
        }
}

// Columns [first, last) of one strip of c, a tile of rows x vectors at a time.
INLINED void sweep(int rows, int vectors, Strip *strip, const Panels *b, int64_t first,
                   int64_t last) {
    const Real *panel = b->at;
    for (int64_t j = first; j < last; j += PANEL, panel += b->step) {
        Matrix a = strip->a, c = from(strip->c, 0, j);
        if (strip->next_a.runs) fetch_some(&strip->next_a);
        if (strip->next_b.runs) fetch_some(&strip->next_b);
        if (P_PF & 1 && strip->k >= 64)
            UNROLLED for (int i = 0; i < rows; i++)
                UNROLLED for (int v = 0; v < vectors * LANES; v += LINE)
                    __builtin_prefetch(c.at + i * c.row + v + LINE - 1, 1);

        Vector sums[ROWS][VECTORS];
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = (Vector){0};
        const Real *b_at = panel;
        int64_t p = strip->k, b_row = b->row;
        do {
            UNROLLED for (int i = 0; i < rows; i++)
                UNROLLED for (int v = 0; v < vectors; v++)
                    sums[i][v] += a.at[i * a.row] * ((const Vector *)b_at)[v];
            a.at += a.col, b_at += b_row;
        } while (--p);

        Real spill[ROWS * PANEL];
        int direct = c.col == 1 && last - j >= vectors * LANES;
        Real *out = direct ? c.at : spill;
        int64_t out_row = direct ? c.row : PANEL;
        if (direct && strip->accumulate)
            UNROLLED for (int i = 0; i < rows; i++)
                UNROLLED for (int v = 0; v < vectors; v++)
                    sums[i][v] += ((Vector *)(out + i * out_row))[v];
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int v = 0; v < vectors; v++)
                ((Vector *)(out + i * out_row))[v] = sums[i][v];
        if (!direct)
            scatter(rows, MIN(last - j, PANEL), spill, c.at, c.row, c.col, strip->accumulate);
    }
}

#if VECTORS == 2
#define EACH_WIDTH(f, rows) f(rows, 1) f(rows, 2)
#else
#define EACH_WIDTH(f, rows) f(rows, 1) f(rows, 2) f(rows, 3) f(rows, 4)
#endif
#define EACH_TILE(f) \
    EACH_WIDTH(f, 1) EACH_WIDTH(f, 2) EACH_WIDTH(f, 3) EACH_WIDTH(f, 4) EACH_WIDTH(f, 5) EACH_WIDTH(f, 6)
#define DEFINE_SWEEP(rows, vectors)                                                            \
    OUTLINED void sweep_##rows##x##vectors(Strip *s, const Panels *b, int64_t j, int64_t end) { \
        sweep(rows, vectors, s, b, j, end);                                                    \
    }
#define LIST_SWEEP(rows, vectors) [rows][vectors] = sweep_##rows##x##vectors,

EACH_TILE(DEFINE_SWEEP)
static void (*const SWEEPS[ROWS + 1][VECTORS + 1])(Strip *, const Panels *, int64_t, int64_t) = {
    EACH_TILE(LIST_SWEEP)};

// ---- Blocking ----

typedef struct {
    int64_t m, n, k;
    Matrix a, b, c;
    int accumulate;
    Real *workspace;
} Product;

typedef enum { PACKED, TO_PACK, IN_PLACE } Source;

OUTLINED void multiply_blocks(const Product *x, Source source) {
    int64_t m = x->m, n = x->n, k = x->k;
    int64_t depth = even_step(k, source == IN_PLACE && k * x->b.row > BLOCK_REALS ? 16 : DEPTH, LINE);
    int64_t width = even_step(n, BLOCK_REALS / depth / PANEL * PANEL, PANEL);
    int pack_a = x->a.row == 1 && depth * x->a.col > L1_REALS && n > PANEL;
    int large = m * k + k * n > BLOCK_REALS;
    Real *packed_b = x->workspace, *packed_a = packed_b + BLOCK_REALS;
    Strip strip;
    strip.next_a.runs = strip.next_b.runs = 0;

    for (int64_t p = 0; p < k; p += depth)
        for (int64_t j = 0; j < n; j += width) {
            int64_t kc = MIN(k - p, depth), nc = MIN(n - j, width);
            int64_t full = nc / PANEL * PANEL, edge_vectors = (nc - full + LANES - 1) / LANES;
            int64_t panels = (nc + PANEL - 1) / PANEL;
            Panels body = {packed_b, PANEL, kc * PANEL};
            Panels edge = {packed_b + full * kc, edge_vectors * LANES};
            if (source == PACKED) {
                body = (Panels){x->b.at + j * k + p * PANEL, PANEL, k * PANEL};
                edge.at = x->b.at + (j + full) * k + p * edge.row;
            } else if (source == IN_PLACE) {
                body = (Panels){from(x->b, p, j).at, x->b.row, PANEL};
                if (nc % LANES == 0) edge = (Panels){body.at + full, body.row};
                else pack_panels(nc - full, kc, from(x->b, p, j + full), packed_b + full * kc);
            } else {
                pack_panels(nc, kc, from(x->b, p, j), packed_b);
                int64_t next_j = j + nc < n ? j + nc : 0, next_p = next_j ? p : p + kc;
                if (P_PF & 2 && large)
                strip.next_b = upcoming(from(x->b, next_p, next_j), MIN(k - next_p, depth),
                                        MIN(n - next_j, width), panels * (m / ROWS + 1));
            }

            strip.k = kc, strip.accumulate = x->accumulate || p;
            for (int64_t top = 0, band; top < m; top += band) {
                band = m - top <= BAND + 2 ? m - top : BAND;
                if (pack_a) pack_strips(band, kc, from(x->a, top, p), packed_a);
                if (P_PF & 4 && large && x->a.row == 1)
                    strip.next_a = upcoming(from(x->a, top + band, p), MIN(m - top - band, BAND), kc, panels * (BAND / ROWS));
                for (int64_t i = 0, rows; i < band; i += rows) {
                    rows = strip_rows(band - i);
                    strip.a = pack_a ? (Matrix){packed_a + i * kc, 1, rows} : from(x->a, top + i, p);
                    strip.c = from(x->c, top + i, j);
                    if (P_PF & 4 && large && x->a.row != 1)
                        strip.next_a = upcoming(from(x->a, top + i + rows, p), MIN(m - top - i - rows, ROWS), kc, panels);
                    if (full) SWEEPS[rows][VECTORS](&strip, &body, 0, full);
                    if (edge_vectors) SWEEPS[rows][edge_vectors](&strip, &edge, full, nc);
                }
            }
        }
}

// For a few columns of b and contiguous rows of a: vectors run along k, so no lane is idle.
OUTLINED void multiply_by_dots(const Product *x) {
    for (int64_t p = 0; p < x->k; p += BLOCK_REALS / FEW) {
        int64_t kc = MIN(x->k - p, BLOCK_REALS / FEW);
        Matrix a = from(x->a, 0, p), b = from(x->b, p, 0);
        if (b.row != 1) {
            for (int64_t j = 0; j < x->n; j++)
                for (int64_t q = 0; q < kc; q++) x->workspace[j * kc + q] = *from(b, q, j).at;
            b = (Matrix){x->workspace, 1, kc};
        }
        for (int64_t top = 0; top < x->m; top += LANES)
            for (int64_t j = 0; j < x->n; j++) {
                int64_t rows = MIN(x->m - top, LANES), q = 0;
                const Real *row[LANES], *column = from(b, 0, j).at;
                Vector sums[LANES];
                UNROLLED for (int i = 0; i < LANES; i++)
                    row[i] = from(a, top + MIN(i, rows - 1), 0).at, sums[i] = (Vector){0};
                for (; q + LANES <= kc; q += LANES)
                    UNROLLED for (int i = 0; i < LANES; i++)
                        sums[i] += *(Vector *)(row[i] + q) * *(Vector *)(column + q);
                transpose(sums);
                UNROLLED for (int i = 1; i < LANES; i++) sums[0] += sums[i];
                Real dots[LANES];
                *(Vector *)dots = sums[0];
                for (; q < kc; q++)
                    for (int64_t i = 0; i < rows; i++) dots[i] += a.at[(top + i) * a.row + q] * column[q];
                scatter(1, rows, dots, from(x->c, top, j).at, 0, x->c.row, x->accumulate || p);
            }
    }
}

static void multiply(Product x, Source source) {
    if (x.m <= 0 || x.n <= 0) return;
    if (x.k <= 0) {
        for (int64_t i = 0; i < x.m && !x.accumulate; i++)
            __builtin_memset(from(x.c, i, 0).at, 0, x.n * REAL_BYTES);
        return;
    }
    if (source == PACKED) return multiply_blocks(&x, PACKED);

    Product flipped = {x.n, x.m, x.k, transposed(x.b), transposed(x.a), transposed(x.c),
                       x.accumulate, x.workspace};
    if (x.n <= FEW && x.a.col == 1 && x.k >= 2 * LANES * x.n) return multiply_by_dots(&x);
    if (x.m <= FEW && x.b.row == 1 && x.k >= 2 * LANES * x.m) return multiply_by_dots(&flipped);
    if (x.n <= FEW && x.a.row == 1 && x.m > x.n) x = flipped;
    int in_place = x.b.col == 1 && (x.m <= 2 * ROWS || x.k * x.b.row <= L1_REALS);
    multiply_blocks(&x, in_place ? IN_PLACE : TO_PACK);
}

void TYPED(gemm)(int64_t m, int64_t n, int64_t k, const Real *a, int64_t a_row, int64_t a_col,
                 const Real *b, int64_t b_row, int64_t b_col, Real *c, int64_t c_row,
                 int accumulate, void *workspace) {
    multiply((Product){m, n, k, {(Real *)a, a_row, a_col}, {(Real *)b, b_row, b_col},
                       {c, c_row, 1}, accumulate, workspace}, TO_PACK);
}

void TYPED(pack)(int64_t n, int64_t k, const Real *b, int64_t b_row, int64_t b_col, Real *packed,
                 int64_t first, int64_t last) {
    Matrix columns = from((Matrix){(Real *)b, b_row, b_col}, 0, first);
    pack_panels(MIN(last, n) - first, k, columns, packed + first * k);
}

void TYPED(gemm_packed)(int64_t m, int64_t n, int64_t k, const Real *a, int64_t a_row,
                        int64_t a_col, const Real *packed, Real *c, int64_t c_row, int accumulate,
                        void *workspace) {
    // A lone panel is an ordinary matrix, which opens the narrow paths to it.
    multiply((Product){m, n, k, {(Real *)a, a_row, a_col}, {(Real *)packed, round_up(n, LANES), 1},
                       {c, c_row, 1}, accumulate, workspace}, n <= FEW && n <= PANEL ? TO_PACK : PACKED);
}
