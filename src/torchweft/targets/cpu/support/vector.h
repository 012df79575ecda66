// Vector types, with their arithmetic, comparisons, casts and folds.
//
// Every type has LANES lanes, whatever the machine. Where a vector is wider than a register, gcc
// falls back to scalar code for all but plain arithmetic, so the other operations are written for
// one register-sized "piece" and repeated.
#pragma once

#if VECTOR_BITS != 128 && VECTOR_BITS != 256 && VECTOR_BITS != 512
#error "VECTOR_BITS must be 128, 256 or 512"
#endif
#define LANES (VECTOR_BITS / 32)

#if defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define HAS_AVX512
#endif
#if defined(__FMA__) || defined(__aarch64__)
#define HAS_FMA
#endif

#if defined(HAS_AVX512) && VECTOR_BITS == 512
#define PIECE_BITS 512
#define BY_PIECE_BITS(if_128, if_256, if_512) if_512
#elif defined(__AVX2__) && VECTOR_BITS >= 256
#define PIECE_BITS 256
#define BY_PIECE_BITS(if_128, if_256, if_512) if_256
#else
#define PIECE_BITS 128
#define BY_PIECE_BITS(if_128, if_256, if_512) if_128
#endif

#define INLINE static inline __attribute__((always_inline, unused))
// Not cold: a compiler optimises for size every loop that always reaches a cold call.
#define OUT_OF_LINE static __attribute__((noinline, unused))
#define RARELY_CALLED static __attribute__((noinline, cold, unused))

typedef float f32;
typedef double f64;
typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8, b8;
typedef __UINT16_TYPE__ u16, f16, bf16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;

#define VECTOR_OF(T, count) T __attribute__((vector_size((count) * sizeof(T))))
#define VECTOR_TYPES(T)                                         \
    typedef VECTOR_OF(T, LANES) T##v;                           \
    typedef VECTOR_OF(T, PIECE_BITS / 8 / sizeof(T)) T##_piece; \
    typedef union {                                             \
        T##v whole;                                             \
        T##_piece piece[sizeof(T##v) / sizeof(T##_piece)];      \
    } T##_pieces;
VECTOR_TYPES(f32)
VECTOR_TYPES(f64)
VECTOR_TYPES(i32)
VECTOR_TYPES(i64)
VECTOR_TYPES(u32)
VECTOR_TYPES(u64)
typedef i32v b8v;

// The vector whose piece number `part` is `expression`, in which PIECE reads the operands.
#define FROM_PIECES(T, expression)                             \
    ({                                                         \
        T##_pieces joined;                                     \
        _Pragma("GCC unroll 8")                                \
        for (int part = 0; part < PIECE_COUNT(joined); part++) \
            joined.piece[part] = (T##_piece)(expression);      \
        joined.whole;                                          \
    })
#define PIECE(T, vector) ((T##_pieces){vector}.piece[part])
#define PIECE_COUNT(pieces) (int)(sizeof pieces.piece / sizeof pieces.piece[0])

// EACH_LANE(f) is f(0), f(1), ... for use in an initialiser.
#define LIST_4(f, base) f(base), f(base + 1), f(base + 2), f(base + 3)
#define LIST_8(f, base) LIST_4(f, base), LIST_4(f, base + 4)
#define LIST_16(f, base) LIST_8(f, base), LIST_8(f, base + 8)
#if LANES == 4
#define EACH_LANE(f) LIST_4(f, 0)
#elif LANES == 8
#define EACH_LANE(f) LIST_8(f, 0)
#else
#define EACH_LANE(f) LIST_16(f, 0)
#endif

#define UNARY(name, T, expression) INLINE T##v name##_##T(T##v a) { return expression; }
#define BINARY(name, T, expression) INLINE T##v name##_##T(T##v a, T##v b) { return expression; }

// For what has no vector form: `expression` sees one lane of each operand as a and b.
#define UNARY_BY_LANE(name, T, expression)         \
    OUT_OF_LINE T##v name##_##T(T##v lanes) {      \
        for (int lane = 0; lane < LANES; lane++) { \
            T a = lanes[lane];                     \
            lanes[lane] = expression;              \
        }                                          \
        return lanes;                              \
    }
#define BINARY_BY_LANE(name, T, expression)              \
    OUT_OF_LINE T##v name##_##T(T##v left, T##v right) { \
        for (int lane = 0; lane < LANES; lane++) {       \
            T a = left[lane], b = right[lane];           \
            left[lane] = expression;                     \
        }                                                \
        return left;                                     \
    }

// One instruction from register to register. Unlike the builtins, its spelling is the same for
// every width and compiler.
#if defined(__aarch64__)
#define REGISTER "w"
#elif defined(HAS_AVX512)
#define REGISTER "v"
#else
#define REGISTER "x"
#endif
#define INSTRUCTION(Result, text, operand)                          \
    ({                                                              \
        Result produced;                                            \
        __asm__(text : "=" REGISTER(produced) : REGISTER(operand)); \
        produced;                                                   \
    })

// Casts

#define CAST(A, B) \
    INLINE B##v cast_##A##_##B(A##v a) { return __builtin_convertvector(a, B##v); }
#define CASTS_BETWEEN(A, B) CAST(A, B) CAST(B, A)
CASTS_BETWEEN(i32, i64)
CASTS_BETWEEN(i32, f32)
CASTS_BETWEEN(i32, f64)
CASTS_BETWEEN(i64, f32)
CASTS_BETWEEN(i64, f64)
CASTS_BETWEEN(f32, f64)

// A mask has lanes as wide as those it was compared from or selects between.
INLINE b8v from_mask_i32(i32v mask) { return mask; }
INLINE b8v from_mask_i64(i64v mask) { return cast_i64_i32(mask); }
INLINE i32v to_mask_i32(b8v condition) { return condition; }
INLINE i64v to_mask_i64(b8v condition) { return cast_i32_i64(condition); }

// Operations on every number type T, whose bits fit the integer type I

#define COMPARISON(name, T, I, operator)                                        \
    INLINE b8v name##_##T(T##v a, T##v b) {                                     \
        return from_mask_##I(FROM_PIECES(I, PIECE(T, a) operator PIECE(T, b))); \
    }
#define NUMBER_OPERATIONS(T, I)                                                       \
    /* Subtracting zero keeps -0.0, which adding it would not. */                     \
    INLINE T##v splat_##T(T value) { return FROM_PIECES(T, value - (T##_piece){0}); } \
    INLINE T##v select_##T(b8v condition, T##v a, T##v b) {                           \
        I##v mask = to_mask_##I(condition);                                           \
        return (T##v)(((I##v)a & mask) | ((I##v)b & ~mask));                          \
    }                                                                                 \
    COMPARISON(eq, T, I, ==)                                                          \
    COMPARISON(ne, T, I, !=)                                                          \
    COMPARISON(lt, T, I, <)                                                           \
    COMPARISON(le, T, I, <=)                                                          \
    BINARY(add, T, a + b)                                                             \
    BINARY(sub, T, a - b)                                                             \
    BINARY(mul, T, a * b)                                                             \
    UNARY(neg, T, -a)                                                                 \
    INLINE b8v cast_##T##_b8(T##v a) { return ne_##T(a, splat_##T(0)); }              \
    INLINE T##v cast_b8_##T(b8v a) { return (T##v)(to_mask_##I(a) & (I##v)splat_##T(1)); }
NUMBER_OPERATIONS(i32, i32)
NUMBER_OPERATIONS(i64, i64)
NUMBER_OPERATIONS(f32, i32)
NUMBER_OPERATIONS(f64, i64)

// a where `a operator b` holds, otherwise b.
#define PICK(T, I, operator)                                                  \
    FROM_PIECES(T, ({                                                         \
        I##_piece holds = (I##_piece)(PIECE(T, a) operator PIECE(T, b));      \
        ((I##_piece)PIECE(T, a) & holds) | ((I##_piece)PIECE(T, b) & ~holds); \
    }))

// Booleans

#define BITWISE_OPERATIONS(T) \
    BINARY(and, T, a & b) BINARY(or, T, a | b) BINARY(xor, T, a ^ b) UNARY(not, T, ~a)
BITWISE_OPERATIONS(b8)
BINARY(add, b8, a | b)
BINARY(mul, b8, a & b)
BINARY(max, b8, a | b)
BINARY(min, b8, a & b)
BINARY(eq, b8, ~(a ^ b))
BINARY(ne, b8, a ^ b)
BINARY(lt, b8, ~a & b)
BINARY(le, b8, ~a | b)
INLINE b8v splat_b8(int value) { return splat_i32(-(value != 0)); }
INLINE b8v select_b8(b8v condition, b8v a, b8v b) { return select_i32(condition, a, b); }

INLINE int any_b8(b8v a) {
    i32_piece merged = {0};
    _Pragma("GCC unroll 4")
    for (int part = 0; part < VECTOR_BITS / PIECE_BITS; part++) merged |= PIECE(i32, a);
#ifdef __SSE2__
    return 0 != BY_PIECE_BITS(__builtin_ia32_movmskps((f32_piece)merged),
                              __builtin_ia32_movmskps256((f32_piece)merged),
                              __builtin_ia32_cvtd2mask512(merged));
#else
    return 0 != (((i64_piece)merged)[0] | ((i64_piece)merged)[1]);
#endif
}

// Integers

#define INTEGER_OPERATIONS(T, U, bits)                                                  \
    BITWISE_OPERATIONS(T)                                                               \
    INLINE T##v iota_##T(void) { return (T##v){EACH_LANE()}; }                          \
    BINARY(max, T, PICK(T, T, >))                                                       \
    BINARY(min, T, PICK(T, T, <))                                                       \
    UNARY(abs, T, max_##T(a, -a))                                                       \
    /* A negative or oversized count shifts every bit out, as in torch. */              \
    UNARY(oversized, T, FROM_PIECES(T, (PIECE(T, a) & -bits) != 0))                     \
    BINARY(shl, T, (T##v)((U##v)a << (U##v)(b & (bits - 1))) & ~oversized_##T(b))       \
    BINARY(shr, T, a >> ((b | oversized_##T(b)) & (bits - 1)))                          \
    /* Dividing by 0, or the lowest value by -1, would trap. */                         \
    BINARY_BY_LANE(truncdiv, T, b == 0 || b == -1 ? a * b : a / b)                      \
    BINARY_BY_LANE(fmod, T, b == 0 || b == -1 ? 0 : a % b)                              \
    /* Whether truncation rounded up, given the remainder a and the divisor b. */       \
    BINARY(rounded_up, T,                                                               \
           FROM_PIECES(T, (PIECE(T, a) != 0) & ((PIECE(T, a) ^ PIECE(T, b)) < 0)))      \
    INLINE T##v floordiv_##T(T##v a, T##v b) {                                          \
        T##v quotient = truncdiv_##T(a, b);                                             \
        return quotient + rounded_up_##T(a - quotient * b, b);                          \
    }                                                                                   \
    INLINE T##v remainder_##T(T##v a, T##v b) {                                         \
        T##v rest = fmod_##T(a, b);                                                     \
        return rest + (b & rounded_up_##T(rest, b));                                    \
    }                                                                                   \
    INLINE T scalar_pow_##T(T base, T exponent) {                                       \
        if (exponent < 0) return base != 1 && base != -1 ? 0 : exponent & 1 ? base : 1; \
        T power = 1;                                                                    \
        for (; exponent; exponent >>= 1, base *= base)                                  \
            if (exponent & 1) power *= base;                                            \
        return power;                                                                   \
    }                                                                                   \
    BINARY_BY_LANE(pow, T, scalar_pow_##T(a, b))
INTEGER_OPERATIONS(i32, u32, 32)
INTEGER_OPERATIONS(i64, u64, 64)

INLINE b8v lanes_between(int first, int last) {
    return ~lt_i32(iota_i32(), splat_i32(first)) & lt_i32(iota_i32(), splat_i32(last));
}

// Floats. Each is described by its x86 and Arm instruction suffixes and by its libm suffix.

#if defined(__clang__)
#define FUSED(T, x86, arm) ({ _Pragma("clang fp contract(on)") a * b + c; })
#elif defined(__FMA__)
#define FUSED(T, x86, arm)                                                      \
    FROM_PIECES(T, BY_PIECE_BITS(                                               \
        __builtin_ia32_vfmadd##x86(PIECE(T, a), PIECE(T, b), PIECE(T, c)),      \
        __builtin_ia32_vfmadd##x86##256(PIECE(T, a), PIECE(T, b), PIECE(T, c)), \
        __builtin_ia32_vfmadd##x86##512_mask(PIECE(T, a), PIECE(T, b), PIECE(T, c), -1, 4)))
#elif defined(__aarch64__)
#define FUSED(T, x86, arm)                                         \
    FROM_PIECES(T, ({                                              \
        T##_piece sum = PIECE(T, c);                               \
        __asm__("fmla %0." #arm ", %1." #arm ", %2." #arm          \
                : "+w"(sum) : "w"(PIECE(T, a)), "w"(PIECE(T, b))); \
        sum;                                                       \
    }))
#else
#define FUSED(T, x86, arm) (a * b + c)
#endif

// clang finds the x86 instruction in the portable form by itself.
#if defined(__AVX__) && !defined(__clang__)
#define PICK_FLOAT(T, I, operator, mnemonic)                                            \
    FROM_PIECES(T, ({                                                                   \
        T##_piece picked;                                                               \
        __asm__(mnemonic " %2, %1, %0"                                                  \
                : "=" REGISTER(picked) : REGISTER(PIECE(T, a)), REGISTER(PIECE(T, b))); \
        picked;                                                                         \
    }))
#else
#define PICK_FLOAT(T, I, operator, mnemonic) PICK(T, I, operator)
#endif

#if defined(HAS_AVX512)
#define X86_SQRT "vsqrt"
#define X86_ROUND "vrndscale"
#elif defined(__AVX__)
#define X86_SQRT "vsqrt"
#define X86_ROUND "vround"
#else
#define X86_SQRT "sqrt"
#define X86_ROUND "round"
#endif

#define UNARY_INSTRUCTION(name, T, text) \
    UNARY(name, T, FROM_PIECES(T, INSTRUCTION(T##_piece, text, PIECE(T, a))))
#if defined(__aarch64__)
#define SQRT(T, x86, arm, libm) UNARY_INSTRUCTION(sqrt, T, "fsqrt %0." #arm ", %1." #arm)
#elif defined(__SSE2__)
#define SQRT(T, x86, arm, libm) UNARY_INSTRUCTION(sqrt, T, X86_SQRT #x86 " %1, %0")
#else
#define SQRT(T, x86, arm, libm) UNARY_BY_LANE(sqrt, T, __builtin_sqrt##libm(a))
#endif
#if defined(__aarch64__)
#define ROUNDING(name, T, x86, arm, x86_mode, arm_mode, scalar) \
    UNARY_INSTRUCTION(name, T, "frint" #arm_mode " %0." #arm ", %1." #arm)
#elif defined(__SSE4_1__)
#define ROUNDING(name, T, x86, arm, x86_mode, arm_mode, scalar) \
    UNARY_INSTRUCTION(name, T, X86_ROUND #x86 " $" #x86_mode ", %1, %0")
#else
#define ROUNDING(name, T, x86, arm, x86_mode, arm_mode, scalar) UNARY_BY_LANE(name, T, scalar(a))
#endif

#define FLOAT_OPERATIONS(T, I, x86, arm, libm)                                         \
    BINARY(div, T, a / b)                                                              \
    INLINE T##v fma_##T(T##v a, T##v b, T##v c) { return FUSED(T, x86, arm); }         \
    UNARY(abs, T, (T##v)((I##v)a & ~(I##v)splat_##T(-0.0)))                            \
    BINARY(copysign, T, (T##v)((I##v)abs_##T(a) | ((I##v)b & (I##v)splat_##T(-0.0))))  \
    INLINE b8v signbit_##T(T##v a) { return lt_##I((I##v)a, splat_##I(0)); }           \
    /* These two give b if either operand is NaN. */                                   \
    BINARY(greater, T, PICK_FLOAT(T, I, >, "vmax" #x86))                               \
    BINARY(lesser, T, PICK_FLOAT(T, I, <, "vmin" #x86))                                \
    /* b, with every bit set where a is NaN: that is a NaN too. */                     \
    BINARY(carry_nan, T, (T##v)((I##v)b | FROM_PIECES(I, PIECE(T, a) != PIECE(T, a)))) \
    BINARY(max, T, carry_nan_##T(a, greater_##T(a, b)))                                \
    BINARY(min, T, carry_nan_##T(a, lesser_##T(a, b)))                                 \
    SQRT(T, x86, arm, libm)                                                            \
    ROUNDING(round, T, x86, arm, 8, n, __builtin_rint##libm)                           \
    ROUNDING(floor, T, x86, arm, 9, m, __builtin_floor##libm)                          \
    ROUNDING(ceil, T, x86, arm, 10, p, __builtin_ceil##libm)                           \
    ROUNDING(trunc, T, x86, arm, 11, z, __builtin_trunc##libm)
FLOAT_OPERATIONS(f32, i32, ps, 4s, f)
FLOAT_OPERATIONS(f64, i64, pd, 2d, )

// Narrow types, which live in 32-bit lanes

typedef VECTOR_OF(u8, LANES) u8_packed;
typedef VECTOR_OF(u16, LANES) u16_packed;
#define PACKED_PIECES(U)                             \
    typedef VECTOR_OF(U, PIECE_BITS / 32) U##_piece; \
    typedef union {                                  \
        U##_packed whole;                            \
        U##_piece piece[VECTOR_BITS / PIECE_BITS];   \
    } U##_pieces;
PACKED_PIECES(u8)
PACKED_PIECES(u16)

// gcc widens narrow lanes one at a time, or by halves, unless told the instruction.
#if defined(__AVX__) && !defined(__clang__)
INLINE i32v widen_u8(u8_packed a) {
    return FROM_PIECES(i32, INSTRUCTION(i32_piece, "vpmovzxbd %1, %0", PIECE(u8, a)));
}
INLINE i32v widen_u16(u16_packed a) {
    return FROM_PIECES(i32, INSTRUCTION(i32_piece, "vpmovzxwd %1, %0", PIECE(u16, a)));
}
#else
INLINE i32v widen_u16(u16_packed a) { return __builtin_convertvector(a, i32v); }
INLINE i32v widen_u8(u8_packed a) { return widen_u16(__builtin_convertvector(a, u16_packed)); }
#endif
INLINE u16_packed pack_u16(i32v a) { return __builtin_convertvector(a, u16_packed); }
INLINE u8_packed pack_u8(i32v a) { return __builtin_convertvector(pack_u16(a), u8_packed); }

#if defined(__clang__) && (defined(__F16C__) || defined(__aarch64__))
typedef VECTOR_OF(__fp16, LANES) native_halves;
INLINE f32v widen_f16(u16_packed a) { return __builtin_convertvector((native_halves)a, f32v); }
INLINE u16_packed pack_f16(f32v a) { return (u16_packed)__builtin_convertvector(a, native_halves); }
#elif defined(__F16C__) || defined(__aarch64__)
#ifdef __F16C__
#define WIDEN_HALVES "vcvtph2ps %1, %0"
#define PACK_HALVES "vcvtps2ph $0, %1, %0"
#else
#define WIDEN_HALVES "fcvtl %0.4s, %1.4h"
#define PACK_HALVES "fcvtn %0.4h, %1.4s"
#endif
INLINE f32v widen_f16(u16_packed a) {
    return FROM_PIECES(f32, INSTRUCTION(f32_piece, WIDEN_HALVES, PIECE(u16, a)));
}
INLINE u16_packed pack_f16(f32v a) {
    return FROM_PIECES(u16, INSTRUCTION(u16_piece, PACK_HALVES, PIECE(f32, a)));
}
#else
INLINE f32v widen_f16(u16_packed a) {
    i32v bits = widen_u16(a), magnitude = bits & 0x7fff;
    i32v normal = (magnitude << 13) + ((127 - 15) << 23);
    normal |= le_i32(splat_i32(0x7c00), magnitude) & 0x7f800000;
    f32v denormal = cast_i32_f32(magnitude) * 0x1p-24f;
    f32v value = select_f32(lt_i32(magnitude, splat_i32(0x400)), denormal, (f32v)normal);
    return copysign_f32(value, (f32v)((u32v)bits << 16));
}
INLINE u16_packed pack_f16(f32v a) {
    f32v magnitude = lesser_f32(abs_f32(a), splat_f32(0x1p16f));
    i32v bits = (i32v)magnitude;
    i32v normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    // Floats just above one half are spaced like the denormals of f16.
    i32v denormal = (i32v)(magnitude + 0.5f) & 0x7ff;
    i32v half = select_i32(lt_f32(magnitude, splat_f32(0x1p-14f)), denormal, normal);
    return pack_u16(half | (ne_f32(a, a) & 0x200) | ((i32v)a >> 16 & 0x8000));
}
#endif

INLINE i32v narrow_u8(i32v a) { return a & 0xff; }
INLINE i32v narrow_i8(i32v a) { return (i32v)((u32v)a << 24) >> 24; }
INLINE i32v narrow_i16(i32v a) { return (i32v)((u32v)a << 16) >> 16; }
INLINE f32v narrow_f16(f32v a) { return widen_f16(pack_f16(a)); }
INLINE f32v narrow_bf16(f32v a) {
    u32v bits = (u32v)a;
    f32v rounded = (f32v)(bits + 0x7fff + (bits >> 16 & 1));
    return (f32v)((u32v)carry_nan_f32(a, rounded) & 0xffff0000);
}

// Folds

// What rounding takes from a + b, by Knuth's two-sum. It is NaN once the sum is not finite.
INLINE f64v lost_in_sum_f64(f64v a, f64v b) {
    f64v sum = a + b, b_part = sum - a;
    return (a - (sum - b_part)) + (b - b_part);
}
INLINE f64v with_lost_f64(f64v sum, f64v lost) {
    return select_f64(eq_f64(lost, lost), sum + lost, sum);
}

// Exchanges the 32-bit words whose positions differ by the power of two `distance`.
INLINE i32_piece swap_words(i32_piece a, int distance) {
#define EACH_WORD(f) BY_PIECE_BITS(LIST_4, LIST_8, LIST_16)(f, 0)
#define PARTNER(word) ((word) ^ distance) % (PIECE_BITS / 32)
#ifdef __clang__
#define PARTNER_VALUE(word) a[PARTNER(word)]
    return (i32_piece){EACH_WORD(PARTNER_VALUE)};
#else
    return __builtin_shuffle(a, (i32_piece){EACH_WORD(PARTNER)});
#endif
}

// Each step combines the lower half of what is left with the upper, however that splits in pieces.
#define FOLD(name, T)                                             \
    INLINE T##v fold_##name##_##T(T##v a) {                       \
        if (LANES > 8) a = name##_##T(a, swap_lanes_##T(a, 8));   \
        if (LANES > 4) a = name##_##T(a, swap_lanes_##T(a, 4));   \
        a = name##_##T(a, swap_lanes_##T(a, 2));                  \
        return splat_##T(name##_##T(a, swap_lanes_##T(a, 1))[0]); \
    }
#define FOLDS(T)                                                                         \
    INLINE T##v swap_lanes_##T(T##v a, int distance) {                                   \
        T##_pieces split = {a};                                                          \
        int words = distance * sizeof(T) / 4, pieces = words * 32 / PIECE_BITS;          \
        return FROM_PIECES(T, swap_words((i32_piece)split.piece[part ^ pieces], words)); \
    }                                                                                    \
    FOLD(add, T) FOLD(mul, T) FOLD(max, T) FOLD(min, T)
FOLDS(i32)
FOLDS(i64)
FOLDS(f32)
FOLDS(f64)
UNARY(fold_add, b8, splat_b8(any_b8(a)))
UNARY(fold_mul, b8, splat_b8(!any_b8(~a)))
UNARY(fold_max, b8, fold_add_b8(a))
UNARY(fold_min, b8, fold_mul_b8(a))
