// What the parts of gemm.c share: the element type, the sizes of tiles and blocks, and matrices.
#pragma once

// Multiply-adds fuse in these files whatever the command line says.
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
#define MAX(x, y) ((x) > (y) ? (x) : (y))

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

typedef struct {
    int64_t m, n, k;
    Matrix a, b, c;
    int accumulate, tactics;
    Real *workspace; // a block of b, then a band of a
    const Walk *walks; // of a's rows and of its columns, if it has them; its strides are then 0
} Product;
