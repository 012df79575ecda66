// Matrix products for one element type: float, or double under -DGEMM_F64.
//
// b is cut into blocks that stay in L2, and each block into panels one register tile wide.
// A strip of a few rows of a stays in L1 while it sweeps across the panels of a block.

// Multiply-adds fuse in this file whatever the command line says.
#ifdef __clang__
#pragma STDC FP_CONTRACT ON
#define UNROLLED _Pragma("clang loop unroll(full)")
#define OUTLINED static __attribute__((noinline, min_vector_width(VECTOR_BITS)))
#define SHUFFLE __builtin_shufflevector
#else
#pragma GCC optimize("fp-contract=fast")
#pragma GCC optimize("no-schedule-insns") // on Arm it hoists loads until the sums spill
// The loop of a register tile loses a twentieth if it straddles one more cache line than it must.
#pragma GCC optimize("align-loops=64", "align-jumps=64")
#define UNROLLED _Pragma("GCC unroll 16")
#define OUTLINED static __attribute__((noinline, noclone))
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, (Indices){__VA_ARGS__})
#endif
#define INLINED static inline __attribute__((always_inline))

#include "gemm.h"

#ifdef GEMM_F64
typedef double Real;
typedef int64_t Index;
#define REAL_BYTES 8
#define TYPED(name) name##_f64
#else
typedef float Real;
typedef int32_t Index;
#define REAL_BYTES 4
#define TYPED(name) name##_f32
#endif

// Each half takes a second to compile and few programs need both, so either can be left out.
#ifndef GEMM_STRIDED
#define GEMM_STRIDED 1
#endif
#ifndef GEMM_WALKED
#define GEMM_WALKED 1
#endif

#define LANES (VECTOR_BITS / 8 / REAL_BYTES)
typedef Real Vector __attribute__((vector_size(VECTOR_BITS / 8), aligned(REAL_BYTES), may_alias));
typedef Index Indices __attribute__((vector_size(VECTOR_BITS / 8)));

// The register tile is ROWS x VECTORS: 12 sums with 16 registers, 24 with 32.
#if VECTOR_BITS == 512 || defined(__aarch64__)
#define VECTORS 4
#else
#define VECTORS 2
#endif

#define MIN(x, y) ((x) < (y) ? (x) : (y))

enum {
    ROWS = 6,
    PANEL = VECTORS * LANES,
    PADDED_ROWS = 8, // a packed strip's height, so that each column is one aligned copy
    BAND = 8 * ROWS, // rows of a that are packed together: a few whole cache lines
    FEW = 4,         // a side this short makes a product a few matrix-vector products
    LINE = 64 / REAL_BYTES,
    L1_REALS = L1_BYTES / REAL_BYTES,
    L2_REALS = L2_BYTES / REAL_BYTES,
    BLOCK_REALS = L2_REALS / 8 * 3, // the rest of L2 is for the a and c that pass through
    DEPTH = MIN(L1_REALS / 16, BLOCK_REALS / 64),
};

typedef struct {
    Real *at;
    int64_t row, col;
} Matrix;

INLINED Matrix from(Matrix x, int64_t i, int64_t j) {
    return (Matrix){x.at + i * x.row + j * x.col, x.row, x.col};
}

INLINED Matrix transposed(Matrix x) { return (Matrix){x.at, x.col, x.row}; }

INLINED Vector *vectors_at(const Real *at) { return (Vector *)at; }

INLINED int64_t divide_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }

INLINED int64_t round_up(int64_t size, int64_t unit) { return divide_up(size, unit) * unit; }

// The step that cuts `size` evenly into the fewest pieces of at most `limit`.
INLINED int64_t even_step(int64_t size, int64_t limit, int64_t unit) {
    if (size <= limit) return size;
    return MIN(round_up(divide_up(size, divide_up(size, limit)), unit), limit);
}

// The last strips share the remainder: a sliver has too few sums to hide the latency of an FMA.
INLINED int64_t strip_rows(int64_t left) {
    if (left % ROWS == 0 || left > (ROWS - 1) * (ROWS - 1)) return ROWS;
    return divide_up(left, divide_up(left, ROWS));
}

// ---- Transposing in registers ----

#define LANES_2(i, f, ...) f((i), __VA_ARGS__), f((i + 1), __VA_ARGS__)
#define LANES_4(i, ...) LANES_2(i, __VA_ARGS__), LANES_2(i + 2, __VA_ARGS__)
#define LANES_8(i, ...) LANES_4(i, __VA_ARGS__), LANES_4(i + 4, __VA_ARGS__)
#define LANES_16(i, ...) LANES_8(i, __VA_ARGS__), LANES_8(i + 8, __VA_ARGS__)
#if LANES == 2
#define EACH_LANE LANES_2
#elif LANES == 4
#define EACH_LANE LANES_4
#elif LANES == 8
#define EACH_LANE LANES_8
#else
#define EACH_LANE LANES_16
#endif

// Within each `group` lanes, interleaves a half of x with that half of y, `unit` lanes at a time.
#define ZIP(x, y, half, unit, group) SHUFFLE(x, y, EACH_LANE(0, ZIP_LANE, half, unit, group))
#define ZIP_LANE(i, half, unit, group)                             \
    (i / unit % 2 * LANES + i / group * group + half * group / 2 + \
     i % group / (2 * unit) * unit + i % unit)

// Zipping log2(n) times transposes n x n units.
#define TRANSPOSE_UNITS(v, unit, group)                                                       \
    UNROLLED for (int round = 1; round < group / unit; round *= 2) {                          \
        Vector zipped[LANES];                                                                 \
        UNROLLED for (int i = 0; i < LANES; i++) {                                            \
            int source = ZIP_LANE(i, 0, unit, group) % LANES;                                 \
            Vector x = v[source], y = v[source + group / 2];                                  \
            zipped[i] = i / unit % 2 ? ZIP(x, y, 1, unit, group) : ZIP(x, y, 0, unit, group); \
        }                                                                                     \
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = zipped[i];                            \
    }

// In two steps because shuffles are cheapest when they stay within 128 bits or move them whole.
INLINED void transpose(Vector v[LANES]) {
    enum { NARROW = 16 / REAL_BYTES };
    TRANSPOSE_UNITS(v, 1, NARROW)
    TRANSPOSE_UNITS(v, NARROW, LANES)
}

// ---- Packing ----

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

// ---- Fetching ahead ----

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

// ---- The register tile ----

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

// ---- Blocking ----

typedef struct {
    int64_t m, n, k;
    Matrix a, b, c;
    int accumulate;
    Real *workspace; // a block of b, then a band of a
    const Walk *walks; // of a's rows and of its columns, if it has them; its strides are then 0
} Product;

typedef enum { PACKED, TO_PACK, IN_PLACE } Source;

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

// Adds what the k x n block of b at row p and column j contributes to c.
INLINED void multiply_block(const Product *x, int64_t p, int64_t j, int64_t n, int64_t k,
                            Source source, int pack_a, Ahead next_block) {
    Real *packed_b = x->workspace, *packed_a = packed_b + BLOCK_REALS;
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

OUTLINED void multiply_blocks(const Product *x, Source source) {
    // Operands are read in place while the memory they span is too little to thrash a cache.
    // The more often one is read, the sooner a copy pays.
    int64_t a_span = MIN(x->k, DEPTH) * x->a.col, b_span = x->k * x->b.row;
    int pack_a = x->a.row == 1 && x->m >= PADDED_ROWS &&
                 a_span > (x->n > 4 * PANEL ? L1_REALS : L2_REALS / 2);
    // Each block repacks a, so make blocks shallower and wider: as wide as b, if depth allows.
    int64_t depth = pack_a ? DEPTH / 2 : DEPTH;
    int64_t at_full_width = BLOCK_REALS / round_up(x->n, PANEL) / STREAMS * STREAMS;
    if (pack_a && at_full_width >= DEPTH / 4) depth = MIN(depth, at_full_width);
    if (source == TO_PACK && x->b.col == 1) {
        if (b_span <= (x->m > 12 * ROWS ? L1_REALS : BLOCK_REALS)) source = IN_PLACE;
        // With little reuse, stream a large b a few rows at a time.
        else if (x->m <= 2 * ROWS) source = IN_PLACE, depth = MIN(STREAMS * MIN(x->m, 4), depth);
    }
    // A strip of walked columns takes a cache line for each step, and the next strip wants them.
    if (x->walks && x->walks[1].digits->stride != 1) depth = DEPTH / 4;
    depth = even_step(x->k, depth, STREAMS);
    int64_t width = even_step(x->n, BLOCK_REALS / depth / PANEL * PANEL, PANEL);
    int is_far = source == TO_PACK && x->k * x->n > BLOCK_REALS && !x->walks &&
                 (x->b.col == 1 || x->b.row == 1);
    for (int64_t p = 0; p < x->k; p += depth)
        for (int64_t j = 0; j < x->n; j += width) {
            int64_t n = MIN(x->n - j, width), k = MIN(x->k - p, depth);
            Ahead next_block = is_far ? block_after(x, p, j, n, k) : (Ahead){0};
            multiply_block(x, p, j, n, k, source, pack_a, next_block);
        }
}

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

OUTLINED void multiply(const Product *x, Source source) {
    if (x->m == 0 || x->n == 0) return;
    Product flipped = {x->n, x->m, x->k, transposed(x->b), transposed(x->a), transposed(x->c),
                       x->accumulate, x->workspace};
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
void TYPED(gemm)(int64_t m, int64_t n, int64_t k, const Real *a, int64_t a_row, int64_t a_col,
                 const Real *b, int64_t b_row, int64_t b_col, Real *c, int64_t c_row,
                 int accumulate, void *workspace) {
    Product x = {m, n, k, {(Real *)a, a_row, a_col}, {(Real *)b, b_row, b_col}, {c, c_row, 1},
                 accumulate, workspace};
    multiply(&x, TO_PACK);
}

void TYPED(gemm_pack)(int64_t n, int64_t k, const Real *b, int64_t b_row, int64_t b_col,
                      Real *packed, int64_t first, int64_t last) {
    Matrix columns = from((Matrix){(Real *)b, b_row, b_col}, 0, first);
    pack_panels(MIN(last, n) - first, k, columns, packed + first * k);
}

void TYPED(gemm_packed)(int64_t m, int64_t n, int64_t k, const Real *a, int64_t a_row,
                        int64_t a_col, const Real *packed, Real *c, int64_t c_row, int accumulate,
                        void *workspace) {
    Product x = {m, n, k, {(Real *)a, a_row, a_col}, {(Real *)packed, round_up(n, LANES), 1},
                 {c, c_row, 1}, accumulate, workspace};
    // A lone panel is also an ordinary matrix, which opens the narrow paths to it.
    multiply(&x, n <= FEW ? TO_PACK : PACKED);
}
#endif

#if GEMM_WALKED
void TYPED(gemm_walked)(int64_t m, int64_t n, int64_t k, const Real *a, Walk rows, Walk depth,
                        const Real *b, int64_t b_row, int64_t b_col, Real *c, int64_t c_row,
                        int accumulate, void *workspace) {
    Product x = {m, n, k, {(Real *)a}, {(Real *)b, b_row, b_col}, {c, c_row, 1},
                 accumulate, workspace, (Walk[]){rows, depth}};
    multiply(&x, TO_PACK);
}

void TYPED(gemm_walked_packed)(int64_t m, int64_t n, int64_t k, const Real *a, Walk rows,
                               Walk depth, const Real *packed, Real *c, int64_t c_row,
                               int accumulate, void *workspace) {
    Product x = {m, n, k, {(Real *)a}, {(Real *)packed, round_up(n, LANES), 1}, {c, c_row, 1},
                 accumulate, workspace, (Walk[]){rows, depth}};
    multiply(&x, PACKED);
}
#endif
