// Single-threaded matrix products. Sizes and strides count elements; any are allowed, even 0.
//
// gemm_strided_T c[i*c_row + j] (+)= sum over p of a[i*a_row + p*a_col] * b[p*b_row + j*b_col]
// gemm_pack_T    packs columns [first, last) of the k x n matrix b; first is a multiple of 64,
//                last is one too or is n; `packed` holds k * roundup(n, 64) elements
// gemm_packed_T  the first, with all of b packed beforehand
// gemm_walked_T  and gemm_walked_packed_T: those two, with a[offset(rows, i) + offset(depth, p)]
//
// `workspace` is 2 * L2_BYTES bytes private to the thread. It and `packed` are 64-byte aligned.
#pragma once

#include <stdint.h>

// offset(walk, i) writes first + i in a mixed radix, fastest digit first, and sums digit * stride.
typedef struct {
    int64_t extent, stride;
} Digit;

typedef struct {
    int64_t first, count;
    const Digit *digits;
} Walk;

// What a tuner may ask for in place of the defaults. One that does not apply is ignored.
enum {
    GEMM_DEEP = 1, // blocks of b
    GEMM_SHALLOW = 2,
    GEMM_SHALLOWEST = 4,
    GEMM_SMALL = 8,
    GEMM_LARGE = 16,
    GEMM_PACK_A = 32,
    GEMM_LEAVE_A = 64,
    GEMM_PACK_B = 128,
    GEMM_LEAVE_B = 256,
    GEMM_FETCH = 512, // the next block, ahead
    GEMM_DO_NOT_FETCH = 1024,
};

#define DECLARE_GEMM(suffix, T)                                                                 \
    void gemm_strided_##suffix(int64_t m, int64_t n, int64_t k, const T *a, int64_t a_row,      \
                               int64_t a_col, const T *b, int64_t b_row, int64_t b_col, T *c,   \
                               int64_t c_row, int accumulate, void *workspace, int tactics);    \
    void gemm_pack_##suffix(int64_t n, int64_t k, const T *b, int64_t b_row, int64_t b_col,     \
                            T *packed, int64_t first, int64_t last);                            \
    void gemm_packed_##suffix(int64_t m, int64_t n, int64_t k, const T *a, int64_t a_row,       \
                              int64_t a_col, const T *packed, T *c, int64_t c_row,              \
                              int accumulate, void *workspace, int tactics);                    \
    void gemm_walked_##suffix(int64_t m, int64_t n, int64_t k, const T *a, Walk rows,           \
                              Walk depth, const T *b, int64_t b_row, int64_t b_col, T *c,       \
                              int64_t c_row, int accumulate, void *workspace, int tactics);     \
    void gemm_walked_packed_##suffix(int64_t m, int64_t n, int64_t k, const T *a, Walk rows,    \
                                     Walk depth, const T *packed, T *c, int64_t c_row,          \
                                     int accumulate, void *workspace, int tactics);

DECLARE_GEMM(f32, float)
DECLARE_GEMM(f64, double)

#undef DECLARE_GEMM

// For the routines that are not tuned.
#define gemm_f32(...) gemm_strided_f32(__VA_ARGS__, 0)
