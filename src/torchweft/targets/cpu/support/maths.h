// Elementary functions. Link with -lm.
//
// The f32 functions that training spends its time in are vector code. Bounds on their error over
// all inputs, in units in the last place, with or without fused multiply-add:
//
//     exp 1.5    expm1 2    log 1    log1p 1.5    sin 2    cos 2    tanh 3    erf 1.5
//
// Their polynomials are minimax fits on the stated intervals. The rest call libm for each lane.
#pragma once

#include "vector.h"

#define LIBM_UNARY(name, T, libm) UNARY_BY_LANE(name, T, __builtin_##name##libm(a))
#define LIBM_BINARY(name, T, libm) BINARY_BY_LANE(name, T, __builtin_##name##libm(a, b))

#define LIBM_FUNCTIONS(T, libm)                                                            \
    LIBM_UNARY(exp2, T, libm) LIBM_UNARY(log2, T, libm) LIBM_UNARY(log10, T, libm)         \
    LIBM_UNARY(tan, T, libm) LIBM_UNARY(sinh, T, libm) LIBM_UNARY(cosh, T, libm)           \
    LIBM_UNARY(asin, T, libm) LIBM_UNARY(acos, T, libm) LIBM_UNARY(atan, T, libm)          \
    LIBM_UNARY(asinh, T, libm) LIBM_UNARY(acosh, T, libm) LIBM_UNARY(atanh, T, libm)       \
    LIBM_UNARY(erfc, T, libm) LIBM_UNARY(lgamma, T, libm)                                  \
    LIBM_BINARY(pow, T, libm) LIBM_BINARY(atan2, T, libm) LIBM_BINARY(hypot, T, libm)      \
    LIBM_BINARY(nextafter, T, libm) LIBM_BINARY(fmod, T, libm)                             \
    INLINE b8v rounded_up_##T(T##v rest, T##v divisor) {                                   \
        T##v zero = splat_##T(0);                                                          \
        return ne_##T(rest, zero) & (lt_##T(rest, zero) ^ lt_##T(divisor, zero));          \
    }                                                                                      \
    OUT_OF_LINE T##v remainder_##T(T##v a, T##v b) {                                       \
        T##v rest = fmod_##T(a, b);                                                        \
        return select_##T(rounded_up_##T(rest, b), rest + b, rest);                        \
    }                                                                                      \
    /* Python's rule, which torch follows: floor(a / b) is wrong where a / b rounds up. */ \
    OUT_OF_LINE T##v floordiv_##T(T##v a, T##v b) {                                        \
        T##v zero = splat_##T(0), rest = fmod_##T(a, b);                                   \
        T##v near = (a - rest) / b - cast_b8_##T(rounded_up_##T(rest, b));                 \
        T##v whole = floor_##T(near);                                                      \
        whole += cast_b8_##T(lt_##T(splat_##T(0.5), near - whole));                        \
        whole = select_##T(eq_##T(near, zero), copysign_##T(zero, a / b), whole);          \
        return select_##T(eq_##T(b, zero), a / b, whole);                                  \
    }
LIBM_FUNCTIONS(f32, f)
LIBM_FUNCTIONS(f64, )
LIBM_UNARY(exp, f64, )
LIBM_UNARY(expm1, f64, )
LIBM_UNARY(log, f64, )
LIBM_UNARY(log1p, f64, )
LIBM_UNARY(sin, f64, )
LIBM_UNARY(cos, f64, )
LIBM_UNARY(tanh, f64, )
LIBM_UNARY(erf, f64, )

// a * factor + b
INLINE f32v scale_add(f32v a, f32 factor, f32v b) { return fma_f32(a, splat_f32(factor), b); }

// POLYNOMIAL_n(x, c0, c1, ...) has degree n and is c0 + c1 x + ...
#define POLYNOMIAL_1(x, c0, c1) scale_add(x, c1, splat_f32(c0))
#define POLYNOMIAL_2(x, c0, ...) fma_f32(POLYNOMIAL_1(x, __VA_ARGS__), x, splat_f32(c0))
#define POLYNOMIAL_3(x, c0, ...) fma_f32(POLYNOMIAL_2(x, __VA_ARGS__), x, splat_f32(c0))
#define POLYNOMIAL_4(x, c0, ...) fma_f32(POLYNOMIAL_3(x, __VA_ARGS__), x, splat_f32(c0))
#define POLYNOMIAL_5(x, c0, ...) fma_f32(POLYNOMIAL_4(x, __VA_ARGS__), x, splat_f32(c0))
#define POLYNOMIAL_6(x, c0, ...) fma_f32(POLYNOMIAL_5(x, __VA_ARGS__), x, splat_f32(c0))
#define POLYNOMIAL_7(x, c0, ...) fma_f32(POLYNOMIAL_6(x, __VA_ARGS__), x, splat_f32(c0))
#define POLYNOMIAL_8(x, c0, ...) fma_f32(POLYNOMIAL_7(x, __VA_ARGS__), x, splat_f32(c0))

// Adding this to a small number rounds it to an integer, and leaves that in the sum's low bits.
#define ROUNDER 0x1.8p23f
#define LOG2_E 0x1.715476p0f
// LN2_HIGH is short enough that its product with any exponent is exact.
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 0x1.7f7d1cp-20f

INLINE f32v zero_where(b8v condition, f32v a) { return (f32v)((i32v)a & ~condition); }
INLINE f32v power_of_two(i32v exponent) { return (f32v)((u32v)(exponent + 127) << 23); }

// Exponentials

// e^x is the result times two to the *exponent.
INLINE f32v exp_fraction(f32v x, i32v *exponent) {
    f32v rounded = scale_add(x, LOG2_E, splat_f32(ROUNDER)), n = rounded - ROUNDER;
    f32v r = scale_add(n, -LN2_LOW, scale_add(n, -LN2_HIGH, x));
    *exponent = (i32v)rounded - (i32v)splat_f32(ROUNDER);
    // |r| <= ln(2) / 2
    return POLYNOMIAL_6(r, 1, 1, 0.49999994f, 0.16666521f, 0.041668262f, 0.008368673f,
                        0.0013820995f);
}

INLINE f32v exp_f32(f32v x) {
    // Computing a result that underflows is slow on many processors, even when it ends as zero.
    b8v vanishes = lt_f32(x, splat_f32(-104));
    i32v n;
    f32v fraction = exp_fraction(lesser_f32(splat_f32(89), zero_where(vanishes, x)), &n);
    // Scaling in two steps reaches both infinity and the denormals.
    return zero_where(vanishes, fraction * power_of_two(n >> 1) * power_of_two(n - (n >> 1)));
}

// e^x is (1 + the result) times two to the *exponent.
INLINE f32v expm1_fraction(f32v x, i32v *exponent) {
    f32v rounded = scale_add(x, LOG2_E, splat_f32(ROUNDER)), n = rounded - ROUNDER;
    f32v r_high = scale_add(n, -LN2_HIGH, x), r_low = n * -LN2_LOW, r = r_high + r_low;
    *exponent = (i32v)rounded - (i32v)splat_f32(ROUNDER);
    // |r| <= ln(2) / 2
    f32v tail = POLYNOMIAL_4(r, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366259f,
                             0.0013870646f);
    return r_high + fma_f32(r * r, tail, r_low);
}

INLINE f32v expm1_f32(f32v x) {
    i32v n;
    f32v fraction = expm1_fraction(lesser_f32(splat_f32(89), greater_f32(splat_f32(-20), x)), &n);
    // The whole scale would overflow before the result does.
    f32v half_scale = power_of_two(n - 1);
    f32v result = fma_f32(fraction, half_scale, half_scale - 0.5f) * 2;
    return select_f32(lt_f32(abs_f32(x), splat_f32(0x1p-25f)), x, result);
}

INLINE f32v tanh_f32(f32v x) {
    i32v n;
    f32v fraction = expm1_fraction(lesser_f32(splat_f32(10), abs_f32(x)) * 2, &n);
    f32v scale = power_of_two(n), grown = fma_f32(fraction, scale, scale - 1);
    return copysign_f32(grown / (grown + 2), x);
}

// 1 / (1 + e^-x) within 3 units in the last place, in fewer dependent steps than by exp_f32.
INLINE f32v sigmoid_f32(f32v x) {
    f32v z = lesser_f32(splat_f32(20), greater_f32(splat_f32(-89), x));
    // The low bits are those of half the scale: the whole would overflow before e^-x does.
    f32v rounded = scale_add(z, -LOG2_E, splat_f32(ROUNDER + 126)), n = rounded - (ROUNDER + 126);
    f32v r = scale_add(n, LN2_LOW, scale_add(n, LN2_HIGH, z)), square = r * r;
    // 2 e^-r for |r| <= ln(2) / 2
    f32v tail = fma_f32(POLYNOMIAL_2(r, 0.083336524f, -0.016737346f, 0.002764199f), square,
                        POLYNOMIAL_1(r, 0.9999999f, -0.33333042f));
    f32v fraction = fma_f32(tail, square, POLYNOMIAL_1(r, 2, -2));
    return 1 / fma_f32(fraction, (f32v)((u32v)rounded << 23), splat_f32(1));
}

INLINE f32v erf_f32(f32v x) {
    f32v a = lesser_f32(splat_f32(4), abs_f32(x)), square = a * a, beyond = a - 1;
    // a <= 1
    f32v excess = POLYNOMIAL_6(square, 0.12837917f, -0.37612626f, 0.11283579f, -0.026853347f,
                               0.005187162f, -0.0007997853f, 7.806903e-05f);
    // 1 <= a <= 4, weighted by erfc(a)
    f32v log_erfc = POLYNOMIAL_5(beyond, -1.8496056f, -2.63896f, -0.8432181f, -0.04104715f,
                                 0.009046319f, -0.0011569681f);
    i32v n;
    f32v fraction = exp_fraction(log_erfc, &n);
    f32v far = fma_f32(-fraction, power_of_two(n), splat_f32(1));
    return copysign_f32(select_f32(lt_f32(a, splat_f32(1)), fma_f32(a, excess, a), far), x);
}

// The standard normal distribution, for GELU. Errors are absolute, as those of 1 + erf are, and
// below 2e-7. A NaN gives a number. Where a nest wants both functions, they share one exponential.

#define NORMAL_REACH 10.0f // beyond it the bell is zero, well before a denormal could slow anything

// exp(-x^2 / 2)
INLINE f32v bell_f32(f32v x) {
    f32v a = lesser_f32(abs_f32(x), splat_f32(NORMAL_REACH)), scaled = a * (-LOG2_E / 2);
    f32v rounded = fma_f32(scaled, a, splat_f32(ROUNDER));
    f32v r = fma_f32(scaled, a, ROUNDER - rounded);
    // 2^r for |r| <= 1/2
    f32v fraction = POLYNOMIAL_5(r, 1, 0.693147f, 0.24022242f, 0.05550734f, 0.009671523f,
                                 0.0013264756f);
    u32v bits = (u32v)fraction + ((u32v)rounded << 23);
    return (f32v)(bits & (u32v)lt_f32(a, splat_f32(NORMAL_REACH)));
}

INLINE f32v normal_cdf_f32(f32v x) {
    f32v a = lesser_f32(abs_f32(x), splat_f32(NORMAL_REACH)), u = a / (a + 4.5f);
    // The tail over the bell, weighted by the bell
    f32v ratio = POLYNOMIAL_5(u, 0.5f, -1.795239f, 3.2672622f, -3.7892218f, 2.6845076f,
                              -0.91476005f);
    b8v is_upper = lt_f32(splat_f32(0), x);
    f32v signed_ratio = (f32v)((u32v)ratio ^ (u32v)is_upper << 31);
    return fma_f32(bell_f32(x), signed_ratio, zero_where(~is_upper, splat_f32(1)));
}

// Logarithms

// log(x) + extra_exponent * log(2) + correction, for a normal x and a small correction.
INLINE f32v log_of_normal(f32v x, i32v extra_exponent, f32v correction) {
    i32v root_half = (i32v)splat_f32(0.70710677f), offset = (i32v)x - root_half;
    f32v n = cast_i32_f32((offset >> 23) + extra_exponent);
    f32v r = (f32v)((offset & 0x7fffff) + root_half) - 1;
    // sqrt(1/2) <= 1 + r <= sqrt(2)
    f32v tail = POLYNOMIAL_8(r, -0.49999988f, 0.33333325f, -0.2500161f, 0.20002013f, -0.1660843f,
                             0.14180596f, -0.132475f, 0.12914729f, -0.0762317f);
    return scale_add(n, LN2_HIGH, r + fma_f32(r * r, tail, scale_add(n, LN2_LOW, correction)));
}

// `ordinary` where x is positive and finite, and log(x) elsewhere.
INLINE f32v with_log_limits(f32v x, f32v ordinary) {
    f32v zero = splat_f32(0), infinity = splat_f32(__builtin_inff());
    f32v result = select_f32(lt_f32(x, infinity), ordinary, x);
    return (f32v)((i32v)select_f32(eq_f32(x, zero), -infinity, result) | lt_f32(x, zero));
}

INLINE f32v log_f32(f32v x) {
    // A denormal's bits, read as an integer, are its value times 2^149.
    b8v denormal = lt_f32(x, splat_f32(0x1p-126f));
    f32v normal = select_f32(denormal, cast_i32_f32((i32v)x), x);
    return with_log_limits(x, log_of_normal(normal, denormal & -149, splat_f32(-0.0f)));
}

INLINE f32v log1p_f32(f32v x) {
    f32v sum = x + 1, lost = x - (sum - 1);
    // The logarithm has the sign of x, which matters for -0.0.
    return copysign_f32(with_log_limits(sum, log_of_normal(sum, splat_i32(0), lost / sum)), x);
}

// Sine and cosine

// x - n pi / 2, for an integer n below 2^15.
INLINE f32v subtract_quarter_turns(f32v x, f32v n) {
#ifdef HAS_FMA
    x = scale_add(n, -0x1.921fb6p0f, x);
    return scale_add(n, 0x1.ee59dap-50f, scale_add(n, 0x1.777a5cp-25f, x));
#else
    f64v wide = cast_f32_f64(n);
    return cast_f64_f32(cast_f32_f64(x) - wide * 0x1.921fb544p0 - wide * 0x1.0b4611a626331p-34);
#endif
}

#define LARGEST_REDUCED_ANGLE 0x1p15f
#define TWO_OVER_PI 0x1.45f306p-1f

// sin(a + quarter_turns * pi / 2), for 0 <= a <= LARGEST_REDUCED_ANGLE.
INLINE f32v shifted_sine(f32v a, int quarter_turns) {
    f32v rounded = scale_add(a, TWO_OVER_PI, splat_f32(ROUNDER));
    f32v r = subtract_quarter_turns(a, rounded - ROUNDER), square = r * r;
    // |r| <= 0.793
    f32v odd = POLYNOMIAL_2(square, -0.16666654f, 0.008332106f, -0.00019507846f);
    f32v sine = fma_f32(square * odd, r, r);
    f32v cosine = POLYNOMIAL_4(square, 1, -0.5f, 0.041666646f, -0.0013887298f, 2.4430086e-05f);
    u32v quadrant = (u32v)rounded + quarter_turns;
    f32v magnitude = select_f32(signbit_f32((f32v)(quadrant << 31)), cosine, sine);
    return (f32v)((u32v)magnitude ^ (quadrant << 30 & 0x80000000));
}

#define PERIODIC(name, moderate)                                        \
    RARELY_CALLED f32v name##_of_huge(f32v x, b8v huge, f32v result) {  \
        for (int lane = 0; lane < LANES; lane++)                        \
            if (huge[lane]) result[lane] = __builtin_##name(x[lane]);   \
        return result;                                                  \
    }                                                                   \
    INLINE f32v name##_f32(f32v x) {                                    \
        f32v a = abs_f32(x), result = moderate;                         \
        b8v huge = lt_f32(splat_f32(LARGEST_REDUCED_ANGLE), a);         \
        return any_b8(huge) ? name##_of_huge(x, huge, result) : result; \
    }
PERIODIC(sin, (f32v)((i32v)shifted_sine(a, 0) ^ (i32v)x ^ (i32v)a))
PERIODIC(cos, shifted_sine(a, 1))
