// Which of attention's scores to compute. Queries go in bands, and each band reads the edges of its
// mask when it runs, so padding, causality and windows need no code of their own.
#pragma once

#include "attention.h"
#include "memory.h"

#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define MAX(x, y) ((x) > (y) ? (x) : (y))

enum {
    LINE = 64 / sizeof(f32),
    QUERIES = L2_BYTES >= 512 * 1024 ? 192 : 96, // in a band
    STAIR = MAX(2 * LANES, 16), // products follow a mask's edges in steps of this many keys
};

typedef AttentionMatrix Matrix;

INLINE f32 *at(Matrix x, i64 i, i64 j) { return x.data + i * x.row + j * x.column; }
INLINE Matrix from(Matrix x, i64 i, i64 j) { return (Matrix){at(x, i, j), x.row, x.column}; }
INLINE Matrix rows_from(Matrix x, i64 i) { return from(x, i, 0); }

// Queries [top, bottom) against keys [left, right).
typedef struct {
    i64 top, bottom, left, right;
} Span;

// Keys [left, right).
typedef struct {
    i64 left, right;
} Keys;

// The scores to compute for some queries. They lie between two staircases that never turn back.
typedef struct {
    Span span;
    Keys rows[QUERIES];
} Band;

// A key with at most the first bias gets no weight beside one with at least the second.
static const f32 HIDING_BIAS = -2e8f, SHOWING_BIAS = -1e8f;

INLINE int is_empty(Keys keys) { return keys.left >= keys.right; }
INLINE i64 round_up(u64 size, u64 unit) { return (size + unit - 1) / unit * unit; }

// Where the keys that causality lets a query see end, or `limit` if that is sooner.
INLINE i64 seen_end(const Attention *a, i64 query, i64 limit) {
    return a->is_causal ? MIN(query + 1, limit) : limit;
}

// Of a cache line. The next query will ask the same of its own row, which is seldom in cache.
INLINE int are_at_most(Matrix bias, i64 j, f32 most) {
    __builtin_prefetch(at(bias, 1, j));
    b8v is_above = {0};
    for (int n = 0; n < LINE; n += LANES)
        is_above |= ~le_f32(load_f32(bias.data + j + n), splat_f32(most));
    return !any_b8(is_above);
}

// The first `count` keys, less those at either end whose bias is at most `most`.
INLINE Keys trimmed(Matrix bias, i64 count, f32 most) {
    i64 left = 0, right = count;
    while (right >= LINE && are_at_most(bias, right - LINE, most)) right -= LINE;
    while (right > 0 && bias.data[right - 1] <= most) right--;
    while (left + LINE <= right && are_at_most(bias, left, most)) left += LINE;
    while (left < right && bias.data[left] <= most) left++;
    return (Keys){left, right};
}

// No key outside of these gets any weight from query i.
INLINE Keys visible_keys(const Attention *a, i64 i) {
    Keys all = {0, seen_end(a, i, a->keys)};
    if (!a->bias.data || !a->bias.column) return all;
    const f32 *bias = at(a->bias, i, 0);
    if (bias[0] >= SHOWING_BIAS && bias[all.right - 1] >= SHOWING_BIAS) return all;
    Keys keys = trimmed(rows_from(a->bias, i), all.right, HIDING_BIAS);
    if (is_empty(keys) || MAX(bias[keys.left], bias[keys.right - 1]) < SHOWING_BIAS)
        keys = trimmed(rows_from(a->bias, i), all.right, -__builtin_inff());
    return is_empty(keys) && !a->is_safe ? all : keys; // Its NaN must reach every key.
}

// `counts` says which of the queries [top, bottom) to compute.
OUT_OF_LINE void find_band(const Attention *a, i64 top, i64 bottom, const u8 *counts, Band *band) {
    Keys *rows = band->rows, none = {a->keys, 0}, visible = none;
    i64 count = bottom - top, left = a->keys, right = 0;
    int is_known = 0, rows_are_alike = !a->is_causal && !a->bias.row;
    for (i64 n = 0; n < count; n++) {
        if (counts[n] && !is_known) visible = visible_keys(a, top + n), is_known = rows_are_alike;
        rows[n] = counts[n] && !is_empty(visible) ? visible : none;
        rows[n].right = right = MAX(right, rows[n].right);
    }
    for (i64 n = count - 1; n >= 0; n--) rows[n].left = left = MIN(left, rows[n].left);
    if (left < right) right = MIN(left + round_up(right - left, LANES), a->keys);
    for (Keys *row = rows; row < rows + count; row++) {
        if (row->left < a->keys) row->left -= (u64)(row->left - left) % STAIR;
        if (row->right) row->right = MIN(left + round_up(row->right - left, STAIR), right);
    }
    band->span = (Span){top, bottom, left, right};
}

// The keys of `span` that are computed for query i.
INLINE Keys keys_of(const Band *band, i64 i, Span span) {
    Keys row = band->rows[i - band->span.top];
    return (Keys){MAX(row.left, span.left), MIN(row.right, span.right)};
}

// The next keys after those of `part`, up to `end`, with the queries that need any of the first
// `wide` of them.
INLINE Span next_part(const Band *band, Span part, i64 wide, i64 end) {
    const Keys *rows = band->rows;
    i64 first = band->span.top, last = band->span.bottom, top = part.top, bottom = part.bottom;
    while (top < last && rows[top - first].right <= part.right) top++;
    while (bottom < last && rows[bottom - first].left < part.right + wide) bottom++;
    return (Span){top, bottom, part.right, end};
}

INLINE Span next_tile(const Band *band, Span tile, Span within, i64 most_keys) {
    i64 end = MIN(tile.right + most_keys, within.right);
    return next_part(band, tile, end - tile.right, end);
}

// A slab is a rectangle in which every score is computed.
INLINE Span next_slab(const Band *band, Span slab, Span within, i64 most_keys) {
    slab = next_part(band, slab, 1, MIN(slab.right + most_keys, within.right));
    if (slab.top < band->span.bottom) slab.right = keys_of(band, slab.top, slab).right;
    if (slab.bottom < band->span.bottom)
        slab.right = MIN(slab.right, keys_of(band, slab.bottom, slab).left);
    return slab;
}

// Walks `span` from left to right in the parts that `next` cuts, but for those with no query.
#define EACH_PART(part, next, band, span, most_keys)                                             \
    for (Span part = {span.top, span.top, 0, span.left};                                         \
         part.right < span.right && (part = next(band, part, span, most_keys), 1);)              \
        if (part.top < part.bottom)
