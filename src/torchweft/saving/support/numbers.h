// Python's arithmetic on 64-bit numbers. Where Python would raise, `trouble` says why.
#include <math.h>

#define HELPER static __attribute__((unused))

static _Thread_local const char *trouble;

HELPER int troubled(const char *cause) {
    if (!trouble) trouble = cause;
    return 0;
}

#define CHECKED(name, operation)                                                    \
    HELPER int64_t name(int64_t a, int64_t b) {                                     \
        return operation(a, b, &a) ? troubled("an integer that overflows") : a;     \
    }
CHECKED(add_int, __builtin_add_overflow)
CHECKED(subtract_int, __builtin_sub_overflow)
CHECKED(multiply_int, __builtin_mul_overflow)

HELPER int64_t max_int(int64_t a, int64_t b) { return b > a ? b : a; }
HELPER int64_t min_int(int64_t a, int64_t b) { return b < a ? b : a; }
HELPER int64_t absolute_int(int64_t a) { return a < 0 ? subtract_int(0, a) : a; }

HELPER int64_t floor_divide_int(int64_t a, int64_t b) {
    if (b == 0) return troubled("a division by zero");
    return b == -1 ? subtract_int(0, a) : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

HELPER int64_t modulo_int(int64_t a, int64_t b) { return a - floor_divide_int(a, b) * b; }

HELPER int64_t power_int(int64_t a, int64_t n) {
    if (n <= 0) return n ? troubled("an integer to a negative power") : 1;
    int64_t half = power_int(a, n / 2);
    return multiply_int(multiply_int(half, half), n % 2 ? a : 1);
}

HELPER double add_float(double a, double b) { return a + b; }
HELPER double subtract_float(double a, double b) { return a - b; }
HELPER double multiply_float(double a, double b) { return a * b; }
HELPER double max_float(double a, double b) { return b > a ? b : a; }
HELPER double min_float(double a, double b) { return b < a ? b : a; }
HELPER double absolute_float(double a) { return fabs(a); }
HELPER double divide(double a, double b) { return b == 0 ? troubled("a division by zero") : a / b; }

HELPER double modulo_float(double a, double b) {
    if (b == 0) return troubled("a division by zero");
    double rest = fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

// Taking the remainder away leaves a multiple of `b`, but for rounding.
HELPER double floor_divide_float(double a, double b) {
    return rint(divide(a - modulo_float(a, b), b));
}

// Operands are volatile, or the compiler might round in its own way where it knows one of them.
HELPER double power_float(volatile double a, volatile double b) {
    double result = pow(a, b);
    int is_lost = !isfinite(result) && isfinite(a) && isfinite(b);
    return is_lost ? troubled("a power with no finite real value") : result;
}

HELPER double maths(double function(double), volatile double x) {
    double result = function(x);
    int is_lost = isnan(result) ? !isnan(x) : isinf(result) && isfinite(x);
    return is_lost ? troubled("a function outside its domain or range") : result;
}

HELPER int64_t integer(double x) {
    return fabs(x) < 0x1p63 ? (int64_t)x : troubled("a float that is no 64-bit integer");
}

HELPER double widen_bfloat16(uint16_t bits) {
    return (union { uint32_t bits; float value; }){(uint32_t)bits << 16}.value;
}

HELPER double widen_float16(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                 : ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
}
