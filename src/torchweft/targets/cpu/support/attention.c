// Attention, one tile of scores at a time, so that memory does not grow with the problem.
//
// A weight is exp(score - peak), where the peak is the greatest score of the row. Forward knows
// only the peak so far, and shrinks what it has summed whenever that rises. Backward recomputes the
// weights from the final peak.
#include "attention.h"

#include "attention_bands.h"
#include "gemm.h"
#include "maths.h"
#include "memory.h"
#include "random.h"

enum {
    ROOM = L2_BYTES / sizeof(f32), // for tiles, after twice as much for gemm
    FORWARD_KEYS = 256,
    BACKWARD_KEYS = 128,
};
_Static_assert(QUERIES * (FORWARD_KEYS + LINE) <= ROOM, "forward needs one tile");
_Static_assert(QUERIES * (BACKWARD_KEYS + LINE) * 2 <= ROOM, "backward needs two tiles");

// Of one query. Their logsumexp would round the total away beside a peak like -1e9.
typedef struct {
    f32 peak;
    union {
        f32 total, reciprocal; // of the weights: forward inverts the total once it is complete
    };
} Statistics;

INLINE Matrix transposed(Matrix x) { return (Matrix){x.data, x.column, x.row}; }

INLINE void multiply(i64 m, i64 n, i64 k, Matrix a, Matrix b, Matrix c, int accumulate,
                     void *workspace) {
    gemm_f32(m, n, k, a.data, a.row, a.column, b.data, b.row, b.column, c.data, c.row, accumulate,
             workspace);
}

INLINE void scale_row(f32 *row, i64 count, f32 factor) {
    i64 j = 0;
    for (; j + LANES <= count; j += LANES) store_f32(row + j, load_f32(row + j) * factor);
    for (; j < count; j++) row[j] *= factor;
}

INLINE f32 dot_rows(Matrix x, Matrix y, i64 count) {
    f32v sums = {0};
    i64 j = 0;
    if (x.column == 1 && y.column == 1)
        for (; j + LANES <= count; j += LANES)
            sums = fma_f32(load_f32(x.data + j), load_f32(y.data + j), sums);
    f32 sum = fold_add_f32(sums)[0];
    for (; j < count; j++) sum += *at(x, 0, j) * *at(y, 0, j);
    return sum;
}

INLINE int is_zero_row(Matrix x, i64 count) {
    b8v is_set = {0};
    i64 j = 0;
    for (; x.column == 1 && j + LANES <= count; j += LANES)
        is_set |= ne_f32(load_f32(x.data + j), splat_f32(0));
    for (; j < count; j++)
        if (*at(x, 0, j) != 0) return 0;
    return !any_b8(is_set);
}

INLINE void clear_row(Matrix x, i64 i, i64 count) {
    __builtin_memset(at(x, i, 0), 0, count * sizeof(f32));
}

// Rows are an odd number of cache lines apart, so that a column spreads over every cache set.
INLINE Matrix tile_at(f32 *memory, i64 keys) {
    return (Matrix){memory, (keys + LINE - 1) / LINE * LINE | LINE, 1};
}

// The first slab overwrites its queries' sums and later ones add, so the others start from zero.
INLINE int starts_from_zero(const Band *band, i64 i) {
    Keys keys = keys_of(band, i, band->span);
    return is_empty(keys) || keys.left > band->span.left;
}

// ---- Rows of a tile, which are padded to whole vectors ----

INLINE f32v scores_of(const Attention *a, f32v products, f32v bias) {
    f32v scores = fma_f32(products, splat_f32(a->scale), bias);
    return a->bias_replaces ? select_f32(ne_f32(bias, splat_f32(0)), bias, scores) : scores;
}

// Turns query i's products into scores, -inf for unseen keys. Returns each lane's greatest number.
INLINE f32v score_row(const Attention *a, i64 i, Keys keys, f32 *row) {
    i64 seen = seen_end(a, i, keys.right) - keys.left, computed = keys.right - keys.left, j = 0;
    const f32 *bias = a->bias.data ? at(a->bias, i, keys.left) : 0;
    int varies = bias && a->bias.column;
    f32v shared = splat_f32(bias ? *bias : 0);
    f32v unseen = splat_f32(-__builtin_inff()), peaks = unseen;
    for (; j + LANES <= seen; j += LANES) {
        f32v scores = scores_of(a, load_f32(row + j), varies ? load_f32(bias + j) : shared);
        store_f32(row + j, scores);
        peaks = greater_f32(scores, peaks);
    }
    if (j < seen) {
        f32v added = varies ? load_part_f32(bias + j, 0, seen - j) : shared;
        f32v scores = scores_of(a, load_f32(row + j), added);
        scores = select_f32(lanes_between(0, seen - j), scores, unseen);
        store_f32(row + j, scores);
        peaks = greater_f32(scores, peaks);
        j += LANES;
    }
    for (; j < computed; j += LANES) store_f32(row + j, unseen);
    return peaks;
}

// exp(scores - peak), in fewer dependent steps than exp_f32, whose latency would set the pace.
INLINE f32v weigh(f32v scores, f32 peak) {
    f32v excess = scores - peak, rounded = scale_add(excess, LOG2_E, splat_f32(ROUNDER));
    f32v r = scale_add(excess, LOG2_E, ROUNDER - rounded), square = r * r;
    // A minimax fit of 2^r for |r| <= 1/2, with a relative error of 1e-7.
    f32v high = fma_f32(POLYNOMIAL_1(r, 0.009671518f, 0.0013264735f), square,
                        POLYNOMIAL_1(r, 0.24022242f, 0.05550734f));
    f32v fraction = fma_f32(high, square, POLYNOMIAL_1(r, 1, 0.693147f));
    f32v weights = fraction * power_of_two((i32v)rounded - (i32v)splat_f32(ROUNDER));
    // Negligible weights become zero, because denormals would slow the products down.
    return zero_where(lt_f32(excess, splat_f32(-64)), weights);
}

INLINE b8v dropped(const Attention *a, i64 i, i64 j) {
    return lt_f32(uniform_f32(a->key, a->counter + i * a->keys + j), splat_f32(a->drop));
}

// ---- Forward ----

// With a finite peak, -inf scores weigh zero even before any other has come.
static const Statistics OF_NO_KEYS = {-__FLT_MAX__, {0}};

// Turns a tile of products into weights, and brings `out` and the statistics to the new peaks.
OUT_OF_LINE void weigh_tile(Attention a, const Band *band, Span span, Matrix tile, Matrix out,
                            Statistics *statistics) {
    // A loop of its own, so that no exponential waits for a fold.
    for (i64 i = span.top; i < span.bottom; i++) {
        Keys keys = keys_of(band, i, span);
        if (is_empty(keys)) continue;
        f32 *row = at(tile, i - span.top, keys.left - span.left);
        f32 peak = fold_max_f32(score_row(&a, i, keys, row))[0];
        if (span.left == band->span.left) {
            statistics[i].peak = MAX(peak, OF_NO_KEYS.peak);
        } else if (peak > statistics[i].peak) {
            f32 shrink = weigh(splat_f32(statistics[i].peak), peak)[0];
            statistics[i] = (Statistics){peak, {statistics[i].total * shrink}};
            scale_row(at(out, i, 0), a.value_depth, shrink);
        }
    }
    for (i64 i = span.top; i < span.bottom; i++) {
        Keys keys = keys_of(band, i, span);
        if (is_empty(keys)) continue;
        f32 *row = at(tile, i - span.top, keys.left - span.left), peak = statistics[i].peak;
        i64 computed = keys.right - keys.left;
        f32v totals = {0};
        for (i64 j = 0; j < computed; j += LANES) {
            f32v weights = weigh(load_f32(row + j), peak);
            totals += weights;
            store_f32(row + j, weights);
        }
        statistics[i].total += fold_add_f32(totals)[0];
        if (a.drop > 0)
            for (i64 j = 0; j < computed; j += LANES)
                store_f32(row + j, zero_where(dropped(&a, i, keys.left + j), load_f32(row + j)));
    }
}

INLINE void forward_tile(const Attention *a, const Band *band, Span span, Matrix out,
                         Statistics *statistics, f32 *workspace) {
    Matrix tile = tile_at(workspace + 2 * ROOM, span.right - span.left);
    EACH_PART(slab, next_slab, band, span, FORWARD_KEYS)
        multiply(slab.bottom - slab.top, slab.right - slab.left, a->depth,
                 rows_from(a->q, slab.top), transposed(rows_from(a->k, slab.left)),
                 from(tile, slab.top - span.top, slab.left - span.left), 0, workspace);
    weigh_tile(*a, band, span, tile, out, statistics);
    EACH_PART(slab, next_slab, band, span, FORWARD_KEYS)
        multiply(slab.bottom - slab.top, a->value_depth, slab.right - slab.left,
                 from(tile, slab.top - span.top, slab.left - span.left),
                 rows_from(a->v, slab.left), rows_from(out, slab.top),
                 slab.left > band->span.left, workspace);
}

void attention_forward(const Attention *a, i64 first, i64 last, Matrix out, f32 *floats,
                       void *workspace) {
    Statistics *statistics = (Statistics *)floats;
    f32 boost = 1 / (1 - a->drop), if_empty = a->is_safe ? 0 : __builtin_nanf("");
    for (i64 top = first; top < last; top += QUERIES) {
        i64 bottom = MIN(top + QUERIES, last);
        u8 counts[QUERIES];
        for (i64 i = top; i < bottom; i++)
            counts[i - top] = !a->needed.data || *at(a->needed, i, 0) != 0;
        Band band;
        find_band(a, top, bottom, counts, &band);
        for (i64 i = top; i < bottom; i++) {
            statistics[i] = OF_NO_KEYS;
            if (starts_from_zero(&band, i)) clear_row(out, i, a->value_depth);
        }
        EACH_PART(span, next_tile, &band, band.span, FORWARD_KEYS)
            forward_tile(a, &band, span, out, statistics, workspace);
        for (i64 i = top; i < bottom; i++) {
            if (counts[i - top]) {
                statistics[i].reciprocal = statistics[i].total ? 1 / statistics[i].total : if_empty;
                scale_row(at(out, i, 0), a->value_depth, statistics[i].reciprocal * boost);
            } else {
                statistics[i] = (Statistics){0};
                if (!is_empty(keys_of(&band, i, band.span))) clear_row(out, i, a->value_depth);
            }
        }
    }
}

// ---- Backward ----

INLINE void stop_replaced(const Attention *a, i64 i, Span slab, f32 *grad_row) {
    for (i64 j = slab.left; j < slab.right; j += LANES) {
        const f32 *place = at(a->bias, i, j);
        int count = MIN(slab.right - j, LANES);
        f32v bias = a->bias.column ? load_part_f32(place, 0, count) : splat_f32(*place);
        f32 *grads = grad_row + (j - slab.left);
        store_f32(grads, zero_where(ne_f32(bias, splat_f32(0)), load_f32(grads)));
    }
}

// Turns `tile` from products into the probabilities that multiplied v, and `grads` from the
// gradient of those into that of the products. `means` starts at the slab's top.
OUT_OF_LINE void differentiate_tile(Attention a, Span slab, Matrix tile, Matrix grads,
                                    const Statistics *statistics, const f32 *means) {
    f32 boost = 1 / (1 - a.drop);
    for (i64 i = slab.top; i < slab.bottom; i++)
        score_row(&a, i, (Keys){slab.left, slab.right}, at(tile, i - slab.top, 0));
    for (i64 i = slab.top; i < slab.bottom; i++) {
        f32 *row = at(tile, i - slab.top, 0), *grad_row = at(grads, i - slab.top, 0);
        f32 peak = statistics[i].peak, reciprocal = statistics[i].reciprocal;
        f32 mean = means[i - slab.top];
        for (i64 j = 0; j < slab.right - slab.left; j += LANES) {
            f32v probabilities = weigh(load_f32(row + j), peak) * reciprocal;
            f32v kept = probabilities, grad = load_f32(grad_row + j);
            if (a.drop > 0) {
                f32v factors = zero_where(dropped(&a, i, slab.left + j), splat_f32(boost));
                kept *= factors, grad *= factors;
            }
            store_f32(row + j, kept);
            store_f32(grad_row + j, probabilities * ((grad - mean) * a.scale));
        }
        if (a.bias_replaces) stop_replaced(&a, i, slab, grad_row);
    }
}

void attention_backward(const Attention *a, i64 first, i64 last, Matrix out, Matrix grad_out,
                        const f32 *statistics, Matrix grad_q, Matrix grad_k, Matrix grad_v,
                        int accumulate, void *workspace) {
    for (i64 j = 0; j < a->keys && !accumulate; j++) {
        clear_row(grad_k, j, a->depth);
        clear_row(grad_v, j, a->value_depth);
    }
    for (i64 top = first; top < last; top += QUERIES) {
        i64 bottom = MIN(top + QUERIES, last);
        // Softmax subtracts from each gradient its mean over the row, weighted by probability.
        f32 means[QUERIES];
        u8 counts[QUERIES];
        for (i64 i = top; i < bottom; i++) {
            Matrix upstream = rows_from(grad_out, i);
            means[i - top] = dot_rows(rows_from(out, i), upstream, a->value_depth);
            counts[i - top] = means[i - top] != 0 || !is_zero_row(upstream, a->value_depth);
        }
        Band band;
        find_band(a, top, bottom, counts, &band);
        for (i64 i = top; i < bottom; i++)
            if (starts_from_zero(&band, i)) clear_row(grad_q, i, a->depth);

        EACH_PART(slab, next_slab, &band, band.span, BACKWARD_KEYS) {
            i64 queries = slab.bottom - slab.top, keys = slab.right - slab.left;
            Matrix q = rows_from(a->q, slab.top), upstream = rows_from(grad_out, slab.top);
            Matrix k = rows_from(a->k, slab.left), v = rows_from(a->v, slab.left);
            Matrix tile = tile_at((f32 *)workspace + 2 * ROOM, keys);
            Matrix grads = rows_from(tile, queries);
            multiply(queries, keys, a->depth, q, transposed(k), tile, 0, workspace);
            multiply(queries, keys, a->value_depth, upstream, transposed(v), grads, 0, workspace);
            differentiate_tile(*a, slab, tile, grads, (const Statistics *)statistics,
                               means + (slab.top - top));
            multiply(keys, a->value_depth, queries, transposed(tile), upstream,
                     rows_from(grad_v, slab.left), 1, workspace);
            multiply(keys, a->depth, queries, transposed(grads), q, rows_from(grad_k, slab.left), 1,
                     workspace);
            multiply(queries, a->depth, keys, grads, k, rows_from(grad_q, slab.top),
                     slab.left > band.span.left, workspace);
        }
    }
}
