// Loads and stores. Pointers need only the alignment of an element, and the memory behind an
// inactive lane is never touched.
#pragma once

#include "vector.h"

// A stored type S has the form S_packed in memory, which widen_S and pack_S convert to and from
// its register type.
#define FULL_WIDTH(S)                           \
    typedef S##v S##_packed;                    \
    INLINE S##v widen_##S(S##v a) { return a; } \
    INLINE S##v pack_##S(S##v a) { return a; }
FULL_WIDTH(i32)
FULL_WIDTH(i64)
FULL_WIDTH(f32)
FULL_WIDTH(f64)

typedef u8_packed b8_packed, i8_packed;
typedef u16_packed i16_packed, f16_packed, bf16_packed;
INLINE b8v widen_b8(b8_packed a) { return lt_i32(splat_i32(0), widen_u8(a)); }
INLINE i32v widen_i8(i8_packed a) { return narrow_i8(widen_u8(a)); }
INLINE i32v widen_i16(i16_packed a) { return narrow_i16(widen_u16(a)); }
INLINE f32v widen_bf16(bf16_packed a) { return (f32v)((u32v)widen_u16(a) << 16); }
INLINE b8_packed pack_b8(b8v a) { return pack_u8(a & 1); }
INLINE i8_packed pack_i8(i32v a) { return pack_u8(a); }
INLINE i16_packed pack_i16(i32v a) { return pack_u16(a); }
INLINE bf16_packed pack_bf16(f32v a) { return pack_u16((i32v)((u32v)a >> 16)); }

// Contiguous access to some lanes: by a loop, or by masked instructions where there are any.
#define SOME_BY_LANE(S, ...)                                           \
    INLINE S##_packed read_some_##S(const S *p, int first, int last) { \
        return read_lanes_##S(p, 1, first, last);                      \
    }                                                                  \
    INLINE void write_some_##S(S *p, S##_packed a, int count) { write_lanes_##S(p, 1, a, count); }

// I is the integer type as wide as S, Element its name in the builtins, and x86 their suffix.
#define SOME_BY_MASK(S, I, Element, x86)                                                       \
    INLINE S##_packed read_some_##S(const S *p, int first, int last) {                         \
        typedef VECTOR_OF(Element, PIECE_BITS / 8 / sizeof(S)) Bits;                           \
        I##v mask = to_mask_##I(lanes_between(first, last));                                   \
        return FROM_PIECES(S, MASKED_LOAD(x86, (const Bits *)p + part, (Bits)PIECE(I, mask))); \
    }                                                                                          \
    INLINE void write_some_##S(S *p, S##_packed a, int count) {                                \
        typedef VECTOR_OF(Element, PIECE_BITS / 8 / sizeof(S)) Bits;                           \
        I##v mask = to_mask_##I(lanes_between(0, count));                                      \
        _Pragma("GCC unroll 8")                                                                \
        for (int part = 0; part < (int)(sizeof a / sizeof(Bits)); part++)                      \
            MASKED_STORE(x86, (Bits *)p + part, (Bits)PIECE(I, mask), (Bits)PIECE(S, a));      \
    }

#if PIECE_BITS == 512
#define MASKED_LOAD(x86, p, mask) LOAD_512_##x86((const void *)(p), (Bits){0}, BITS_OF(x86, mask))
#define MASKED_STORE(x86, p, mask, a) STORE_512_##x86((void *)(p), a, BITS_OF(x86, mask))
#define BITS_OF(x86, mask) __builtin_ia32_cvt##x86##2mask512(mask)
#define LOAD_512_d __builtin_ia32_loaddqusi512_mask
#define LOAD_512_q __builtin_ia32_loaddqudi512_mask
#define STORE_512_d __builtin_ia32_storedqusi512_mask
#define STORE_512_q __builtin_ia32_storedqudi512_mask
#elif PIECE_BITS == 256
#define MASKED_LOAD(x86, p, mask) __builtin_ia32_maskload##x86##256(p, mask)
#define MASKED_STORE(x86, p, mask, a) __builtin_ia32_maskstore##x86##256(p, mask, a)
#elif defined(__AVX2__)
#define MASKED_LOAD(x86, p, mask) __builtin_ia32_maskload##x86(p, mask)
#define MASKED_STORE(x86, p, mask, a) __builtin_ia32_maskstore##x86(p, mask, a)
#else
#undef SOME_BY_MASK
#define SOME_BY_MASK SOME_BY_LANE
#endif

#define FIRST_ELEMENT(lane) *p
#define STRIDED_ELEMENT(lane) p[(lane) * stride]
#define LEADING_ELEMENT(lane) (lane) < last ? p[(lane) * stride] : 0

// Before AVX-512, a masked store can cost as much as forty plain ones.
#if PIECE_BITS == 512
#define SUITS_PLAIN_STORES(count) 0
#else
#define SUITS_PLAIN_STORES(count) __builtin_constant_p(count)
#endif

// `sum` is what scatter_add stores in place of *slot, given `a` and `lane`.
#define ACCESS(S, R, sum, SOME, ...)                                                              \
    typedef S##_packed S##_unaligned __attribute__((aligned(sizeof(S)), may_alias));              \
    OUT_OF_LINE S##_packed read_lanes_##S(const S *p, i64 stride, int first, int last) {          \
        S##_packed lanes = {0};                                                                   \
        for (int lane = first; lane < last; lane++) lanes[lane] = p[lane * stride];               \
        return lanes;                                                                             \
    }                                                                                             \
    OUT_OF_LINE void write_lanes_##S(S *p, i64 stride, S##_packed a, int count) {                 \
        for (int lane = 0; lane < count; lane++) p[lane * stride] = a[lane];                      \
    }                                                                                             \
    SOME(S, __VA_ARGS__)                                                                          \
    INLINE R##v load_##S(const S *p) { return widen_##S(*(const S##_unaligned *)p); }             \
    INLINE R##v load_one_##S(const S *p) {                                                        \
        return sizeof(S) < 4 ? widen_##S((S##_packed){EACH_LANE(FIRST_ELEMENT)}) : splat_##R(*p); \
    }                                                                                             \
    INLINE R##v load_part_##S(const S *p, int first, int last) {                                  \
        if (first == 0 && last == LANES) return load_##S(p);                                      \
        if (first >= last) return splat_##R(0);                                                   \
        return widen_##S(read_some_##S(p, first, last));                                          \
    }                                                                                             \
    INLINE R##v load_strided_##S(const S *p, i64 stride, int first, int last) {                   \
        if (first == 0 && last == LANES)                                                          \
            return widen_##S((S##_packed){EACH_LANE(STRIDED_ELEMENT)});                           \
        if (__builtin_constant_p(first + last) && first == 0)                                     \
            return widen_##S((S##_packed){EACH_LANE(LEADING_ELEMENT)});                           \
        return widen_##S(read_lanes_##S(p, stride, first, last));                                 \
    }                                                                                             \
    OUT_OF_LINE R##v gather_##S(const S *p, i64v offsets, b8v active) {                           \
        S##_packed lanes = {0};                                                                   \
        for (int lane = 0; lane < LANES; lane++)                                                  \
            if (active[lane]) lanes[lane] = p[offsets[lane]];                                     \
        return widen_##S(lanes);                                                                  \
    }                                                                                             \
    INLINE void store_##S(S *p, R##v a) { *(S##_unaligned *)p = pack_##S(a); }                    \
    INLINE void store_part_##S(S *p, R##v a, int count) {                                         \
        S##_packed lanes = pack_##S(a);                                                           \
        if (count == LANES) store_##S(p, a);                                                      \
        else if (SUITS_PLAIN_STORES(count)) __builtin_memcpy(p, &lanes, count * sizeof(S));       \
        else write_some_##S(p, lanes, count);                                                     \
    }                                                                                             \
    INLINE void store_strided_##S(S *p, i64 stride, R##v a, int count) {                          \
        write_lanes_##S(p, stride, pack_##S(a), count);                                           \
    }                                                                                             \
    OUT_OF_LINE void scatter_##S(S *p, i64v offsets, R##v a, b8v active) {                        \
        S##_packed lanes = pack_##S(a);                                                           \
        for (int lane = 0; lane < LANES; lane++)                                                  \
            if (active[lane]) p[offsets[lane]] = lanes[lane];                                     \
    }                                                                                             \
    OUT_OF_LINE void scatter_add_##S(S *p, i64v offsets, R##v a, b8v active) {                    \
        for (int lane = 0; lane < LANES; lane++) {                                                \
            if (!active[lane]) continue;                                                          \
            S *slot = p + offsets[lane];                                                          \
            *slot = sum;                                                                          \
        }                                                                                         \
    }

ACCESS(b8, b8, *slot || a[lane], SOME_BY_LANE)
ACCESS(u8, i32, *slot + a[lane], SOME_BY_LANE)
ACCESS(i8, i32, *slot + a[lane], SOME_BY_LANE)
ACCESS(i16, i32, *slot + a[lane], SOME_BY_LANE)
ACCESS(f16, f32, pack_f16(load_one_f16(slot) + a)[lane], SOME_BY_LANE)
ACCESS(bf16, f32, pack_bf16(narrow_bf16(load_one_bf16(slot) + a))[lane], SOME_BY_LANE)
ACCESS(i32, i32, *slot + a[lane], SOME_BY_MASK, i32, int, d)
ACCESS(f32, f32, *slot + a[lane], SOME_BY_MASK, i32, int, d)
ACCESS(i64, i64, *slot + a[lane], SOME_BY_MASK, i64, long long, q)
ACCESS(f64, f64, *slot + a[lane], SOME_BY_MASK, i64, long long, q)
