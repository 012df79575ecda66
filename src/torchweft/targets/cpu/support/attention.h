// Single-threaded attention for one head: dropout(softmax(q k^T * scale + bias)) v.
//
// Sizes and strides count elements. `workspace` is 3 * L2_BYTES bytes private to the thread and
// 64-byte aligned. `statistics` carries two floats per query from forward to backward.
//
// Keys that the bias hides at either end of a row may go unread, and so may a query that is not
// needed or, in backward, whose gradient is zero.
#pragma once

#include <stdint.h>

// Element (i, j) is data[i*row + j*column].
typedef struct {
    float *data;
    int64_t row, column;
} AttentionMatrix;

typedef struct {
    int64_t queries, keys, depth, value_depth; // all at least 1
    AttentionMatrix q, k, v;                   // any strides
    AttentionMatrix bias;                      // data may be NULL; column is 1 or 0
    float scale, drop;                         // drop is a probability below 1
    int is_causal;                             // query i sees keys j <= i
    int is_safe;                               // a row of -inf scores gives zeros, not NaN
    int64_t key, counter; // (i, j) is kept iff uniform_f32(key, counter + i*keys + j) >= drop
    int bias_replaces;    // a bias other than 0 replaces its score, and stops its gradient
    AttentionMatrix needed; // data may be NULL; forward gives zeros for query i if (i, 0) is 0
} Attention;

// Computes queries [first, last). `out` and `statistics` point at query 0, and out.column is 1.
void attention_forward(const Attention *a, int64_t first, int64_t last, AttentionMatrix out,
                       float *statistics, void *workspace);

// Likewise for the three gradients, which have column 1. Those queries' rows of grad_q are
// overwritten, and so is all of grad_k and grad_v unless `accumulate` asks to add to them.
void attention_backward(const Attention *a, int64_t first, int64_t last, AttentionMatrix out,
                        AttentionMatrix grad_out, const float *statistics, AttentionMatrix grad_q,
                        AttentionMatrix grad_k, AttentionMatrix grad_v, int accumulate,
                        void *workspace);
